"""Finding runs again and again, and noticing cheaply which of them may have changed."""

import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trackhub.journal.folder import RECORD_PARTS, RunFolder
from trackhub.mirror.trees import Tree
from trackhub.settings import read_settings
from trackhub.support.keys import natural_order
from trackhub.support.paths import StrPath
from trackhub.support.urls import local_path, url_of

IN_TURN = 100
"""About so many quiet runs have all their files looked at in one scan."""
_TELLING_PARTS = ("run.json", "labels", "delivery", "writer.lease")

Found = dict[Path, tuple[RunFolder, bool]]


class Scanner:
    """Looks below some folders, by default the root. They must exist, but need hold no run yet."""

    def __init__(self, paths: Sequence[StrPath]) -> None:
        self.roots = [local_path(path, "RUN").resolve() for path in paths or [read_settings().root.value]]
        for root in self.roots:
            if url_of(root):
                tree = Tree(root)
                tree.fetch()
                tree.follow(self)
            elif not root.is_dir():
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
        has_turn = (folder.turn + self._scans) % self._turns == 0
        is_listed = is_due or has_turn or not folder.is_quiet or folder.stamp != _stamp(folder.path)
        if is_listed:
            folder.list_again()
        if folder.run:
            found.setdefault(folder.run[0].path, folder.run)  # One root may lie in another.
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
        self.run: tuple[RunFolder, bool] | None = None
        """The run that it is, and whether its files had changed."""
        self.children: list[_Folder] = []
        self.has_runs = False
        """Whether there is a run at or below it."""
        self.stamp = 0
        self.is_quiet = False
        """Whether two listings in a row found the same. One is not enough, since a folder's time is coarse."""
        self._names: list[str] = []
        self._signature: list[object] = []

    def list_again(self) -> None:
        """List the folder as `find_runs` does."""
        stamp = _stamp(self.path)
        _, names, files = next(os.walk(self.path), (self.path, [], []))
        is_run = "run.json" in files and "journal" in names
        self._keep_children([name for name in names if not (is_run and name in RECORD_PARTS)])
        before, self._signature = self._signature, _signature(self.path) if is_run else []
        has_changed = self._signature != before
        self.is_quiet, self.stamp = stamp == self.stamp and not has_changed, stamp
        if is_run:
            self.run = self.run[0] if self.run else RunFolder(self.path), has_changed
        else:
            self.run = None

    def _keep_children(self, names: list[str]) -> None:
        if names != self._names:
            known = {child.path: child for child in self.children}
            in_order = sorted(names, key=lambda name: (natural_order(name), name))
            paths = [os.path.join(self.path, name) for name in in_order]
            self.children = [known.get(path) or _Folder(path) for path in paths if not os.path.islink(path)]
            self._names = names


def _stamp(path: str) -> int:
    """Return when a folder's entries last changed. Each attempt changes them, since it takes out a lease."""
    try:
        return os.lstat(path).st_ctime_ns
    except OSError:
        return 0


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
