"""Finding the point in a run's past to which a rewind goes back.

Records have a *place*, a number that rises in the order in which they were logged. A rewind's *cut* is the place at
which training passed the rewind's step. All from there up to the rewind is superseded.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

END = float("inf")


class Progress(NamedTuple):
    """How far training had got at each of some places: a trainer's iterations, or a loop's steps."""

    places: NDArray[np.float64]
    steps: NDArray[np.int64]

    def between(self, start: float, end: float) -> "Progress":
        first, last = self.places.searchsorted([start, end])
        return Progress(self.places[first:last], self.steps[first:last])


class Branch(NamedTuple):
    """An earlier rewind, at which training branched off: its place, its step and its cut."""

    place: float
    step: int
    cut: float


def find_cut(progress: Progress, branches: Sequence[Branch], step: int, end: float) -> float:
    """Return the place before `end` at which training last passed `step`, or `end` if it never did.

    The checkpoint is taken to be from the latest branch that can have made it. So a resume from a newer checkpoint
    undoes a start from an older one, or from none, that did not get far.
    """
    for branch in reversed(branches):
        if branch.place >= end:
            continue
        own = progress.between(branch.place, end)
        is_older = branch.step > step or (branch.step == step and step not in own.steps)
        if is_older:  # The checkpoint is from before this branch, so look in what the branch grew from.
            end = branch.cut
            continue
        cut = _last_passing(own, step)
        if cut < END:
            return cut
        if _can_have_reached(step, branch, own, progress):
            return end
        end = branch.place
    return min(_last_passing(progress.between(-END, end), step), end)


def _last_passing(progress: Progress, step: int) -> float:
    is_past = progress.steps > step
    passes = is_past & ~np.concatenate([[False], is_past[:-1]])
    return float(progress.places[passes][-1]) if passes.any() else END


def _can_have_reached(step: int, branch: Branch, own: Progress, progress: Progress) -> bool:
    """A kill loses a branch's last points, so it need only be halfway there, or no worse than what it superseded."""
    reached = int(own.steps.max(initial=branch.step))
    if reached - branch.step >= (step - branch.step) / 2:
        return True
    superseded = progress.between(branch.cut, branch.place).steps
    return not ((superseded > reached) & (superseded <= step)).any()
