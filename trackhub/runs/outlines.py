"""A curve without its points."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.rows import Points, Rows


class Point(NamedTuple):
    """A value, and the step at which it was logged."""

    value: float
    step: int


class Outline(NamedTuple):
    """A curve's ends and extremes. An extreme is the finite point that first reached it, by step, or else None.

    A fork's extremes are those of its own points, once it has any. Its parent's would be the same in every branch.
    """

    points: int
    attempt: int
    """The attempt that began the curve."""
    first_step: int
    second_step: int | None
    first_time: float
    last_time: float
    last: Point
    """The point at the highest step; of several there, the one that was logged last."""
    latest: Point
    """The point that was logged last."""
    lowest: Point | None
    highest: Point | None
    may_go_back: bool
    """Whether a point may have come after one of a higher step."""
    is_inherited: bool
    """Whether all its points are from before the run branched from its parent."""

    @property
    def has_own_steps(self) -> bool:
        """Whether each point can have a step of its own, unlike with a counter that starts over, or with no step."""
        return self.points <= self.last.step - self.first_step + 1

    def best(self, mode: str | None) -> Point | None:
        """Return the point that counts by "min", "max" or "last". With no mode, none does."""
        return {"min": self.lowest, "max": self.highest, None: None}.get(mode, self.last)

    def followed_by(self, later: "Outline") -> "Outline":
        """Return the outline with points that were logged later."""
        steps = (self.first_step, self.second_step, later.first_step, later.second_step)
        first_step, *higher = sorted({step for step in steps if step is not None})
        own = [part for part in (self, later) if not part.is_inherited] or [self, later]
        return Outline(
            self.points + later.points,
            self.attempt,
            first_step,
            higher[0] if higher else None,
            min(self.first_time, later.first_time),
            max(self.last_time, later.last_time),
            later.last if later.last.step >= self.last.step else self.last,
            later.latest,
            min((part.lowest for part in own if part.lowest), default=None),
            min((part.highest for part in own if part.highest), key=_highest_first, default=None),
            self.may_go_back or later.may_go_back or later.first_step < self.last.step,
            self.is_inherited and later.is_inherited,
        )


def _highest_first(point: Point) -> tuple[float, int]:
    return -point.value, point.step


def outlines_of(rows: Rows, points: Points, attempt: int, branched: float = 0) -> Iterator[tuple[str, Outline]]:
    """Yield each key's outline. `branched` is when a fork left its parent.

    All keys are worked out at once, since there may be thousands with few points each.
    """
    if not points.keys:
        return
    starts, sizes = points.bounds[:-1], np.diff(points.bounds)
    steps, times, values = rows.step[points.rows], rows.time[points.rows], points.values
    indices = np.arange(len(values))
    last_times = np.maximum.reduceat(times, starts)
    is_inherited = last_times < branched
    may_be_extreme = np.isfinite(values)
    if branched:
        may_be_extreme &= (times >= branched) | is_inherited.repeat(sizes)
    no_step = np.iinfo(np.int64).max

    def least(numbers: NDArray[Any]) -> NDArray[Any]:
        return np.minimum.reduceat(numbers, starts)

    def most(numbers: NDArray[Any]) -> NDArray[Any]:
        return np.maximum.reduceat(numbers, starts)

    def points_at(where: NDArray[np.int64]) -> list[Point]:
        return list(map(Point, values[where].tolist(), steps[where].tolist()))

    def extremes(sign: int) -> list[Point | None]:
        costs = np.where(may_be_extreme, sign * values, np.inf)
        lowest = least(costs)
        first_steps = least(np.where(costs == lowest.repeat(sizes), steps, no_step))
        found = zip(lowest.tolist(), first_steps.tolist(), strict=True)
        return [None if cost == np.inf else Point(sign * cost, step) for cost, step in found]

    first_steps = least(steps)
    second_steps = least(np.where(steps > first_steps.repeat(sizes), steps, no_step))
    goes_back = np.append(False, steps[1:] < steps[:-1])
    goes_back[starts] = False
    columns = zip(
        sizes.tolist(),
        [attempt] * len(sizes),
        first_steps.tolist(),
        [None if step == no_step else step for step in second_steps.tolist()],
        least(times).tolist(),
        last_times.tolist(),
        points_at(most(np.where(steps == most(steps).repeat(sizes), indices, 0))),
        points_at(points.bounds[1:] - 1),
        extremes(1),
        extremes(-1),
        most(goes_back).tolist(),
        is_inherited.tolist(),
        strict=True,
    )
    yield from zip(points.keys, map(Outline._make, columns), strict=True)


def first_among(rows: Rows, points: Points, is_chosen: NDArray[np.bool_]) -> Iterator[tuple[str, Point]]:
    """Yield the first chosen point of each key that has one."""
    chosen = np.flatnonzero(is_chosen)
    numbers, firsts = np.unique(points.bounds.searchsorted(chosen, side="right") - 1, return_index=True)
    for number, index in zip(numbers.tolist(), chosen[firsts].tolist(), strict=True):
        yield points.keys[number], Point(float(points.values[index]), int(rows.step[points.rows[index]]))
