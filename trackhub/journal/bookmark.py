"""How far a journal has been read, and whether it still begins with what was read."""

import os
import time
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import msgspec

from trackhub.journal.encoding import decode
from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import CHUNK_BYTES, Chunk, Position, read_lines

SETTLE_SECONDS = 2.0
"""File times are coarse, so a file that changed this recently could change again and keep its stamp."""
ENDING_BYTES = 4096


class Stamp(NamedTuple):
    """What the file system says of a file. No program can set `changed` back."""

    inode: int
    size: int
    modified: int
    changed: int

    @property
    def is_settled(self) -> bool:
        return self.changed / 1e9 < time.time() - SETTLE_SECONDS


class _Segment(msgspec.Struct):
    number: int
    stamp: Stamp
    is_certain: bool
    """Whether a file with this stamp surely holds the bytes that were read."""
    length: int = 0
    checksum: int = 0
    ending: int | None = 0
    """The checksum of the last `ENDING_BYTES` that were read."""


class Bookmark(msgspec.Struct):
    """The part of each segment that has been read. Call `holds` before each `read_on`."""

    segments: list[_Segment] = []

    @property
    def size(self) -> int:
        """How many bytes have been read."""
        return sum(segment.length for segment in self.segments)

    def holds(self, folder: RunFolder, *, following: bool = False) -> bool:
        """Return whether the journal still begins with what was read.

        A segment whose stamp has changed is compared by checksum. A reader that is `following` checks only the end of
        a segment that has grown, so that its cost goes by what is new.
        """
        if folder.segments()[: len(self.segments)] != [segment.number for segment in self.segments]:
            return False
        return all(self._holds(folder, segment, following) for segment in self.segments)

    def _holds(self, folder: RunFolder, segment: _Segment, following: bool) -> bool:
        stamp = _stamp_of(folder, segment.number)
        if stamp == segment.stamp and (segment.is_certain or following):
            return True
        has_grown = stamp.size > segment.stamp.size
        is_last = segment is self.segments[-1]
        if stamp.inode != segment.stamp.inode or (has_grown and not is_last):
            return False
        is_quick = following and has_grown
        segment.stamp, segment.is_certain = stamp, stamp.is_settled and not is_quick
        with folder.open_segment(segment.number) as file:
            if is_quick:
                return _ending(file, segment.length) == segment.ending
            return _checksum(file, 0, segment.length) == segment.checksum

    def read_on(self, folder: RunFolder) -> Iterator[Chunk]:
        """Yield the whole lines that have not been read, as `read_chunks` does, and move past them."""
        numbers = folder.segments()
        for index in range(max(len(self.segments) - 1, 0), len(numbers)):
            if index == len(self.segments):
                stamp = _stamp_of(folder, numbers[index])
                self.segments.append(_Segment(numbers[index], stamp, stamp.is_settled))
            segment = self.segments[index]
            if segment.length == segment.stamp.size:
                continue
            with folder.open_segment(segment.number) as file:
                file.seek(segment.length)
                for lines in read_lines(file, may_grow=index == len(numbers) - 1):
                    segment.length += len(lines)
                    segment.checksum = zlib.crc32(lines, segment.checksum)
                    yield Chunk(*decode(lines), Position(segment.number, segment.length))
                segment.ending = _ending(file, segment.length)


def _stamp_of(folder: RunFolder, number: int) -> Stamp:
    status = os.stat(folder.segment(number))
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _ending(file: BinaryIO, end: int) -> int | None:
    return _checksum(file, max(end - ENDING_BYTES, 0), end)


def _checksum(file: BinaryIO, start: int, end: int) -> int | None:
    """Return the checksum of a range of bytes, or None if the file ends before it does."""
    checksum = 0
    file.seek(start)
    while start < end:
        piece = file.read(min(CHUNK_BYTES, end - start))
        if not piece:
            return None
        checksum = zlib.crc32(piece, checksum)
        start += len(piece)
    return checksum
