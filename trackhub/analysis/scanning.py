"""Finding runs again and again, and noticing cheaply which of them may have changed."""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trackhub.journal.folder import RECORD_PARTS, RunFolder
from trackhub.settings import read_settings
from trackhub.support.keys import natural_order
from trackhub.support.paths import StrPath, user_path

IN_TURN = 100
"""About so many quiet runs have all their files looked at in one scan."""
_TELLING_PARTS = ("run.json", "labels", "delivery", "writer.lease")

Found = dict[Path, tuple[RunFolder, bool]]


class Scanner:
    """Looks below some folders, by default the root. They must exist, but need hold no run yet."""

    def __init__(self, paths: Sequence[StrPath]) -> None:
        self.roots = [user_path(path, "RUN").resolve() for path in paths or [read_settings().root.value]]
        for root in self.roots:
            if not root.is_dir():
                raise FileNotFoundError(f"there is no folder {root}; if its runs have yet to start, create it first")
        self._tops = [_Folder(str(root)) for root in self.roots]
        self._scans = 0
        self._turns = 1

    def scan(self) -> Found:
        """Return each run, and whether its files have changed since the last scan. A death changes no file.

        A new run or attempt shows at once. Among many runs, another change to a quiet one shows at its turn.
        """
        found: Found = {}
        for top in self._tops:
            self._visit(top, found, is_due=top.run is None)
        self._scans += 1
        self._turns = len(found) // IN_TURN + 1
        return found

    def look_closely(self) -> None:
        """Have the next scan look at the files of every run."""
        self._turns = 1

    def _visit(self, folder: "_Folder", found: Found, *, is_due: bool) -> None:
        stamp = folder.stamp()
        has_turn = (folder.turn + self._scans) % self._turns == 0
        is_listed = is_due or has_turn or not folder.is_quiet or stamp != folder.last_stamp
        has_changed = is_listed and folder.list_again(stamp)
        if folder.run:
            found.setdefault(folder.run.path, (folder.run, has_changed))  # One root may lie in another.
        folder.has_runs = folder.run is not None
        for child in folder.children:
            if is_listed or child.has_runs or not folder.run:  # Not a quiet run's checkpoints, or a tracker's files.
                self._visit(child, found, is_due=is_listed and not child.has_runs)
                folder.has_runs |= child.has_runs


class _Folder:
    """What a folder held when it was last listed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.turn = zlib.crc32(os.fsencode(path))
        self.run: RunFolder | None = None
        self.children: list[_Folder] = []
        self.has_runs = False
        """Whether there is a run at or below it."""
        self.last_stamp = 0
        self.is_quiet = False
        """Whether two listings in a row found the same. One is not enough, since a folder's time is coarse."""
        self._names: list[str] = []
        self._signature: list[object] = []

    def stamp(self) -> int:
        """Return the sum of the folder's time and its journal's, which a new run or attempt changes."""
        total = 0
        with suppress(OSError):
            total += os.lstat(self.path).st_ctime_ns
            total += os.lstat(f"{self.path}/journal").st_ctime_ns
        return total

    def list_again(self, stamp: int) -> bool:
        """List the folder as `find_runs` does, and return whether a run's files have changed."""
        _, names, files = next(os.walk(self.path), (self.path, [], []))
        is_run = "run.json" in files and "journal" in names
        self.run = (self.run or RunFolder(self.path)) if is_run else None
        self._keep_children([name for name in names if not (is_run and name in RECORD_PARTS)])
        before, self._signature = self._signature, _signature(self.path) if is_run else []
        has_changed = self._signature != before
        self.is_quiet, self.last_stamp = stamp == self.last_stamp and not has_changed, stamp
        return has_changed

    def _keep_children(self, names: list[str]) -> None:
        if names != self._names:
            known = {child.path: child for child in self.children}
            in_order = sorted(names, key=lambda name: (natural_order(name), name))
            paths = [os.path.join(self.path, name) for name in in_order]
            self.children = [known.get(path) or _Folder(path) for path in paths if not os.path.islink(path)]
            self._names = names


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
