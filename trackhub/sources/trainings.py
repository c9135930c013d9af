"""Telling a second training from a resumed one, where both were logged to one place. Their first steps show it."""

from collections.abc import Iterable
from itertools import pairwise

STEPS_TO_JUDGE_BY = 4
LONGEST_FIRST_EPISODE = 5
"""As a multiple of the next few."""

Beginning = dict[str, list[int]]
"""The first few steps of each curve, as far as they rise."""


def note_steps(beginning: Beginning, keys: Iterable[str], step: int) -> None:
    """Take in the next point of some curves."""
    for key in keys:
        steps = beginning.setdefault(key, [step])
        if len(steps) < STEPS_TO_JUDGE_BY and step > steps[-1]:
            steps.append(step)


def starts_over(earlier: Beginning, later: Beginning) -> bool:
    """Return whether a curve of the earlier training is logged again from the start, and none goes on from within."""
    if all(len(steps) == 1 for steps in earlier.values()):  # As where no step is given.
        return bool(earlier) and later == earlier
    votes = {_is_from_the_start(earlier[key], later[key]) for key in earlier.keys() & later.keys()}
    return True in votes and False not in votes


def resumes(earlier: Beginning, later: Beginning) -> bool:
    """Return whether the later log goes on with the earlier one's curves."""
    goes_on = any(later[key][0] > earlier[key][0] for key in earlier.keys() & later.keys())
    return goes_on and not starts_over(earlier, later)


def _is_from_the_start(earlier: list[int], later: list[int]) -> bool | None:
    """Judge one curve. None is for one that cannot tell."""
    may_have_baseline = later[0] <= earlier[0]
    if may_have_baseline and len(later) > 2 and later[1] - later[0] > later[2] - later[1]:
        later = later[1:]
    if len(earlier) == 1 or len(later) == 1:
        return None
    first, gaps = later[0], [after - before for before, after in pairwise(later)]
    if len(set(gaps[:2])) > 1:  # Such as the ends of episodes.
        if first <= max(earlier[0], *gaps):
            return True
        return None if first <= LONGEST_FIRST_EPISODE * max(gaps) else False
    if first == earlier[0]:
        return True if len(later) > 2 or later[1] <= earlier[1] else None
    if gaps[0] != earlier[1] - earlier[0] and first in (0, 1, gaps[0] - 1, gaps[0]):  # It logs at another interval.
        return True
    return first < earlier[0] and len(later) > 2


def numbered(name: str, index: int) -> str:
    """Return the name of the first, second or later training in one place."""
    return f"{name} ({index + 1})" if index else name
