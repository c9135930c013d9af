"""Reading a journal piece by piece, also while it is written."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Annotated, Any, BinaryIO

import msgspec

from trackhub.journal.encoding import MEDIA_LINES, SCALAR_LINES, UNREADABLE, decode, is_of_unknown_kind
from trackhub.journal.folder import GuestLog, RunFolder
from trackhub.journal.records import Entry, Lane, Place, Scalars
from trackhub.journal.rows import Rows

CHUNK_BYTES = 1 << 18
CHUNK_POINTS = 20_000
MAX_LINE_BYTES = 1 << 28
EXACT_COUNT_CHUNKS = 64

Offset = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Log = int | GuestLog
"""One of the owner's segments, by its number, or a guest's log."""


class Position(msgspec.Struct, array_like=True, frozen=True):
    """How far a journal has been read: a byte of one of the owner's segments, and one of each guest's log."""

    segment: int = 0
    offset: Offset = 0
    guests: dict[str, Offset] = {}

    def reaches(self, other: "Position") -> bool:
        """Return whether every line before `other` is before this position too."""
        has_guests = all(self.guests.get(name, 0) >= offset for name, offset in other.guests.items())
        return (self.segment, self.offset) >= (other.segment, other.offset) and has_guests

    def joined(self, other: "Position") -> "Position":
        """Return the first position that reaches both."""
        guests = self.guests | {name: max(end, self.guests.get(name, 0)) for name, end in other.guests.items()}
        return Position(*max((self.segment, self.offset), (other.segment, other.offset)), guests)

    def offset_in(self, log: Log) -> int:
        """Return the byte of a log. It is 0 for any segment but this position's."""
        if isinstance(log, GuestLog):
            return self.guests.get(log.name, 0)
        return self.offset if log == self.segment else 0

    def moved(self, log: Log, offset: int) -> "Position":
        """Return the position with one log at another byte."""
        if isinstance(log, GuestLog):
            return Position(self.segment, self.offset, self.guests | {log.name: offset})
        return Position(log, offset, self.guests)


@dataclass
class Chunk:
    """Some consecutive lines of one log, decoded, and the position after them. A bad line costs only itself."""

    log: Log = 0
    end: Position = field(default_factory=Position)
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

    The owner's segments come first. The unfinished line of a log that may grow is left for later: its writer may be
    alive, here or where this was copied.
    """
    skipped = (() if scalars else SCALAR_LINES) + (() if media else MEDIA_LINES)
    guest_logs = folder.guest_logs() if end is None or end.guests else {}  # Then the owner's lines are no older.
    segments = folder.segments()
    logs: list[Log] = [number for number in segments if start.segment <= number <= (end.segment if end else math.inf)]
    logs += [log for log, size in guest_logs.items() if start.offset_in(log) < (end.offset_in(log) if end else size)]
    for log in logs:
        is_guests = isinstance(log, GuestLog)
        limit = end.offset_in(log) if end and (is_guests or log == end.segment) else None
        with _opened(folder, log) as file:
            offset = file.seek(start.offset_in(log))
            lines = _lines_in(file, limit, may_grow=is_guests or log == segments[-1])
            for chunk, size in _chunks(lines, log, skipped):
                offset += size
                chunk.end = start = start.moved(log, offset)
                yield chunk


def _opened(folder: RunFolder, log: Log) -> BinaryIO:
    return folder.open_log(log.name) if isinstance(log, GuestLog) else folder.open_segment(log)


def _lines_in(file: BinaryIO, limit: int | None, *, may_grow: bool) -> Iterator[bytes]:
    offset = file.tell()
    for line in iter(partial(file.readline, MAX_LINE_BYTES), b""):
        offset += len(line)
        is_unfinished = may_grow and not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES
        if is_unfinished or (limit is not None and offset > limit):
            return
        yield line


def _chunks(lines: Iterable[bytes], log: Log, skipped: tuple[bytes, ...]) -> Iterator[tuple[Chunk, int]]:
    """Yield each chunk with its size in bytes."""
    chunk, size = Chunk(log), 0
    for line in lines:
        size += len(line)
        if not line.startswith(skipped):
            chunk.add(line)
        if size >= CHUNK_BYTES or chunk.packed_points >= CHUNK_POINTS:
            yield chunk, size
            chunk, size = Chunk(log), 0
    if size:
        yield chunk, size


def read_backwards(folder: RunFolder, log: Log) -> Iterator[Any]:
    """Yield what each line of a log holds, from the last to the first."""
    with _opened(folder, log) as file:
        end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(_last_line_end(file, max(end - CHUNK_BYTES, 0)))
            for line in reversed(file.read(end - start).split(b"\n")):
                yield from chunk_of([line]).lines
            end = start


def position_before(folder: RunFolder, place: Place) -> Position:
    """Return a position before the owner's points from a place on, and not far before them."""
    if place.attempt not in folder.segments():
        return Position(place.attempt)
    with folder.open_segment(place.attempt) as file:
        offset = file.seek(0, os.SEEK_END)
        while offset := _last_line_end(file, max(offset - CHUNK_BYTES, 0)):
            file.seek(offset)
            if any(0 <= rows.seq.max() < place.seq for rows in chunk_of([file.readline(MAX_LINE_BYTES)]).rows):
                break
    return Position(place.attempt, offset)


def end_position(folder: RunFolder, known: Position | None = None) -> Position:
    """Return the position after all that `read_chunks` would give now. A `known` one spares opening idle logs."""
    guests = guests_ends(folder, known.guests if known else {})
    return msgspec.structs.replace(owners_end(folder), guests=guests)


def owners_end(folder: RunFolder, before: float = math.inf) -> Position:
    """Return the position after the owner's lines, of the segments `before` a number."""
    segments = folder.segments()
    for number in reversed([number for number in segments if number < before]):
        with folder.open_segment(number) as file:
            size = file.seek(0, os.SEEK_END)
            if number == segments[-1]:
                size = _last_line_end(file, size)
        if size:
            return Position(number, size)
    return Position()


def guests_ends(folder: RunFolder, known: Mapping[str, int]) -> dict[str, int]:
    """Return where the whole lines of each guest's log end."""
    ends = {}
    for log, size in folder.guest_logs().items():
        ends[log.name] = size
        if size != known.get(log.name, 0):
            with folder.open_log(log.name) as file:
                ends[log.name] = _last_line_end(file, file.seek(0, os.SEEK_END))
    return {name: end for name, end in ends.items() if end}


def bytes_after(folder: RunFolder, start: Position, *, guests: bool = True) -> int:
    """Return the size of the journal from `start` on, with or without the guests' logs."""
    ends = guests_ends(folder, start.guests) if guests else {}
    total = sum(max(0, end - start.guests.get(name, 0)) for name, end in ends.items())
    for number in folder.segments():
        if number >= start.segment:
            with folder.open_segment(number) as file:
                total += max(0, file.seek(0, os.SEEK_END) - start.offset_in(number))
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
        if number >= EXACT_COUNT_CHUNKS + len(chunk.end.guests):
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
