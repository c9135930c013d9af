"""What trackers get of a guest's log."""

from typing import Any

from msgspec.structs import replace

from trackhub.journal.reader import Chunk
from trackhub.journal.records import Axis, Logged, Params, Summary, SystemMetrics
from trackhub.runs.overview import Overview


def shown_records(chunk: Chunk, run: Overview) -> list[Any]:
    """Return the records that `read_run` shows. Guests' logs are sent after the owner's, and must not overrule it."""
    records: list[Any] = chunk.records
    shown: list[Any] = [record for record in records if isinstance(record, Axis | SystemMetrics)]
    shown += run.lineage().kept(chunk.log, [record for record in records if _is_series(record)])
    for record in records:
        if isinstance(record, Params | Summary):
            current = run.params if isinstance(record, Params) else run.summary
            values = {key: value for key, value in record.values.items() if repr(current.get(key)) == repr(value)}
            shown += [replace(record, values=values)] if values else []
    return shown


def _is_series(record: object) -> bool:
    return isinstance(record, Logged) and not isinstance(record, Summary)
