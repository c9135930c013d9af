"""What a curve is plotted against, where that is not its step."""

from collections import Counter
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from trackhub.report.thinning import as_logged, points_at
from trackhub.runs import Series, axis_among
from trackhub.runs.outlines import Outline
from trackhub.runs.overview import Overview
from trackhub.support.keys import is_system_key

MAX_STEP_RATIO = 3  # Curves whose steps are further apart than this, at the same moment, count different things.


def axis_for(key: str, runs: Collection[Overview]) -> str | None:
    """Return the curve that most of the runs plot a key against, or None if none of them names one."""
    if is_system_key(key):
        return None
    named = Counter(axis_among(run.axes, key) for run in runs if run.axes and key in run.curves)
    return next((axis for axis, _ in named.most_common() if axis), None)


def is_far_ahead(series: Series, other: Series) -> bool:
    """Return whether a curve was at a far higher step than the other when that one ended."""
    step_by_then = series.steps[series.times < other.times[-1]].max(initial=0)
    return bool(step_by_then // MAX_STEP_RATIO > max(other.steps[-1], 0))


def seems_far_ahead(curve: Outline, other: Outline) -> bool:
    """Return what `is_far_ahead` would, if the curve went at an even pace."""
    times, steps = [curve.first_time, curve.last_time], [curve.first_step, curve.last.step]
    step_by_then = np.interp(other.last_time, times, steps, left=0)
    return bool(step_by_then // MAX_STEP_RATIO > max(other.last.step, 0))


def positions_on(axis: Series, series: Series) -> NDArray[np.float64]:
    """Return the axis's value at each point's step, or NaN where it has none that surely belongs to that point.

    An equal step is not enough: it may be another stretch's, or count iterations where the point's counts epochs.
    """
    logged = as_logged(axis)
    if np.array_equal(logged.steps, series.steps):
        return logged.values
    if _repeats_a_step(axis) or _repeats_a_step(series) or is_far_ahead(logged, series):
        return _logged_alongside(points_at(logged, logged.times.argsort(kind="stable")), series)
    found = axis.steps.searchsorted(series.steps).clip(max=len(axis) - 1)
    return np.where(axis.steps[found] == series.steps, axis.values[found], np.nan)


def _logged_alongside(axis: Series, series: Series) -> NDArray[np.float64]:
    """Match each point to the axis's point just before or after it in time, if that has the same step."""
    following = axis.times.searchsorted(series.times, side="right")
    neighbours = np.array([following - 1, following]).clip(0, len(axis) - 1)
    has_same_step = axis.steps[neighbours] == series.steps
    gaps = np.where(has_same_step, np.abs(axis.times[neighbours] - series.times), np.inf)
    nearest = np.choose(gaps.argmin(axis=0), neighbours)
    return np.where(has_same_step.any(axis=0), axis.values[nearest], np.nan)


def _repeats_a_step(series: Series) -> bool:
    return len(np.unique(series.steps)) < len(series)
