"""Fewer points of a curve, with the same outline."""

import math

import numpy as np
from numpy.typing import NDArray

MIN_POINTS = 5


def thin(values: NDArray[np.float64], limit: int) -> NDArray[np.intp]:
    """Return at most `limit` rising indices of the points to draw.

    They are both ends, and of each stretch between them the lowest value, the highest and the first that is not finite.
    """
    if len(values) <= limit:
        return np.arange(len(values))
    ends = [0, len(values) - 1]
    finite = np.isfinite(values)
    # Each of these picks one point from every stretch: the one where it is lowest.
    criteria = [np.where(finite, values, np.inf), np.where(finite, -values, np.inf)]
    if not finite.all():
        criteria.append(finite.astype(np.float64))
    stretches = (limit - len(ends)) // len(criteria)
    width = math.ceil(len(values) / stretches)
    picks = [_lowest_of_each_stretch(scores, width) for scores in criteria]
    return np.unique(np.concatenate([ends, *picks]))


def _lowest_of_each_stretch(scores: NDArray[np.float64], width: int) -> NDArray[np.intp]:
    starts = np.arange(0, len(scores), width)
    padding = np.full(len(starts) * width - len(scores), np.inf)
    rows = np.concatenate([scores, padding]).reshape(-1, width)
    return np.asarray(starts + rows.argmin(axis=1))


def means_between(values: NDArray[np.float64], kept: NDArray[np.intp]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return, for each kept point, the mean and the number of the finite values since the one before.

    Smoothing needs these: the kept points are extremes, whose average is not the curve's.
    """
    finite = np.isfinite(values)
    starts = np.concatenate([[0], kept[:-1] + 1])
    counts = np.add.reduceat(finite, starts, dtype=np.intp)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = np.add.reduceat(np.where(finite, values, 0), starts)
        return sums / np.maximum(counts, 1), counts
