"""Telling a long upload that is moving from one that hangs."""

import os
import time
from contextlib import suppress
from pathlib import Path

SLOWEST_UPLOAD = 500_000
"""Bytes a second. This is assumed for an SDK that cannot be seen reading the file."""
_DESCRIPTORS = "/proc/self/fd"


class Upload:
    """A file or folder that a backend is sending. The worker makes it, and any thread may ask for its progress."""

    def __init__(self, path: str) -> None:
        self._home = os.path.dirname(path) + os.sep
        size = sum(part.stat().st_size for part in [Path(path), *Path(path).rglob("*")])
        self._due = time.monotonic() + size / SLOWEST_UPLOAD

    def progress(self) -> object:
        """Return something that changes while the upload moves: how far this process has read its files."""
        offsets = {}
        for name in os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ():
            with suppress(OSError):
                path = os.readlink(f"{_DESCRIPTORS}/{name}")
                if path.startswith(self._home):
                    offsets[name, path] = os.lseek(int(name), 0, os.SEEK_CUR)
        return offsets or min(time.monotonic(), self._due)
