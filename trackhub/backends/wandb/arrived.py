"""The points that W&B's service got before a delivery was cut off. It would store them a second time."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from trackhub.backends.wandb.history import AGE, SAME_ROW_SECONDS, STEP, shown_key
from trackhub.journal.records import Scalars

PAGE = 1000
MOST_POINTS = 200_000
"""No more are held. A point that is further back is sent again."""
TIME_TOLERANCE = SAME_ROW_SECONDS + 0.001


class Arrived:
    """Reads a run's rows back from the last, as far as it must. `remote` is the public API's run, if there is one."""

    def __init__(self, remote: Any) -> None:
        self._remote = remote
        self._unread: int = remote.lastHistoryStep + 1 if remote else 0
        self._read_since = math.inf
        """The latest time in the earliest page that was read."""
        self._times: defaultdict[tuple[str, int, str], list[float]] = defaultdict(list)
        """By key, step and value, when each such point was logged."""

    def lacking(self, batch: Sequence[Scalars]) -> list[Scalars]:
        """Return records without the points that the service has. Each of those counts for one."""
        since = min(record.time for record in batch) - TIME_TOLERANCE
        while self._unread and self._read_since >= since and len(self._times) < MOST_POINTS:
            self._read_page()
        rest = []
        for record in batch:
            if values := {key: value for key, value in record.values.items() if not self._take(record, key)}:
                rest.append(replace(record, values=values))
        return rest

    def _read_page(self) -> None:
        first = max(self._unread - PAGE, 0)
        rows = list(self._remote.scan_history(min_step=first, max_step=self._unread))
        self._unread = first
        self._read_since = max((row.get("_timestamp") or 0 for row in rows), default=self._read_since)
        for row in rows:
            for key, value in row.items():
                with suppress(TypeError, ValueError, KeyError):  # It is no number, or the row is the script's own.
                    point = key, int(row[STEP] if row.get(STEP) is not None else row[AGE]), repr(float(value))
                    self._times[point].append(float(row["_timestamp"]))

    def _take(self, record: Scalars, key: str) -> bool:
        times = self._times.get((shown_key(key), record.step, repr(float(record.values[key]))), [])
        found = next((time for time in times if abs(record.time - time) <= TIME_TOLERANCE), None)
        if found is not None:
            times.remove(found)
        return found is not None
