"""The points that a tracker was sent and that a resume has superseded, and whether they come out the same again."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from trackhub.delivery.shown import RunView, resumes_between
from trackhub.journal.lineage import LAST_SEQ
from trackhub.journal.reader import Chunk, Position
from trackhub.journal.records import Entry, Scalars, Summary
from trackhub.journal.rows import Rows

LOOKAHEAD = 50_000
"""How many of the points are held for comparing."""
PATIENCE = 100
"""After this many records that repeat none of the points, no repeat is expected any more."""


class _Point(NamedTuple):
    step: int
    value: float
    time: float
    has_arrived: bool


class Abandoned:
    """How a tracker's curves differ from the run's.

    The tracker has what was in force after `resumes` resumes, up to `sent`, and perhaps up to `perhaps_sent`.
    """

    def __init__(self, view: RunView, resumes: int, sent: Position, perhaps_sent: Position) -> None:
        self.first_steps: dict[str, int] = {}
        """For each curve that differs, the lowest step at which it does."""
        self.summary: set[str] = set()
        """The keys of the summary that may differ."""
        self.differs = False
        """Whether it is known that the tracker must be corrected."""
        self.has_unsure_points = False
        """Whether it is unknown of some superseded points if the tracker has them."""
        self.resumes = len(view.run.resumes)
        self._view = view
        self._then, self._now = view.run.lineage(resumes=resumes), view.lineage
        self._since = view.lineages_since(resumes)
        self._had_all = resumes == 0  # With formats 1 and 2, trackers got every point.
        changed = resumes_between([self._then, self._now])
        self.step = min((resume.step for resume in changed), default=0)
        """The last step that the tracker's training has in common with the run's."""
        start = Position() if self._had_all and view.old_end.offset else view.start_of(changed)
        self._ranges = [(start, sent, True)] if start.segment < LAST_SEQ else []
        self._ranges.append((sent, perhaps_sent, False))
        self._left = 0
        for chunk, has_arrived in self._chunks():
            self._survey(chunk, has_arrived=has_arrived)
        self._points = self._read_points()
        self._ahead: dict[str, deque[_Point]] = defaultdict(deque)
        self._held = self._misses = 0

    @property
    def is_made_good(self) -> bool:
        """Whether the tracker's curves are the run's again."""
        return not (self._left or self.differs)

    def without_repeats(self, records: list[Entry]) -> list[Entry]:
        """Return new records less the points that the tracker has. If that sets `differs`, the result is of no use."""
        rest: list[Entry] = []
        for record in records:
            if type(record) is Scalars and self._left and not self.differs:
                rest += self._compare(record)
            else:
                rest.append(record)
        return rest

    def _compare(self, record: Scalars) -> list[Scalars]:
        self._look_ahead(LOOKAHEAD + len(record.values))
        self._misses += 1
        by_time: dict[float, dict[str, float]] = defaultdict(dict)
        for key, value in record.values.items():
            ahead = self._ahead.get(key)
            if ahead and (ahead[0].step, repr(ahead[0].value)) == (record.step, repr(value)):
                point = ahead.popleft()
                self._left, self._held, self._misses = self._left - 1, self._held - 1, 0
                if not point.has_arrived:  # With its old time it is a plain retry, which most trackers store once.
                    by_time[point.time][key] = value
                continue
            by_time[record.time][key] = value
            self.differs |= bool(self._left) and record.step >= self.first_steps.get(key, record.step + 1)
        self.differs |= self._misses > PATIENCE
        return [replace(record, time=time, values=values) for time, values in by_time.items()]

    def _look_ahead(self, count: int) -> None:
        while self._held < count and (found := next(self._points, None)):
            key, point = found
            self._ahead[key].append(point)
            self._held += 1

    def _chunks(self) -> Iterator[tuple[Chunk, bool]]:
        for start, end, has_arrived in self._ranges:
            yield from ((chunk, has_arrived) for chunk in self._view.chunks(start, end))

    def _kept(self, chunk: Chunk, rows: Rows, has_arrived: bool) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return which rows the tracker may have, and which are in force."""
        then = self._then.keeps(chunk.log, rows) | (self._had_all & (rows.seq < 0))
        return then | (not has_arrived), self._now.keeps(chunk.log, rows)

    def _survey(self, chunk: Chunk, *, has_arrived: bool) -> None:
        for rows in chunk.rows:
            then, now = self._kept(chunk, rows, has_arrived)
            self._left += len(rows.points(then & ~now).values)
            self.has_unsure_points |= not has_arrived and not now.all()
            # Past `sent`, a point may have been left out while any of the resumes since had superseded it.
            had = then if has_arrived else np.all([lineage.keeps(chunk.log, rows) for lineage in self._since], axis=0)
            self.differs |= bool((now & ~had).any())  # A resume was undone.
            note_first_steps(self.first_steps, rows, (then & ~now) | (now & ~had))
        for record in chunk.others:
            if type(record) is Summary and self._now.kept(chunk.log, [record]) != self._then.kept(chunk.log, [record]):
                self.summary.update(record.values)

    def _read_points(self) -> Iterator[tuple[str, _Point]]:
        for chunk, has_arrived in self._chunks():
            for rows in chunk.rows:
                then, now = self._kept(chunk, rows, has_arrived)
                for record in rows.records(then & ~now):
                    for key, value in record.values.items():
                        yield key, _Point(record.step, value, record.time, has_arrived)


def note_first_steps(first_steps: dict[str, int], rows: Rows, chosen: NDArray[np.bool_] | None = None) -> None:
    """Lower each key's step to the lowest among the chosen rows."""
    points = rows.points(chosen)
    if points.keys:
        lowest = np.minimum.reduceat(rows.step[points.rows], points.bounds[:-1])
        for key, step in zip(points.keys, lowest.tolist(), strict=True):
            first_steps[key] = min(step, first_steps.get(key, step))
