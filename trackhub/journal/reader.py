"""Reading a journal piece by piece, also while it is written."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Annotated, Any, BinaryIO, NamedTuple

import msgspec

from trackhub.journal.encoding import MEDIA_LINES, SCALAR_LINES, UNREADABLE, decode, is_of_unknown_kind
from trackhub.journal.folder import RunFolder
from trackhub.journal.records import Entry, Lane, Scalars
from trackhub.journal.rows import Rows

CHUNK_BYTES = 1 << 18
CHUNK_POINTS = 20_000
MAX_LINE_BYTES = 1 << 28
EXACT_COUNT_CHUNKS = 64


class Position(NamedTuple):
    """A byte of the journal at which a line starts, and its segment's number."""

    segment: int = 0
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0


@dataclass
class Chunk:
    """Some consecutive lines of one segment, decoded, and the position after them. A bad line costs only itself."""

    end: Position = Position()  # noqa: RUF009
    lines: list[Any] = field(default_factory=list)
    """An `Entry` or `Rows` for each line."""
    damaged: int = 0
    unknown: list[bytes] = field(default_factory=list)
    """Whole lines of kinds that a later trackhub wrote."""
    packed_points: int = 0

    def add(self, line: bytes) -> None:
        """Decode one more line."""
        try:
            content = decode(line)
        except UNREADABLE:
            if is_of_unknown_kind(line):
                self.unknown.append(line.rstrip())
            elif line.strip():
                self.damaged += 1
            return
        self.lines.append(content)
        if type(content) is Rows:
            self.packed_points += len(content.values)

    @property
    def records(self) -> list[Entry]:
        """The records, in order."""
        return [record for line in self.lines for record in (line.records() if type(line) is Rows else [line])]

    @property
    def others(self) -> list[Any]:
        """The records that are not scalars."""
        return [line for line in self.lines if type(line) not in (Rows, Scalars)]

    @property
    def rows(self) -> list[Rows]:
        """The scalars, in order."""
        rows: list[Rows] = []
        for kind, group in groupby((line for line in self.lines if type(line) in (Rows, Scalars)), type):
            lines = list(group)
            rows += lines if kind is Rows else [Rows.of(lines)]
        return rows


def chunk_of(lines: Iterable[bytes]) -> Chunk:
    """Decode lines that are not in a segment."""
    chunk = Chunk()
    for line in lines:
        chunk.add(line)
    return chunk


def read_chunks(
    folder: RunFolder, start: Position, end: Position | None = None, *, scalars: bool = True, media: bool = True
) -> Iterator[Chunk]:
    """Yield the whole lines from `start` on, up to `end` if there is one. `scalars` or `media` may be passed over.

    The last segment's unfinished line is left for later: its writer may be alive, here or where this was copied.
    """
    skipped = (() if scalars else SCALAR_LINES) + (() if media else MEDIA_LINES)
    segments = folder.segments()
    for number in segments:
        if number < start.segment or (end is not None and number > end.segment):
            continue
        with folder.open_segment(number) as file:
            offset = file.seek(start.offset if number == start.segment else 0)
            limit = end.offset if end is not None and number == end.segment else None
            lines = _lines_in(file, limit, may_grow=number == segments[-1])
            yield from _chunks(lines, Position(number, offset), skipped)


def _lines_in(file: BinaryIO, limit: int | None, *, may_grow: bool) -> Iterator[bytes]:
    offset = file.tell()
    for line in iter(partial(file.readline, MAX_LINE_BYTES), b""):
        offset += len(line)
        is_unfinished = may_grow and not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES
        if is_unfinished or (limit is not None and offset > limit):
            return
        yield line


def _chunks(lines: Iterable[bytes], start: Position, skipped: tuple[bytes, ...]) -> Iterator[Chunk]:
    chunk, size = Chunk(), 0
    for line in lines:
        size += len(line)
        if not line.startswith(skipped):
            chunk.add(line)
        if size >= CHUNK_BYTES or chunk.packed_points >= CHUNK_POINTS:
            chunk.end = start = Position(start.segment, start.offset + size)
            yield chunk
            chunk, size = Chunk(), 0
    if size:
        chunk.end = Position(start.segment, start.offset + size)
        yield chunk


def read_backwards(folder: RunFolder, number: int) -> Iterator[Any]:
    """Yield what each line of a segment holds, from the last to the first."""
    with folder.open_segment(number) as file:
        end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(_last_line_end(file, max(end - CHUNK_BYTES, 0)))
            for line in reversed(file.read(end - start).split(b"\n")):
                yield from chunk_of([line]).lines
            end = start


def end_position(folder: RunFolder, before: float = math.inf) -> Position:
    """Return the position after all that `read_chunks` would give now, of the segments `before` a number."""
    segments = folder.segments()
    for number in reversed([number for number in segments if number < before]):
        with folder.open_segment(number) as file:
            size = file.seek(0, os.SEEK_END)
            if number == segments[-1]:
                size = _last_line_end(file, size)
        if size:
            return Position(number, size)
    return Position()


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

    The count is exact for about a million points, and estimated from those beyond, so that it is always quick.
    """
    points = 0
    for number, chunk in enumerate(read_chunks(folder, start), 1):
        points += sum(line._points for line in chunk.lines if lane in (None, line._lane))
        if lane != "media":
            points += len(chunk.unknown)
        if number >= EXACT_COUNT_CHUNKS:
            total = bytes_after(folder, start)
            counted = total - bytes_after(folder, chunk.end)
            return points * total // max(1, counted)
    return points


def _last_line_end(file: BinaryIO, end: int) -> int:
    """Return the offset after the last line end before `end`, or 0."""
    while end:
        start = file.seek(max(0, end - (1 << 16)))
        found = file.read(end - start).rfind(b"\n")
        if found >= 0:
            return start + found + 1
        end = start
    return 0
