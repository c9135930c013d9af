"""Telling a long upload that is moving from one that hangs."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trackhub.support.waiting import call_with_timeout

SLOWEST_UPLOAD = 500_000
"""Bytes a second. This is assumed for an SDK that cannot be seen reading the file."""
SLOWEST_HASHING = 100_000_000
"""The same for one that tells how much it has uploaded, and first reads the file unseen."""
ASKING_INTERVAL = 0.5
_DESCRIPTORS = "/proc/self/fd"


class Upload:
    """A file or folder that a backend is sending. The worker makes it, and any thread may ask for its progress."""

    def __init__(self, path: str, *, is_counted: bool) -> None:
        self._home = os.path.dirname(path) + os.sep
        size = sum(part.stat().st_size for part in [Path(path), *Path(path).rglob("*")])
        self._due = time.monotonic() + size / (SLOWEST_HASHING if is_counted else SLOWEST_UPLOAD)

    def progress(self) -> object:
        """Return something that changes while the upload moves: how far this process has read its files."""
        offsets = {}
        for name in os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ():
            with suppress(OSError):
                path = os.readlink(f"{_DESCRIPTORS}/{name}")
                if path.startswith(self._home):
                    offsets[name, path] = os.lseek(int(name), 0, os.SEEK_CUR)
        return offsets or min(time.monotonic(), self._due)


class UploadCounter:
    """The most bytes that a backend has said it has uploaded. A retry counts them again, which is no progress."""

    def __init__(self, ask: Callable[[], int | None]) -> None:
        self._ask = ask
        self._most = 0
        self._due = 0.0

    def progress(self) -> int:
        """Return the count. Any thread may call this, and waits only briefly."""
        if time.monotonic() > self._due:
            with suppress(Exception):
                self._most = max(self._most, call_with_timeout(self._ask, ASKING_INTERVAL) or 0)
            self._due = time.monotonic() + ASKING_INTERVAL
        return self._most
