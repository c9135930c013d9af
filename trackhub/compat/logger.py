"""The logger behind the drop-ins."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from trackhub.capture.media.jobs import Stamp
from trackhub.loggers import arguments
from trackhub.loggers.hub import HubLogger
from trackhub.session.session import Session
from trackhub.sources.values import histogram_of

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
            stamp = self._stamp(session, key, step)
            record = histogram_of(stamp.time, stamp.key, step, edges, counts)
            record.at, record.seq = stamp.at, stamp.seq
            if sums is not None:
                record.sum, record.sum_squares = map(float, sums)
            session.recorder.put(record)

    def _stamp(self, session: Session, key: str, step: int) -> Stamp:
        stamp = super()._stamp(session, key, step)
        return stamp._replace(time=_given_time.get() or stamp.time)
