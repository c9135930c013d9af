"""Which records are in force: those that no resume in the run's present line of descent has superseded."""

import itertools
from bisect import bisect
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.records import MAX_STEP, Place, Resume

LAST_SEQ = 2**62
END = Place(LAST_SEQ, LAST_SEQ)


def numbers() -> Iterator[int]:
    """Return the numbers for an attempt's records. They are odd, so that a resume can start between any two."""
    return itertools.count(1, 2)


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
    it stays in force if its step is not past the point at which training has since taken another way.
    """

    def __init__(self, resumes: Sequence[Resume], adding: Collection[int], end: Place = END) -> None:
        self.ancestry = ancestry(resumes, end)
        self.adding = adding
        self._resumes = resumes
        self._borders = [place for resume in self.ancestry for place in (resume.to, resume.start)]

    def keeps(self, attempt: int, seq: NDArray[np.int64], step: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return which of an attempt's records, with these numbers and steps, are in force."""
        first = bisect(self._borders, Place(attempt, -1))
        last = bisect(self._borders, Place(attempt, LAST_SEQ))
        borders = np.array([place.seq for place in self._borders[first:last]], np.int64)
        is_kept = (first + borders.searchsorted(seq, side="right")) % 2 == 0
        if attempt in self.adding and first % 2:
            is_kept |= step <= self._last_shared_step(attempt)
        return np.asarray(is_kept & (seq >= 0))

    def kept(self, attempt: int, records: Sequence[Any]) -> list[Any]:
        """Return those of an attempt's records that are in force."""
        steps = [getattr(record, "step", None) for record in records]
        step = np.array([MAX_STEP + 1 if step is None else step for step in steps], np.int64)
        keeps = self.keeps(attempt, np.array([record.seq for record in records], np.int64), step)
        return [record for record, is_kept in zip(records, keeps.tolist(), strict=True) if is_kept]

    def _last_shared_step(self, attempt: int) -> int:
        then = {(resume.start, resume.step) for resume in ancestry(self._resumes, Place(attempt, 0))}
        now = {(resume.start, resume.step) for resume in self.ancestry}
        return min((step for _, step in then ^ now), default=MAX_STEP)
