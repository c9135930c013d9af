"""The page's curves: thinned to fit the room that is left, and packed as `source.js` unpacks them."""

import base64
import bisect
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trackhub.report.axes import positions_on
from trackhub.report.thinning import MIN_POINTS, as_logged, means_between, points_at, stretches_of, thin
from trackhub.runs import Series
from trackhub.runs.overview import Overview

MAX_POINTS = 4000
LEADING_SHARE = 100  # How many times more points a curve of the first panels gets than the others.
USUAL_POINT_BYTES = 16
SHRINK_MARGIN = 0.95  # A second attempt aims a little below the room, so that a third is seldom needed.
TICKS_PER_SECOND = 1024

# A table has a column for each point, and these rows: step, elapsed time, value, mean, count, position and stretch.
_TABLE_ROWS = 7
_VALUE_AND_MEAN_ROWS = slice(2, 4)
_VALUE_BITS = np.uint64(2**64 - 2**24)  # Eight digits, and all of a float32, in five bytes. Counts stay whole.


class Curve(NamedTuple):
    """Points of one key in one run, which are given by their numbers. `starts` are the run's `start_times`."""

    run: int
    key: int
    series: Series
    """The points in the order of their logging."""
    stretches: NDArray[np.intp]
    starts: Sequence[float]
    last: float
    """The last value of the whole curve."""
    span: float
    """How many steps the whole curve covers."""
    positions: NDArray[np.float64] | None = None
    """Each point's value of the curve that it is plotted against, if there is one."""
    unplaced: int = 0
    """How many points are left out for want of a position."""


class CurveTable(NamedTuple):
    """A curve as the page gets it."""

    header: tuple[float, ...]
    points: NDArray[np.float64]


def curve_of(run: int, key: int, series: Series, starts: Sequence[float]) -> Curve:
    """Return all the points of a series."""
    logged = as_logged(series)
    span = float(series.steps[-1]) - float(series.steps[0])
    return Curve(run, key, logged, stretches_of(logged), starts, float(series.values[-1]), span)


def _only(curve: Curve, is_kept: NDArray[np.bool_]) -> Curve:
    positions = None if curve.positions is None else curve.positions[is_kept]
    return curve._replace(
        series=points_at(curve.series, is_kept), stretches=curve.stretches[is_kept], positions=positions
    )


def against(curve: Curve, axis: Series | None) -> Curve:
    """Return those of a curve's points that have a finite position on an axis. A run that lacks the axis has none."""
    positions = np.full(len(curve.series), np.nan) if axis is None else positions_on(axis, curve.series)
    is_placed = np.isfinite(positions)
    return _only(curve._replace(positions=positions, unplaced=int((~is_placed).sum())), is_placed)


def within(curve: Curve, low: float, high: float, by_time: bool) -> Curve:
    """Return the points in a range of the horizontal axis, and their neighbours, so that the line reaches the edges."""
    along: NDArray[np.float64] | NDArray[np.int64] = curve.series.steps if curve.positions is None else curve.positions
    if by_time:
        along = curve.series.times - curve.starts[0]
    is_kept = (along >= low) & (along <= high)
    meets_range = (np.maximum(along[:-1], along[1:]) >= low) & (np.minimum(along[:-1], along[1:]) <= high)
    meets_range &= np.diff(curve.stretches) == 0
    is_kept[:-1] |= meets_range
    is_kept[1:] |= meets_range
    return _only(curve, is_kept)


def start_times(run: Overview) -> list[float]:
    """Return when the run began, which is zero on the time axis, and each time that it was resumed or branched."""
    origin = min(run.start_times[:1] + [curve.first_time for curve in run.curves.values()], default=0.0)
    resumes = [attempt.start_time for attempt in run.attempts[1:] if attempt.trains and attempt.start_time]
    return [origin, *sorted(resumes + ([run.parent.time] if run.parent else []))]


def pack_to_fit(
    read: Callable[[], Iterable[Curve]], lengths: Sequence[tuple[int, int]], leading_keys: int, room: int
) -> str:
    """Return the curves that `read` yields as text of about `room` characters at most.

    `lengths` has each one's key and number of points. Short curves stay whole, and the first `leading_keys` keys get a
    larger share of the points.
    """
    keys, points = np.array(lengths, dtype=np.int64).reshape(-1, 2).T

    def limits_at(points_per_share: int, key: NDArray[np.int64] | int) -> NDArray[np.int64]:
        shares = np.where(key < leading_keys, LEADING_SHARE, 1)
        return np.asarray(shares * points_per_share).clip(MIN_POINTS, MAX_POINTS)

    def total_at(points_per_share: int) -> int:
        return int(np.minimum(points, limits_at(points_per_share, keys)).sum())

    budget = room // USUAL_POINT_BYTES
    while True:
        per_share = bisect.bisect(range(1, MAX_POINTS + 1), budget, key=total_at)
        tables = (table_of(curve, int(limits_at(per_share, curve.key))) for curve in read())
        packed = base64.b64encode(pack(tables)).decode()
        if len(packed) <= room or per_share == 0:
            return packed
        budget = int(SHRINK_MARGIN * total_at(per_share) * room / len(packed))


def table_of(curve: Curve, limit: int) -> CurveTable:
    """Return a curve that is thinned to `limit` points, plus those where it resumes."""
    points = _kept_points(curve, limit)
    counts = (curve.unplaced, len(curve.series), points.shape[1])
    return CurveTable((curve.run, curve.key, curve.positions is not None, curve.last, curve.span, *counts), points)


def pack(curves: Iterable[CurveTable]) -> bytes:
    """Return the number of curves, a header for each, and one table of all the points that are kept, deflated."""
    headers, tables = [], [np.empty((_TABLE_ROWS, 0))]
    for header, points in curves:
        headers.append(header)
        tables.append(points)
    joined = np.hstack(tables)
    value_bits = joined[_VALUE_AND_MEAN_ROWS].view(np.uint64)
    is_fraction = joined[_VALUE_AND_MEAN_ROWS] != np.round(joined[_VALUE_AND_MEAN_ROWS])
    value_bits[is_fraction] &= _VALUE_BITS
    numbers = np.concatenate([[len(headers)], np.ravel(headers), joined.ravel()]).astype("<f8")
    # Every number's first byte, then every second byte, and so on: neighbours are alike, which compresses well.
    byte_planes = numbers.view(np.uint8).reshape(-1, numbers.itemsize).T
    return zlib.compress(byte_planes.tobytes())


def _kept_points(curve: Curve, limit: int) -> NDArray[np.float64]:
    series = curve.series
    if not len(series):
        return np.empty((_TABLE_ROWS, 0))
    origin, *resumes = curve.starts
    kept = thin(series.values, curve.stretches, limit)
    if resumes and len(resumes) < limit < len(series):
        after_resumes = series.times.searchsorted(resumes).clip(max=len(series) - 1)
        kept = np.union1d(kept, after_resumes)
    positions = np.zeros(len(kept)) if curve.positions is None else curve.positions[kept]
    elapsed = np.ceil((series.times[kept] - origin) * TICKS_PER_SECOND) / TICKS_PER_SECOND
    means, counts = means_between(series.values, curve.stretches, kept)
    rows = [series.steps[kept], elapsed, series.values[kept], means, counts, positions, curve.stretches[kept]]
    return np.array(rows, dtype=float)
