"""Which points are still in force after resumes, rewinds and repeated steps.

The journal is a row of *stretches*: each attempt starts one, and so does each `Restart`. Points and marks have a
*place*, a number that rises in the order in which they were logged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.records import Restart, Rewind, Start

NO_ITERATION = np.iinfo(np.int64).min
END = float("inf")


class Mark(NamedTuple):
    """A record that bears on what is superseded, and its place."""

    place: float
    record: Start | Restart | Rewind


@dataclass
class Track:
    """The points of one series, in the order of their places. `iterations` are their records' `at`."""

    key: str
    places: NDArray[np.float64]
    steps: NDArray[np.int64]
    iterations: NDArray[np.int64]
    by_step: bool = True
    """Whether a point replaces an earlier one at its step. Other series are superseded by rewinds alone."""
    alive: NDArray[np.bool_] = field(init=False)

    def __post_init__(self) -> None:
        self.alive = np.ones(len(self.places), np.bool_)

    def span(self, start: float, end: float) -> slice:
        """Return the points whose places are from `start` up to `end`."""
        first, last = self.places.searchsorted([start, end])
        return slice(first, last)

    def alive_in(self, start: float, end: float) -> NDArray[np.intp]:
        span = self.span(start, end)
        indices: NDArray[np.intp] = np.flatnonzero(self.alive[span]) + span.start
        return indices


@dataclass
class _Stretch:
    opening: Mark
    rewinds: list[Mark] = field(default_factory=list)
    end: float = END


def supersede(tracks: Sequence[Track], marks: Sequence[Mark]) -> None:
    """Clear `alive` for the points that the marks supersede. `marks` begins with a `Start`."""
    barrier = -END
    for number, stretch in enumerate(_stretches(marks)):
        start, opening = stretch.opening
        if isinstance(opening, Restart):
            barrier = start
            is_guessed = not opening.keep
        else:
            is_guessed = number > 0 and not stretch.rewinds
        if is_guessed:
            for track in tracks:
                _supersede_from_first_new_step(track, start, stretch.end)
        for place, rewind in stretch.rewinds:
            assert isinstance(rewind, Rewind)
            # What this attempt logged before it resumed, such as a baseline, is judged apart from earlier attempts.
            _rewind(tracks, rewind, barrier, start)
            _rewind(tracks, rewind, start, place)


def in_force(track: Track, marks: Sequence[Mark]) -> NDArray[np.intp]:
    """Return the indices of the track's surviving points, by step. At a repeated step the last point wins.

    Points on the two sides of a `Restart` that keeps everything do not replace each other.
    """
    kept = np.flatnonzero(track.alive)
    if not track.by_step:
        return kept
    kept = kept[np.argsort(track.steps[kept], kind="stable")]
    borders = [place for place, record in marks if isinstance(record, Restart) and record.keep]
    sides = np.searchsorted(borders, track.places[kept])
    steps = track.steps[kept]
    is_replaced = (steps[1:] == steps[:-1]) & (sides[1:] == sides[:-1])
    return np.delete(kept, np.flatnonzero(is_replaced))


def _stretches(marks: Sequence[Mark]) -> list[_Stretch]:
    stretches: list[_Stretch] = []
    for mark in marks:
        if isinstance(mark.record, Rewind):
            stretches[-1].rewinds.append(mark)
            continue
        if stretches:
            stretches[-1].end = mark.place
        stretches.append(_Stretch(mark))
    return stretches


def _supersede_from_first_new_step(track: Track, start: float, end: float) -> None:
    new = track.span(start, end)
    if track.by_step and new.start < new.stop:
        track.alive[: new.start] &= track.steps[: new.start] < track.steps[new.start]


def _rewind(tracks: Sequence[Track], rewind: Rewind, start: float, end: float) -> None:
    """Among the places from `start` up to `end`, supersede all that was logged after the rewind's step."""
    if rewind.step is None:
        return
    if rewind.key is None:
        cut = _cut_by_iteration(tracks, rewind.step, start, end)
    else:
        cut = _cut_by_step(tracks, rewind.step, rewind.key, start, end)
    for track in tracks:
        track.alive[track.span(min(cut, end), end)] = False


def _cut_by_iteration(tracks: Sequence[Track], iteration: int, start: float, end: float) -> float:
    """Return the first place past a trainer's iteration. Where no trainer was followed yet, the steps must tell."""
    first_trained = cut = END
    for track in tracks:
        points = track.alive_in(start, end)
        iterations = track.iterations[points]
        first_trained = min(first_trained, _first(track.places[points[iterations > min(0, iteration)]]))
        cut = min(cut, _first(track.places[points[iterations > iteration]]))
    if cut > first_trained:
        return cut
    return min(cut, _cut_by_step(tracks, iteration, None, start, min(cut, end)))


def _cut_by_step(tracks: Sequence[Track], step: int, key: str | None, start: float, end: float) -> float:
    """Return the place at which the series that counts the loop's steps first passed `step`.

    That is the series named `key`. Without one: among those with a point at the step, or else among all, it is the
    one with the most points, and of equals the one that supersedes least.
    """
    candidates = []
    for track in tracks:
        if track.by_step and key in (None, track.key):
            points = track.alive_in(start, end)
            if key is None:
                points = points[track.iterations[points] == NO_ITERATION]
            steps = track.steps[points]
            cut = _first(track.places[points[steps > step]])
            candidates.append((step in steps, len(points), cut))
    return max(candidates)[-1] if candidates else END


def _first(places: NDArray[np.float64]) -> float:
    return float(places[0]) if len(places) else END
