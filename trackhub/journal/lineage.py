"""Which records are in force: those that no resume in the run's present line of descent has superseded."""

import itertools
from bisect import bisect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.folder import GuestLog
from trackhub.journal.reader import Log
from trackhub.journal.records import MAX_STEP, Place, Resume
from trackhub.journal.rows import NO_ITERATION, Rows

LAST_SEQ = 2**62
END = Place(LAST_SEQ, LAST_SEQ)


def numbers(first: int = 1) -> Iterator[int]:
    """Return the numbers for an attempt's records. They are odd, so that a resume can start between any two."""
    return itertools.count(first, 2)


def ancestry(resumes: Sequence[Resume], end: Place = END) -> list[Resume]:
    """Return the resumes that the history at `end` descends from, the earliest first.

    Each supersedes the records from its `to` up to its `start`. So a resume that lies among those is undone.
    """
    line = []
    for resume in reversed(resumes):
        if resume.start < end:
            line.append(resume)
            end = resume.to
    return [resume for resume in reversed(line) if resume.to < resume.start]


class Lineage:
    """Says which records are in force at `end`, by default now.

    `adding` has the attempts that did not train. What they logged is about a checkpoint, whenever they logged it, so
    it stays in force if its step is not past the point at which training has since taken another way. So does what
    other jobs and ranks logged, whose order among the owner's records nobody knows. `numbers` has each attempt's key.
    """

    def __init__(
        self, resumes: Sequence[Resume], adding: Collection[int], numbers: Mapping[str, int], end: Place = END
    ) -> None:
        self.ancestry = ancestry(resumes, end)
        self.adding = adding
        self.numbers = numbers
        self._resumes = resumes
        self._borders = [place for resume in self.ancestry for place in (resume.to, resume.start)]

    def attempt_of(self, log: Log) -> int:
        """Return the number of the attempt that a log belongs to. It is 0 for a guest that came before any."""
        return self.numbers.get(log.attempt, 0) if isinstance(log, GuestLog) else log

    def keeps(self, log: Log, rows: Rows) -> NDArray[np.bool_]:
        """Return which of some rows of a log are in force."""
        return self._keeps(log, rows.seq, rows.step, rows.at)

    def kept(self, log: Log, records: Sequence[Any]) -> list[Any]:
        """Return those of a log's records that are in force."""

        def column(name: str, default: int) -> NDArray[np.int64]:
            values = (getattr(record, name, None) for record in records)
            return np.array([default if value is None else value for value in values], np.int64)

        # What another job has logged with no step lies past no checkpoint.
        no_step = -MAX_STEP if isinstance(log, GuestLog) and log.role == "job" else MAX_STEP + 1
        keeps = self._keeps(log, column("seq", -1), column("step", no_step), column("at", NO_ITERATION))
        return [record for record, is_kept in zip(records, keeps.tolist(), strict=True) if is_kept]

    def _keeps(
        self, log: Log, seq: NDArray[np.int64], step: NDArray[np.int64], at: NDArray[np.int64]
    ) -> NDArray[np.bool_]:
        attempt = self.attempt_of(log)
        if isinstance(log, GuestLog) and log.role != "child":
            return self._keeps_by_step(attempt, seq, np.where(at == NO_ITERATION, step, at))
        first = bisect(self._borders, Place(attempt, -1))
        last = bisect(self._borders, Place(attempt, LAST_SEQ))
        borders = np.array([place.seq for place in self._borders[first:last]], np.int64)
        is_kept = (first + borders.searchsorted(seq, side="right")) % 2 == 0
        if attempt in self.adding and first % 2:
            is_kept |= step <= min(self._last_shared_step(Place(attempt, 0)), MAX_STEP)
        for resume in self.ancestry if isinstance(log, GuestLog) else ():
            if (gap := resume.gap) is not None and gap.start.attempt <= attempt <= resume.to.attempt:
                first_seq = gap.start.seq if attempt == gap.start.attempt else 0
                end_seq = resume.to.seq if attempt == resume.to.attempt else LAST_SEQ
                is_kept &= ~((first_seq <= seq) & (seq < end_seq) & (gap.low < step) & (step <= gap.high))
        return np.asarray(is_kept & (seq >= 0))

    def _keeps_by_step(self, attempt: int, seq: NDArray[np.int64], step: NDArray[np.int64]) -> NDArray[np.bool_]:
        # An attempt may take a while to find which earlier one it resumes, and its guests do not wait for that.
        opening = (resume.start.seq for resume in self._resumes if resume.to.attempt < resume.start.attempt == attempt)
        numbers, where = np.unique(np.maximum(seq, next(opening, 0)), return_inverse=True)
        limits = np.array([self._last_shared_step(Place(attempt, number + 1)) for number in numbers.tolist()], np.int64)
        return np.asarray((step <= limits[where]) & (seq >= 0))

    def _last_shared_step(self, place: Place) -> int:
        then = {(resume.start, resume.step) for resume in ancestry(self._resumes, place)}
        now = {(resume.start, resume.step) for resume in self.ancestry}
        return min((step for _, step in then ^ now), default=MAX_STEP + 1)
