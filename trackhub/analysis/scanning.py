"""Finding runs again and again, and noticing cheaply which of them may have changed."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trackhub.journal.folder import RunFolder, find_runs
from trackhub.settings import read_settings
from trackhub.support.paths import StrPath, user_path

_TELLING_PARTS = ("run.json", "labels", "delivery", "writer.lease")


class Scanner:
    """Looks below some folders, by default the root. They must exist, but need hold no run yet."""

    def __init__(self, paths: Sequence[StrPath]) -> None:
        self.roots = [user_path(path, "RUN").resolve() for path in paths or [read_settings().root.value]]
        for root in self.roots:
            if not root.is_dir():
                raise FileNotFoundError(f"there is no folder {root}; if its runs have yet to start, create it first")
        self._signatures: dict[Path, list[object]] = {}

    def scan(self) -> dict[Path, tuple[RunFolder, bool]]:
        """Return each run, and whether its files have changed since the last scan. A death changes no file."""
        folders = {folder.path: folder for root in self.roots for folder in find_runs(root)}
        before, self._signatures = self._signatures, {path: _signature(str(path)) for path in folders}
        return {path: (folder, self._signatures[path] != before.get(path)) for path, folder in folders.items()}


def _signature(run: str) -> list[object]:
    paths = [os.path.join(run, name) for name in _TELLING_PARTS]
    for home, _, logs in os.walk(os.path.join(run, "journal")):
        paths += sorted(os.path.join(home, log) for log in logs)
    signature: list[object] = []
    for path in paths:
        with suppress(OSError):
            status = os.lstat(path)
            signature.append((status.st_ino, status.st_size, status.st_ctime_ns))
    return signature
