"""The page's curves: thinned to fit the room that is left, and packed as `curves.js` unpacks them."""

import base64
import bisect
import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.run import Run, Series
from trackhub.report.thinning import MIN_POINTS, summarize, thin

MAX_POINTS = 4000
LEADING_SHARE = 100
USUAL_POINT_BYTES = 16
TICKS_PER_SECOND = 1024
_VALUE_BITS = np.uint64(2**64 - 2**24)  # Eight digits, and all of a float32, in five bytes.


class Curve(NamedTuple):
    key: str
    series: Series
    starts: Sequence[float]


def start_times(run: Run) -> list[float]:
    """When the run began, which is zero on the time axis, and each time that it was resumed."""
    firsts = [float(series.times.min()) for series in run.scalars.values()]
    return [min(run.start_times[:1] + firsts, default=0.0), *run.start_times[1:]]


def pack_curves(curves: Sequence[Curve], leading: Collection[str], room: int) -> str:
    """About `room` characters at most. Short curves stay whole, and the leading keys get a larger share."""
    lengths = np.array([min(len(curve.series), MAX_POINTS) for curve in curves], dtype=np.int64)
    shares = np.array([LEADING_SHARE if curve.key in leading else 1 for curve in curves], dtype=np.int64)

    def limits(level: int) -> NDArray[np.int64]:
        return np.minimum(lengths, np.maximum(shares * level, MIN_POINTS))

    points = room // USUAL_POINT_BYTES
    while True:
        level = bisect.bisect(range(1, MAX_POINTS + 1), points, key=lambda level: limits(level).sum())
        tables = [_table(curve, limit) for curve, limit in zip(curves, limits(level).tolist(), strict=True)]
        counts = [(len(curve.series), table.shape[1]) for curve, table in zip(curves, tables, strict=True)]
        packed = _pack(np.array(counts, dtype=np.float64), np.hstack(tables or [np.empty((5, 0))]))
        if len(packed) <= room or level == 0:
            return packed
        points = int(0.95 * limits(level).sum() * room / len(packed))


def compressed(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content)).decode()


def _table(curve: Curve, limit: int) -> NDArray[np.float64]:
    series, (origin, *resumes) = curve.series, curve.starts
    kept = thin(series.values, limit)
    if resumes and len(resumes) < limit < len(series):
        kept = np.union1d(kept, series.times.searchsorted(resumes).clip(max=len(series) - 1))
    elapsed = np.ceil((series.times[kept] - origin) * TICKS_PER_SECOND) / TICKS_PER_SECOND
    return np.array([series.steps[kept], elapsed, series.values[kept], *summarize(series.values, kept)], dtype=float)


def _pack(counts: NDArray[np.float64], table: NDArray[np.float64]) -> str:
    values_and_means = table[2:4].view(np.uint64)
    values_and_means &= _VALUE_BITS
    numbers = np.concatenate([counts.ravel(), table.ravel()]).astype("<f8")
    # Every number's first byte, then every second byte, and so on: neighbours are alike, which compresses well.
    return compressed(numbers.view(np.uint8).reshape(-1, 8).T.tobytes())
