"""Reading a log of which only parts have been fetched.

A fetched log has its full size from the start. JSON has no zero bytes, so those are the parts that it still lacks.
"""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from trackhub.mirror.files import LONGEST_FIRST_LINE, key_of

FIRST_FETCH, LARGEST_FETCH = 1 << 18, 1 << 23
"""A reader that goes on gets more at a time."""

Fetch = Callable[[str, int, int], bytes]
"""Given a log's key and a range of it, returns the first bytes of that range, or none if the bucket has none."""


def open_filling(path: Path, name: str, fetch: Fetch) -> BinaryIO:
    """Open a log, which has `name` in its run folder, so that reading fetches what it lacks."""
    return io.BufferedReader(_Filling(path, name, fetch), 1 << 16)


class _Filling(io.RawIOBase):
    """A log's file, whose holes are fetched and stored as they are read."""

    def __init__(self, path: Path, name: str, fetch: Fetch) -> None:
        self._file = path.open("r+b", buffering=0)
        self._name = name
        self._fetch = fetch
        self._reach = FIRST_FETCH

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        offset = self._file.tell()
        content = self._file.read(len(buffer))
        if content.startswith(b"\0"):
            content = self._fill(offset)[: len(buffer)] or content
        else:
            content = content.partition(b"\0")[0]
        buffer[: len(content)] = content
        self._file.seek(offset + len(content))
        return len(content)

    def _fill(self, offset: int) -> bytes:
        """Whoever else fills the same hole writes the same bytes, so this needs no lock."""
        ahead, self._reach = self._read_at(offset, self._reach), min(4 * self._reach, LARGEST_FETCH)
        size = len(ahead) - len(ahead.lstrip(b"\0"))
        if not size:
            return ahead.partition(b"\0")[0]
        content = self._fetch(key_of(self._name, self._read_at(0, LONGEST_FIRST_LINE)), offset, offset + size)
        self._file.seek(offset)
        self._file.write(content)
        return content

    def _read_at(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)
