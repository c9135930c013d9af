"""The logger behind the drop-ins."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise

from trackhub.capture.limits import check_key
from trackhub.capture.media.jobs import Stamp
from trackhub.journal.records import Histogram
from trackhub.loggers import arguments
from trackhub.loggers.hub import HubLogger
from trackhub.loggers.session.session import Session

_given_time: ContextVar[float | None] = ContextVar("given_time", default=None)


@contextmanager
def logged_at(wall_time: float | None) -> Iterator[None]:
    """Give this time to the media that a `DropInLogger` is handed in the block. None leaves it at now."""
    token = _given_time.set(None if wall_time is None else arguments.check_time(wall_time))
    try:
        yield
    finally:
        _given_time.reset(token)


class DropInLogger(HubLogger):
    """A logger that also takes what only the other interfaces have: counted histograms, and a time for media."""

    @property
    def is_recording(self) -> bool:
        """Whether the run is open, and this process is the one that records it."""
        return self._session is not None and self._session.is_open

    @property
    def backend_names(self) -> list[str]:
        """The backends that the run is delivered to."""
        return [target.name for target in self._targets]

    def log_counts(
        self, key: str, edges: Sequence[float], counts: Sequence[float], step: int, sums: tuple[float, float] | None
    ) -> None:
        """Log a histogram that is already counted. Without the values' sum and sum of squares, they are estimated."""
        step = arguments.check_step(step)
        with self._capturing("histogram", key) as session:
            if session is None:
                return
            if any(count != int(count) for count in counts):
                raise ValueError("its counts are not whole numbers, as with density=True")
            edges, whole_counts = [float(edge) for edge in edges], [int(count) for count in counts]
            total, squares = sums or _sums_of_middles(edges, whole_counts)
            wall_time = _given_time.get() or time.time()
            record = Histogram(wall_time, check_key(key), step, edges, whole_counts, float(total), float(squares))
            session.recorder.put(record)

    def _stamp(self, session: Session, key: str, step: int) -> Stamp:
        stamp = super()._stamp(session, key, step)
        return stamp._replace(time=_given_time.get() or stamp.time)


def _sums_of_middles(edges: list[float], counts: list[int]) -> tuple[float, float]:
    bins = [((left + right) / 2, count) for (left, right), count in zip(pairwise(edges), counts, strict=False)]
    return sum(middle * count for middle, count in bins), sum(middle * middle * count for middle, count in bins)
