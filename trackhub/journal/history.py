"""What a logger needs to know of the run that it continues, read quickly however long the run is."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import Position, position_before_end, read_chunks
from trackhub.journal.records import Entry, Failure, Merge, Params, Provenance, Rewind, Scalars, SystemMetrics

TAIL_BYTES = 1 << 22

SeriesName = tuple[str, str]
"""A kind and a key."""


@dataclass
class History:
    """What the start of the last attempt and the last 4 MiB of the journal hold."""

    params: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, Any] = field(default_factory=dict)
    highest_step: int | None = None
    """Of any scalars since the last rewind, or of that rewind."""
    failure: Failure | None = None
    """What ended the last attempt."""
    last_system_step: int = -1
    highest_steps: dict[SeriesName, int] = field(default_factory=dict)


def read_history(folder: RunFolder, attempt: int) -> History:
    """Read what came before the segment numbered `attempt`."""
    history = History()
    tail = position_before_end(folder, TAIL_BYTES)
    last_start = Position(attempt - 1, 0)
    head = islice(read_chunks(folder, last_start), 1) if last_start < tail else ()
    steps_by_attempt: dict[int, dict[SeriesName, int]] = defaultdict(dict)
    for chunk in chain(head, read_chunks(folder, tail)):
        highest = steps_by_attempt[chunk.end.segment]
        for record in chunk.records:
            if isinstance(record, Failure) and chunk.end.segment == attempt - 1:
                history.failure = record
            _note(history, record)
            for name, step in steps_in(record):
                highest[name] = max(step, highest.get(name, step))
    for highest in steps_by_attempt.values():  # A later attempt may have superseded an earlier one's higher steps.
        history.highest_steps |= highest
    return history


def _note(history: History, record: Entry) -> None:
    if isinstance(record, Scalars):
        if history.highest_step is None or record.step > history.highest_step:
            history.highest_step = record.step
    elif isinstance(record, Rewind) and record.step is not None:
        history.highest_step = record.step
    elif isinstance(record, SystemMetrics):
        history.last_system_step = record.step
    elif isinstance(record, Params):
        history.params.update(record.values)
    elif isinstance(record, Provenance):
        history.provenance = record.values


def steps_in(record: Any) -> list[tuple[SeriesName, int]]:
    """Return each series in which the record takes up a step, with that step."""
    if isinstance(record, Scalars):
        return [((record.kind, key), record.step) for key in record.values]
    if record._collection and record._merge is Merge.BY_STEP:
        return [((record.kind, record.key), record.step)]
    return []
