"""The page's curves: thinned to fit the room that is left, and packed as `curves.js` unpacks them."""

import base64
import bisect
import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.run import Run, Series
from trackhub.journal.run.thinning import MIN_POINTS, means_between, thin
from trackhub.report.axes import points_at, positions_on, training_by_training

MAX_POINTS = 4000
LEADING_SHARE = 100  # How many times more points a curve of the first panels gets than the others.
USUAL_POINT_BYTES = 16
SHRINK_MARGIN = 0.95  # A second attempt aims a little below the room, so that a third is seldom needed.
TICKS_PER_SECOND = 1024

# A table has a column for each point, and these rows: step, elapsed time, value, mean, count and position.
_TABLE_ROWS = 6
_VALUE_AND_MEAN_ROWS = slice(2, 4)
_VALUE_BITS = np.uint64(2**64 - 2**24)  # Eight digits, and all of a float32, in five bytes.


class Curve(NamedTuple):
    """One key's points in one run, with that run's `start_times`."""

    key: str
    series: Series
    starts: Sequence[float]
    positions: NDArray[np.float64] | None = None
    """Each point's value of the curve that it is plotted against, if there is one."""


def curve_of(run: Run, key: str, starts: Sequence[float]) -> Curve:
    """Return all the points of a key."""
    return Curve(key, training_by_training(run.scalars[key]), starts)


def against(curve: Curve, axis: Series | None) -> Curve:
    """Return those of a curve's points that have a finite position on an axis. A run that lacks the axis has none."""
    positions = np.full(len(curve.series), np.nan) if axis is None else positions_on(axis, curve.series)
    is_placed = np.isfinite(positions)
    return Curve(curve.key, points_at(curve.series, is_placed), curve.starts, positions[is_placed])


def start_times(run: Run) -> list[float]:
    """Return when the run began, which is zero on the time axis, and each time that it was resumed."""
    first_points = [float(series.times.min()) for series in run.scalars.values()]
    origin = min(run.start_times[:1] + first_points, default=0.0)
    return [origin, *run.start_times[1:]]


def pack_curves(curves: Sequence[Curve], leading: Collection[str], room: int) -> str:
    """Return the curves as text of about `room` characters at most.

    Short curves stay whole, and the `leading` keys get a larger share of the points.
    """
    lengths = np.array([min(len(curve.series), MAX_POINTS) for curve in curves], dtype=np.int64)
    shares = np.array([LEADING_SHARE if curve.key in leading else 1 for curve in curves], dtype=np.int64)

    def limits_at(points_per_share: int) -> NDArray[np.int64]:
        return np.minimum(lengths, np.maximum(shares * points_per_share, MIN_POINTS))

    budget = room // USUAL_POINT_BYTES
    while True:
        points_per_share = bisect.bisect(range(1, MAX_POINTS + 1), budget, key=lambda points: limits_at(points).sum())
        limits = limits_at(points_per_share)
        packed = _pack(curves, limits.tolist())
        if len(packed) <= room or points_per_share == 0:
            return packed
        budget = int(SHRINK_MARGIN * limits.sum() * room / len(packed))


def compressed(content: bytes) -> str:
    """Return bytes deflated and in base64, as the page's script unpacks them."""
    return base64.b64encode(zlib.compress(content)).decode()


def _pack(curves: Sequence[Curve], limits: Sequence[int]) -> str:
    """Pack each curve's numbers of logged and of kept points, and then one table of all the kept points."""
    tables = [_table(curve, limit) for curve, limit in zip(curves, limits, strict=True)]
    counts = [(len(curve.series), table.shape[1]) for curve, table in zip(curves, tables, strict=True)]
    joined = np.hstack(tables) if tables else np.empty((_TABLE_ROWS, 0))
    value_bits = joined[_VALUE_AND_MEAN_ROWS].view(np.uint64)
    value_bits &= _VALUE_BITS
    numbers = np.concatenate([np.ravel(counts), joined.ravel()]).astype("<f8")
    # Every number's first byte, then every second byte, and so on: neighbours are alike, which compresses well.
    byte_planes = numbers.view(np.uint8).reshape(-1, numbers.itemsize).T
    return compressed(byte_planes.tobytes())


def _table(curve: Curve, limit: int) -> NDArray[np.float64]:
    """Return the table of a curve that is thinned to `limit` points, plus those where it resumes or starts over."""
    series = curve.series
    if not len(series):
        return np.empty((_TABLE_ROWS, 0))
    origin, *resumes = curve.starts
    kept = thin(series.values, limit)
    if resumes and len(resumes) < limit < len(series):
        after_resumes = series.times.searchsorted(resumes).clip(max=len(series) - 1)
        kept = np.union1d(kept, after_resumes)
    ends = np.flatnonzero(series.steps[1:] <= series.steps[:-1])
    if 0 < len(ends) < limit:
        kept = np.union1d(kept, [ends, ends + 1])
    positions = np.zeros(len(kept)) if curve.positions is None else curve.positions[kept]
    elapsed = np.ceil((series.times[kept] - origin) * TICKS_PER_SECOND) / TICKS_PER_SECOND
    means, counts = means_between(series.values, kept)
    return np.array([series.steps[kept], elapsed, series.values[kept], means, counts, positions], dtype=float)
