"""What only the other interfaces have: counted histograms, and a time for media."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from trackhub.capture.limits import shortened
from trackhub.journal.records import MAX_TIME
from trackhub.loggers import arguments
from trackhub.loggers.door import session_to_log_to
from trackhub.loggers.hub import HubLogger
from trackhub.session.session import given_time
from trackhub.sources.values import histogram_of
from trackhub.support.notices import WarnOnce

_warn = WarnOnce()


def in_seconds(wall_time: Any) -> Any:
    """TensorBoard's writers take any number for a time, so one in milliseconds must not end a training."""
    return wall_time / 1000 if wall_time is not None and wall_time > MAX_TIME else wall_time


@contextmanager
def logged_at(wall_time: float | None) -> Iterator[None]:
    """Give this time to the media that are logged in the block. None leaves it at now."""
    token = given_time.set(None if wall_time is None else arguments.check_time(in_seconds(wall_time)))
    try:
        yield
    finally:
        given_time.reset(token)


def log_counts(
    logger: HubLogger,
    key: str,
    edges: Sequence[float],
    counts: Sequence[float],
    step: int,
    sums: tuple[float, float] | None,
) -> None:
    """Log a histogram that is already counted. Without the values' sum and sum of squares, they are estimated."""
    step = arguments.check_step(step)
    session = session_to_log_to(logger)
    if session is None:
        return
    try:
        stamp = session.stamp(key, step)
        record = histogram_of(stamp.time, stamp.key, step, edges, counts)
        if sums is not None:
            record.sum, record.sum_squares = map(float, sums)
    except Exception as error:
        _warn(f"the histogram {shortened(key)} cannot be logged: {error}", (session.path, shortened(key)))
        return
    record.at, record.seq = stamp.at, stamp.seq
    session.recorder.put(record)
