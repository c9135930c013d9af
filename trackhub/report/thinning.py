"""Fewer points of a curve, with the same outline.

A stretch is a run of points, in the order of their logging, whose steps do not fall. Each is drawn by itself.
"""

import math

import numpy as np
from numpy.typing import NDArray

from trackhub.runs import Series

MIN_POINTS = 5
FEWEST_WITH_GRID = 60


def points_at(series: Series, chosen: NDArray[np.intp] | NDArray[np.bool_]) -> Series:
    """Return the points that an array of indices or a mask chooses."""
    return Series(series.steps[chosen], series.values[chosen], series.times[chosen])


def as_logged(series: Series) -> Series:
    """Return a curve's points in the order in which they were logged."""
    return series if series._ranks is None else points_at(series, series._ranks.argsort())


def stretches_of(logged: Series) -> NDArray[np.intp]:
    """Return the number of each point's stretch."""
    return np.concatenate([[0], np.cumsum(logged.steps[1:] < logged.steps[:-1])])


def thin(values: NDArray[np.float64], stretches: NDArray[np.intp], limit: int) -> NDArray[np.intp]:
    """Return at most `limit` rising indices of the points to draw.

    They are the ends of the stretches, if there is room, and of each bucket of points the lowest value, the highest and
    the first that is not finite. Every second, fourth or eighth point and so on is among them too: the runs of a group
    then have steps in common, at which their mean is exact.
    """
    if len(values) <= limit:
        return np.arange(len(values))
    breaks = np.flatnonzero(np.diff(stretches))
    if 4 * len(breaks) > limit - MIN_POINTS:
        breaks = breaks[:0]
    ends = [0, *breaks, *(breaks + 1), len(values) - 1]
    if limit >= FEWEST_WITH_GRID:
        stride = 2 ** math.ceil(math.log2(len(values) / (limit // 4)))
        ends += range(0, len(values), stride)
    finite = np.isfinite(values)
    # Each of these picks one point from every bucket: the one where it is lowest.
    criteria = [np.where(finite, values, np.inf), np.where(finite, -values, np.inf)]
    if not finite.all():
        criteria.append(finite.astype(np.float64))
    buckets = (limit - len(ends)) // len(criteria)
    width = math.ceil(len(values) / buckets)
    picks = [_lowest_of_each_bucket(scores, width) for scores in criteria]
    return np.unique(np.concatenate([ends, *picks]))


def _lowest_of_each_bucket(scores: NDArray[np.float64], width: int) -> NDArray[np.intp]:
    starts = np.arange(0, len(scores), width)
    padding = np.full(len(starts) * width - len(scores), np.inf)
    rows = np.concatenate([scores, padding]).reshape(-1, width)
    return np.asarray(starts + rows.argmin(axis=1))


def means_between(
    values: NDArray[np.float64], stretches: NDArray[np.intp], kept: NDArray[np.intp]
) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Return, for each kept point, the mean and the number of its stretch's finite values since the one before.

    Smoothing needs these: the kept points are extremes, whose average is not the curve's.
    """
    finite = np.isfinite(values) & (stretches == stretches[kept].repeat(np.diff(kept, prepend=-1)))
    starts = np.concatenate([[0], kept[:-1] + 1])
    counts = np.add.reduceat(finite, starts, dtype=np.intp)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = np.add.reduceat(np.where(finite, values, 0), starts)
        return sums / np.maximum(counts, 1), counts
