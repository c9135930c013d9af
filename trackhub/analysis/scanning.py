"""Finding runs again and again, and noticing cheaply which of them may have changed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trackhub.journal.folder import RECORD_PARTS, RunFolder
from trackhub.settings import read_settings
from trackhub.support.keys import natural_order
from trackhub.support.paths import StrPath, user_path

_TELLING_PARTS = ("run.json", "labels", "delivery", "writer.lease")
IN_TURN = 200
"""About so many quiet runs have all their files looked at in one scan."""


class _Seen(NamedTuple):
    """What a folder held when it was last listed."""

    stamp: tuple[int, int] | None
    """The times of the folder and its journal, which a new attempt changes. None if it must be listed again."""
    names: list[str]
    children: list[str]
    run: RunFolder | None
    signature: list[object] | None


class Scanner:
    """Looks below some folders, by default the root. They must exist, but need hold no run yet."""

    def __init__(self, paths: Sequence[StrPath]) -> None:
        self.roots = [user_path(path, "RUN").resolve() for path in paths or [read_settings().root.value]]
        for root in self.roots:
            if not root.is_dir():
                raise FileNotFoundError(f"there is no folder {root}; if its runs have yet to start, create it first")
        self._seen: dict[str, _Seen] = {}
        self._scans = 0

    def scan(self) -> dict[Path, tuple[RunFolder, bool]]:
        """Return each run, and whether its files have changed since the last scan. A death changes no file.

        A new run or attempt shows at once. Among many runs, another change to a quiet one shows at its turn.
        """
        before, self._seen = self._seen, {}
        self._scans += 1
        return {run.path: (run, has_changed) for run, has_changed in self._walk(before)}

    def _walk(self, before: dict[str, _Seen]) -> Iterator[tuple[RunFolder, bool]]:
        turns = len(before) // IN_TURN + 1
        waiting = [str(root) for root in reversed(self.roots)]
        while waiting:
            path = waiting.pop()
            if path in self._seen:  # One root lies in another.
                continue
            old, stamp = before.get(path), _stamp(path)
            has_turn = (len(self._seen) + self._scans) % turns == 0
            seen = old if old and stamp and old.stamp == stamp and not has_turn else _list(path, stamp, old)
            self._seen[path] = seen
            waiting += reversed(seen.children)
            if seen.run:
                yield seen.run, old is None or seen.signature != old.signature


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        return os.lstat(path).st_ctime_ns, os.lstat(f"{path}/journal").st_ctime_ns
    except OSError:
        return None


def _list(path: str, stamp: tuple[int, int] | None, old: _Seen | None) -> _Seen:
    """List a folder as `find_runs` does."""
    _, names, files = next(os.walk(path), (path, [], []))
    is_run = "run.json" in files and "journal" in names
    names = [name for name in names if not (is_run and name in RECORD_PARTS)]
    if old and old.names == names:
        children = old.children
    else:
        paths = (os.path.join(path, name) for name in sorted(names, key=lambda name: (natural_order(name), name)))
        children = [child for child in paths if not os.path.islink(child)]
    if not is_run:
        return _Seen(None, names, children, None, None)
    signature = _signature(path)
    is_busy = old is not None and signature != old.signature
    return _Seen(None if is_busy else stamp, names, children, (old and old.run) or RunFolder(path), signature)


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
