"""Which points are still in force after resumes, rewinds and repeated steps.

The journal is a row of *stretches*: each attempt starts one, and so does each `Restart`. Points and markers have a
*place*, a number that rises in the order in which they were logged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.format2.progress import END, Branch, Progress, find_cut
from trackhub.journal.records import Restart, Rewind, Start


class Marker(NamedTuple):
    """A record that bears on what is superseded, and its place."""

    place: float
    record: Start | Restart | Rewind


@dataclass
class Track:
    """The points of one series, in the order of their places."""

    key: str
    places: NDArray[np.float64]
    steps: NDArray[np.int64]
    by_step: bool = True
    """Whether a point replaces an earlier one at its step. Other series are superseded by rewinds alone."""
    alive: NDArray[np.bool_] = field(init=False)

    def __post_init__(self) -> None:
        self.alive = np.ones(len(self.places), np.bool_)

    def span(self, start: float, end: float) -> slice:
        """Return the points whose places are from `start` up to `end`."""
        first, last = self.places.searchsorted([start, end])
        return slice(first, last)

    def between(self, start: float, end: float) -> Progress:
        return Progress(self.places, self.steps).between(start, end)


@dataclass
class _Stretch:
    start: float
    is_guessed: bool
    """Whether each series is superseded from its first new step on, for want of a rewind."""
    end: float = END


class _Gap(NamedTuple):
    """What one rewind, at `place`, supersedes: from `start` up to `end`. What lies after `end` is its baseline."""

    start: float
    end: float
    place: float


def supersede(tracks: Sequence[Track], iterations: Progress, markers: Sequence[Marker]) -> None:
    """Clear `alive` for the points that the markers supersede. `markers` begins with a `Start`."""
    stretches, gaps = _read_markers(tracks, iterations, markers)
    gaps = _not_undone(gaps)
    for track in tracks:
        for gap in gaps:
            track.alive[track.span(gap.start, gap.end)] = False
    for stretch in stretches:
        is_undone = any(gap.start <= stretch.start < gap.end for gap in gaps)
        if stretch.is_guessed and not is_undone:
            for track in tracks:
                _supersede_from_first_new_step(track, stretch)
    for track in tracks:
        for gap in gaps:
            _keep_earlier_than_baseline(track, gap)


def in_force(track: Track, markers: Sequence[Marker]) -> NDArray[np.intp]:
    """Return the indices of the track's surviving points, by step. At a repeated step the last point wins.

    Points on the two sides of a `Restart` that keeps everything do not replace each other.
    """
    kept = np.flatnonzero(track.alive)
    if not track.by_step:
        return kept
    kept = kept[np.argsort(track.steps[kept], kind="stable")]
    borders = [place for place, record in markers if isinstance(record, Restart) and record.keep]
    sides = np.searchsorted(borders, track.places[kept])
    steps = track.steps[kept]
    is_replaced = (steps[1:] == steps[:-1]) & (sides[1:] == sides[:-1])
    return np.delete(kept, np.flatnonzero(is_replaced))


def _read_markers(
    tracks: Sequence[Track], iterations: Progress, markers: Sequence[Marker]
) -> tuple[list[_Stretch], list[_Gap]]:
    stretches: list[_Stretch] = []
    gaps: list[_Gap] = []
    branches: list[Branch] = []
    training_start = -END
    for place, record in markers:
        if not isinstance(record, Rewind):
            if stretches:
                stretches[-1].end = place
            is_guessed = not record.keep if isinstance(record, Restart) else bool(stretches)
            stretches.append(_Stretch(place, is_guessed))
            if isinstance(record, Restart):
                training_start, branches = place, []
            continue
        stretch = stretches[-1]
        if record.step is None:
            stretch.is_guessed = False
            continue
        known = iterations.between(training_start, place)
        progress, is_by_steps = _progress(tracks, known, record, training_start, place)
        # A baseline has at most one point of a series, and comes before a trainer starts.
        has_trained = len(progress.between(stretch.start, place).places) > int(is_by_steps)
        is_resume = not has_trained and stretch.start > max(training_start, markers[0].place)
        end = stretch.start if is_resume else place
        if is_resume:
            stretch.is_guessed = False
        branches += _guessed_branches(progress, branches, stretches)
        cut = find_cut(progress, branches, record.step, end)
        if is_by_steps:
            branch_start = max((branch.place for branch in branches if branch.place < cut), default=-END)
            cut = _cut_between_steps(tracks, progress.between(branch_start, end), record.step, cut)
        branches.append(Branch(place, record.step, cut))
        gaps.append(_Gap(cut, end, place))
    return stretches, gaps


def _guessed_branches(progress: Progress, known: list[Branch], stretches: list[_Stretch]) -> list[Branch]:
    """Return where the attempts since the last known branch went on, which did not say so."""
    branches: list[Branch] = []
    for stretch in stretches:
        steps = progress.between(stretch.start, stretch.end).steps
        is_new = not known or stretch.start > known[-1].place
        if stretch.is_guessed and is_new and len(steps):
            step = int(steps[0]) - 1
            branches.append(Branch(stretch.start, step, find_cut(progress, known + branches, step, stretch.start)))
    return branches


def _progress(
    tracks: Sequence[Track], iterations: Progress, rewind: Rewind, start: float, end: float
) -> tuple[Progress, bool]:
    """Return how training went between two places, and whether a series' steps had to tell all of it."""
    curves = [track for track in tracks if track.by_step]
    named = [track.between(start, end) for track in curves if track.key == rewind.key]
    if named and len(named[0].places):
        return named[0], True
    if not len(iterations.places):
        return _loops_own([track.between(start, end) for track in curves], rewind.step, iterations), True
    # Format 1 noted no iterations, and a trainer may have continued such a run.
    earlier = _loops_own([track.between(start, iterations.places[0]) for track in curves], rewind.step, iterations)
    if len(earlier.places) < 2 or earlier is iterations:
        return iterations, False
    return Progress(*(np.concatenate(columns) for columns in zip(earlier, iterations, strict=True))), False


def _loops_own(series: list[Progress], step: int | None, default: Progress) -> Progress:
    """Return the series with the most points; of equals, one with a point at the step, and then the slowest."""
    most = max((len(one.places) for one in series), default=0)
    if not most:
        return default
    longest = [one for one in series if len(one.places) == most]
    return max(longest, key=lambda one: (step in one.steps, -int(one.steps[-1])))


def _cut_between_steps(tracks: Sequence[Track], progress: Progress, step: int, cut: float) -> float:
    """Move a cut back to a point that another series logged past the step, before the loop's own next point."""
    before = progress.between(-END, cut)
    if len(before.places) < 2:
        return cut
    next_step = 2 * int(before.steps[-1]) - int(before.steps[-2])
    for track in tracks:
        others = track.between(before.places[-1], cut)
        is_past = (others.steps > step) & (others.steps <= next_step)
        if track.by_step and is_past.any():
            cut = float(others.places[is_past][0])
    return cut


def _not_undone(gaps: list[_Gap]) -> list[_Gap]:
    """Leave out the rewinds that are themselves superseded by a later one."""
    kept: list[_Gap] = []
    for gap in reversed(gaps):
        if not kept or gap.place < kept[-1].start:
            kept.append(gap)
    return kept


def _supersede_from_first_new_step(track: Track, stretch: _Stretch) -> None:
    span = track.span(stretch.start, stretch.end)
    new_steps = track.steps[span]
    if track.by_step and len(new_steps):
        track.alive[: span.start] &= track.steps[: span.start] < new_steps[0]


def _keep_earlier_than_baseline(track: Track, gap: _Gap) -> None:
    """An evaluation before a resume is logged at whatever step the trainer shows then, so it replaces no point."""
    baseline = track.span(gap.end, gap.place)
    if track.by_step and baseline.start < baseline.stop:
        earlier_steps = track.steps[: baseline.start][track.alive[: baseline.start]]
        track.alive[baseline] &= ~np.isin(track.steps[baseline], earlier_steps)
