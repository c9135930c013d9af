"""Reading a journal piece by piece, also while it is written."""

import os
from collections.abc import Iterator
from typing import Annotated, BinaryIO, NamedTuple

import msgspec

from trackhub.journal.encoding import decode, holds_only_scalars
from trackhub.journal.folder import RunFolder
from trackhub.journal.records import End, Entry, Lane, Status

CHUNK_BYTES = 1 << 18
MAX_LINE_BYTES = 1 << 28
TAIL_BYTES = 1 << 16
EXACT_COUNT_BYTES = 1 << 24


class Position(NamedTuple):
    """A place in the journal: a segment's number, and a byte in it at which a line starts."""

    segment: int = 0
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0


class Chunk(NamedTuple):
    """Some consecutive lines of one segment, decoded, and the position after them."""

    records: list[Entry]
    damaged: int
    unknown: list[bytes]
    end: Position


def read_chunks(folder: RunFolder, start: Position, *, scalars: bool = True) -> Iterator[Chunk]:
    """Yield the whole lines from `start` on. Without `scalars`, chunks that hold nothing else are not decoded.

    The last segment's unfinished line is left for later: its writer may be alive, here or where this was copied.
    """
    segments = folder.segments()
    for number in segments:
        if number < start.segment:
            continue
        with folder.open_segment(number) as file:
            file.seek(start.offset if number == start.segment else 0)
            yield from _chunks_in(file, number, may_grow=number == segments[-1], scalars=scalars)


def _chunks_in(file: BinaryIO, segment: int, *, may_grow: bool, scalars: bool = True) -> Iterator[Chunk]:
    offset = file.tell()
    for lines in read_lines(file, may_grow=may_grow):
        offset += len(lines)
        is_wanted = scalars or not holds_only_scalars(lines)
        yield Chunk(*decode(lines if is_wanted else b""), Position(segment, offset))


def read_lines(file: BinaryIO, *, may_grow: bool) -> Iterator[bytes]:
    """Yield the rest of a file in pieces of whole lines. If it `may_grow`, an unfinished last line is left."""
    while lines := file.read(CHUNK_BYTES) + file.readline(MAX_LINE_BYTES):
        is_unfinished = may_grow and not lines.endswith(b"\n") and len(lines) < MAX_LINE_BYTES
        if not is_unfinished:
            yield lines
            continue
        whole_lines = lines[: lines.rfind(b"\n") + 1]
        if whole_lines:
            yield whole_lines
        return


def end_position(folder: RunFolder) -> Position:
    """Return the position after all that `read_chunks` would give now."""
    segments = folder.segments()
    for number in reversed(segments):
        with folder.open_segment(number) as file:
            size = file.seek(0, os.SEEK_END)
            if number == segments[-1]:
                size = _last_line_end(file, size)
        if size:
            return Position(number, size)
    return Position()


def position_before_end(folder: RunFolder, size: int) -> Position:
    """Return the start of a line that has about `size` bytes of journal after it, or else the journal's start."""
    for number in reversed(folder.segments()):
        with folder.open_segment(number) as file:
            length = file.seek(0, os.SEEK_END)
            if length > size:
                return Position(number, _last_line_end(file, length - size))
        size -= length
    return Position()


def read_last_chunks(folder: RunFolder, size: int) -> list[Chunk]:
    """Return what `read_chunks` gives from `position_before_end`, with one look at each segment."""
    segments = folder.segments()
    chunks: list[Chunk] = []
    for number in reversed(segments):
        with folder.open_segment(number) as file:
            length = file.seek(0, os.SEEK_END)
            file.seek(_last_line_end(file, max(length - size, 0)))
            chunks[:0] = _chunks_in(file, number, may_grow=number == segments[-1])
        size -= length
        if size < 0:
            break
    return chunks


def bytes_after(folder: RunFolder, start: Position) -> int:
    """Return the size of the journal from `start` on."""
    total = 0
    for number in folder.segments():
        if number >= start.segment:
            with folder.open_segment(number) as file:
                size = file.seek(0, os.SEEK_END)
            total += max(0, size - start.offset) if number == start.segment else size
    return total


def points_after(folder: RunFolder, start: Position, lane: Lane | None = None) -> int:
    """Count the points from `start` on, in one lane or both. Lines of unknown kinds count as values.

    The count is exact for up to 16 MiB of journal, and estimated from those beyond, so that it is always quick.
    """
    points = 0
    for number, chunk in enumerate(read_chunks(folder, start), 1):
        points += sum(record._points for record in chunk.records if lane in (None, record._lane))
        if lane != "media":
            points += len(chunk.unknown)
        if number * CHUNK_BYTES >= EXACT_COUNT_BYTES:
            total = bytes_after(folder, start)
            counted = total - bytes_after(folder, chunk.end)
            return points * total // max(1, counted)
    return points


def read_status(folder: RunFolder) -> tuple[Status, float | None]:
    """Return the run's status, and the time at which it ended."""
    # In this order, a writer that comes or goes meanwhile cannot make the run look killed.
    segments = folder.segments()
    is_live = folder.has_writer()
    last = _last_record(folder, segments[-1]) if segments else None
    if isinstance(last, End):
        return last.status, last.time
    if is_live:
        return "running", None
    if last is not None:
        return "killed", last.time
    return "killed", folder.segment(segments[-1]).stat().st_mtime if segments else None


def _last_record(folder: RunFolder, segment: int) -> Entry | None:
    with folder.open_segment(segment) as file:
        tail = _bytes_before(file, file.seek(0, os.SEEK_END))
    last_line = tail[tail.rfind(b"\n", 0, -1) + 1 :]
    records = decode(last_line).records or decode(tail).records
    return records[-1] if records else None


def _last_line_end(file: BinaryIO, end: int) -> int:
    """Return the offset after the last line end before `end`, or 0."""
    while end:
        tail = _bytes_before(file, end)
        end -= len(tail)
        if b"\n" in tail:
            return end + tail.rfind(b"\n") + 1
    return 0


def _bytes_before(file: BinaryIO, end: int) -> bytes:
    start = file.seek(max(0, end - TAIL_BYTES))
    return file.read(end - start)
