"""The files that `wandb.save` keeps track of."""

import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from trackhub.loggers.hub import HubLogger
from trackhub.support.paths import StrPath, user_path


def matching_files(given: str, base_path: StrPath | None, *, is_glob: bool) -> dict[Path, str]:
    """Return the paths that match, each with its name in the run. With no match it is the path, which may yet come."""
    pattern = Path(os.path.abspath(user_path(given, "glob_str")))
    base = Path(os.path.abspath(base_path or (pattern.parent if os.path.isabs(given) else ".")))
    found = [Path(match) for match in sorted(glob.glob(str(pattern)))] if is_glob else [pattern]
    paths = [file for path in found for file in (sorted(path.rglob("*")) if path.is_dir() else [path])] or [pattern]
    return {path: path.relative_to(base).as_posix() if base in path.parents else path.name for path in paths}


class SavedFiles:
    """The files that belong to a run. Each is logged again whenever it is asked for and has changed."""

    def __init__(self, logger: HubLogger) -> None:
        self._logger = logger
        self._names: dict[Path, str] = {}
        self._logged: dict[Path, tuple[int, int]] = {}

    def add(self, names: Mapping[Path, str]) -> None:
        """Keep track of some files, each under its name."""
        self._names |= names

    def log(self, step: int, paths: Iterable[Path] | None = None) -> None:
        """Log those of the files, by default all, that are there and have changed."""
        for path in filter(Path.is_file, self._names if paths is None else paths):
            status = path.stat()
            version = status.st_mtime_ns, status.st_size
            if self._logged.get(path) != version:
                self._logged[path] = version
                self._logger.log_artifact(path, name=self._names[path], step=step)
