"""Files: `wandb.Artifact`, and those that `wandb.save` keeps track of."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Self

from trackhub.loggers.hub import HubLogger
from trackhub.support.paths import StrPath, user_path
from trackhub.support.secrets import Masker


class Artifact:
    """A named folder that is put together file by file. Each file is copied when it is added."""

    def __init__(
        self,
        name: str,
        type: str,
        description: str | None = None,
        metadata: dict[str, Any] | None = None,
        **storage_options: Any,
    ) -> None:
        self.name = name
        """What the artifact is logged as."""
        self.type = type
        """Its kind in W&B, such as "model" or "dataset"."""
        self.description = description
        """A text that W&B shows with it."""
        self.metadata = metadata or {}
        """Facts about it, which are also logged as the params `artifacts.<name>.<key>`."""
        self._staging = tempfile.TemporaryDirectory(prefix="trackhub-artifact-")
        self._folder = Path(self._staging.name)

    def add_file(self, local_path: StrPath, name: str | None = None, **storage_options: Any) -> None:
        """Add a file."""
        source = user_path(local_path, "local_path")
        shutil.copyfile(source, self._place_for(name or source.name))

    def add_dir(self, local_path: StrPath, name: str | None = None, **storage_options: Any) -> None:
        """Add what a folder holds."""
        shutil.copytree(user_path(local_path, "local_path"), self._place_for(name or "."), dirs_exist_ok=True)

    @contextmanager
    def new_file(self, name: str, mode: str = "x", encoding: str | None = None) -> Iterator[IO[Any]]:
        """Open a new file in the artifact."""
        with self._place_for(name).open(mode, encoding=encoding) as file:
            yield file

    def wait(self, timeout: float | None = None) -> Self:
        """Return at once: a logged artifact is safe in the run folder."""
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"wandb.Artifact.{name} is not supported by trackhub's drop-in")

    def _as_real(self) -> Any:
        """Return the real package's artifact with the same content."""
        import wandb

        masker = Masker()
        real = wandb.Artifact(self.name, self.type, masker.value(self.description), masker.value(self.metadata))
        real.add_dir(str(self._folder))
        return real

    def _place_for(self, name: str) -> Path:
        path = Path(os.path.normpath(self._folder / name))
        if not path.is_relative_to(self._folder):
            raise ValueError(f"the name {name!r} leads out of the artifact")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


class SavedFiles:
    """The files that belong to a run. Each is logged again whenever it is asked for and has changed."""

    def __init__(self, logger: HubLogger) -> None:
        self._logger = logger
        self._names: dict[Path, str] = {}
        self._logged: dict[Path, tuple[int, int]] = {}

    def add(self, path: Path, name: str) -> None:
        """Have a file logged when the run ends."""
        self._names[path] = name

    def log(self, path: Path, step: int) -> None:
        """Log a file that was added, if it is there and has changed."""
        if not path.is_file():
            return
        status = path.stat()
        version = status.st_mtime_ns, status.st_size
        if self._logged.get(path) != version:
            self._logged[path] = version
            self._logger.log_artifact(path, name=self._names[path], step=step)

    def log_all(self, step: int) -> None:
        """Log every file that has changed."""
        for path in self._names:
            self.log(path, step)
