"""Fewer points of a curve, with the same outline."""

import numpy as np
from numpy.typing import NDArray

MIN_POINTS = 5


def thin(values: NDArray[np.float64], limit: int) -> NDArray[np.intp]:
    """At most `limit` rising indices: both ends, and of each stretch the lowest, highest and first non-finite value."""
    if len(values) <= limit:
        return np.arange(len(values))
    finite = np.isfinite(values)
    all_finite = finite.all()
    stretches = (limit - 2) // (2 if all_finite else 3)
    width = -(-len(values) // stretches)
    starts = np.arange(0, len(values), width)

    def lowest(scores: NDArray[np.float64]) -> NDArray[np.intp]:
        padded = np.concatenate([scores, np.full(-len(scores) % width, np.inf)])
        return np.asarray(starts + padded.reshape(-1, width).argmin(axis=1))

    picks = [lowest(np.where(finite, signed, np.inf)) for signed in (values, -values)]
    if not all_finite:
        picks.append(lowest(finite.astype(np.float64)))
    return np.unique(np.concatenate([[0, len(values) - 1], *picks]))


def summarize(values: NDArray[np.float64], kept: NDArray[np.intp]) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """For each kept point, the mean and number of the finite values since the one before.

    Smoothing needs these: the kept points are extremes, whose average is not the curve's.
    """
    finite = np.isfinite(values)
    starts = np.concatenate([[0], kept[:-1] + 1])
    counts = np.add.reduceat(finite, starts, dtype=np.intp)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.add.reduceat(np.where(finite, values, 0), starts) / np.maximum(counts, 1), counts
