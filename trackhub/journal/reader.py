"""Reading a journal, also while it is written."""

from collections.abc import Iterator
from types import UnionType
from typing import Annotated, NamedTuple

import msgspec

from trackhub.journal.folder import RunFolder
from trackhub.journal.records import Data, End, Record, Status, count_points, decode, holds_only_scalars

CHUNK_BYTES = 1 << 18
MAX_LINE_BYTES = 1 << 28
TAIL_BYTES = 1 << 16
EXACT_COUNT_BYTES = 1 << 24


class Position(NamedTuple):
    segment: int = 0
    offset: Annotated[int, msgspec.Meta(ge=0, le=2**62)] = 0


class Chunk(NamedTuple):
    records: list[Record]
    damaged: int
    end: Position


def read_chunks(folder: RunFolder, start: Position, *, scalars: bool = True) -> Iterator[Chunk]:
    """Whole lines from `start` on. Without `scalars`, chunks that hold nothing else are not decoded.

    The last segment's unfinished line is left for later: its writer may be alive, here or where this was copied.
    """
    segments = folder.segments()
    for number in segments:
        if number < start.segment:
            continue
        with folder.segment(number).open("rb") as file:
            offset = file.seek(start.offset if number == start.segment else 0)
            while lines := file.read(CHUNK_BYTES) + file.readline(MAX_LINE_BYTES):
                unfinished = number == segments[-1] and not lines.endswith(b"\n") and len(lines) < MAX_LINE_BYTES
                if unfinished:
                    lines = lines[: lines.rfind(b"\n") + 1]
                offset += len(lines)
                if lines:
                    wanted = scalars or not holds_only_scalars(lines)
                    yield Chunk(*decode(lines if wanted else b""), Position(number, offset))
                if unfinished:
                    return


def end_position(folder: RunFolder) -> Position:
    """The position after all that `read_chunks` would give now."""
    segments = folder.segments()
    for number in reversed(segments):
        size = folder.segment(number).stat().st_size
        while number == segments[-1] and size and not (tail := _tail(folder, number, size)).endswith(b"\n"):
            size -= len(tail) - tail.rfind(b"\n") - 1
        if size:
            return Position(number, size)
    return Position()


def bytes_after(folder: RunFolder, start: Position) -> int:
    sizes = {number: folder.segment(number).stat().st_size for number in folder.segments() if number >= start.segment}
    return sum(sizes.values()) - min(start.offset, sizes.get(start.segment, 0))


def points_after(folder: RunFolder, start: Position, kinds: UnionType = Data) -> int:
    """Exact for up to 16 MiB of journal, and estimated from those beyond, so that the answer is always quick."""
    points = 0
    for number, chunk in enumerate(read_chunks(folder, start), 1):
        points += sum(count_points(record) for record in chunk.records if isinstance(record, kinds))
        if number * CHUNK_BYTES >= EXACT_COUNT_BYTES:
            total = bytes_after(folder, start)
            return points * total // max(1, total - bytes_after(folder, chunk.end))
    return points


def read_status(folder: RunFolder) -> tuple[Status, float | None]:
    """The run's status, and the time at which it ended."""
    # In this order, a writer that comes or goes meanwhile cannot make the run look killed.
    segments, alive = folder.segments(), folder.has_writer()
    if not segments:
        return "running" if alive else "killed", None
    stat = folder.segment(segments[-1]).stat()
    records, _ = decode(_tail(folder, segments[-1], stat.st_size))
    if records and isinstance(records[-1], End):
        return records[-1].status, records[-1].time
    if alive:
        return "running", None
    return "killed", records[-1].time if records else stat.st_mtime


def _tail(folder: RunFolder, segment: int, size: int) -> bytes:
    with folder.segment(segment).open("rb") as file:
        return file.read(size - file.seek(max(0, size - TAIL_BYTES)))
