"""A journal's lines in batches that are large enough for numpy, and small enough for memory."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from trackhub.journal.reader import Chunk, Log, Position
from trackhub.journal.records import Scalars, SystemMetrics
from trackhub.journal.rows import Rows

BATCH_CHUNKS = 8


class Batch(NamedTuple):
    """Consecutive lines of one log."""

    rows: Rows
    readings: Rows
    """The system metrics."""
    others: list[Any]
    last_time: float | None
    """The time of the last line."""
    damaged: int
    unknown: int
    log: Log
    end: Position


def batches_of(chunks: Iterable[Chunk], size: int = BATCH_CHUNKS) -> Iterator[Batch]:
    """Join up to `size` chunks, but none of different logs."""
    waiting: list[Chunk] = []
    for chunk in chunks:
        is_full = len(waiting) >= size
        if waiting and (is_full or chunk.log != waiting[0].log):
            yield _joined(waiting)
            waiting = []
        waiting.append(chunk)
    if waiting:
        yield _joined(waiting)


def _joined(chunks: list[Chunk]) -> Batch:
    others = [record for chunk in chunks for record in chunk.others]
    readings = [Scalars(other.time, other.step, other.values) for other in others if type(other) is SystemMetrics]
    last = next((chunk.lines[-1] for chunk in reversed(chunks) if chunk.lines), None)
    last_time = float(last.time[-1]) if isinstance(last, Rows) else last and last.time
    return Batch(
        Rows.joined([Rows.of([]), *(rows for chunk in chunks for rows in chunk.rows)]),
        Rows.of(readings),
        others,
        last_time,
        sum(chunk.damaged for chunk in chunks),
        sum(len(chunk.unknown) for chunk in chunks),
        chunks[-1].log,
        chunks[-1].end,
    )
