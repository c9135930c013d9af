"""Measuring and limiting a run's time."""

from time import monotonic, perf_counter
from typing import Any, Self

from trackhub.device import DeferredCheck
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events

CALLS_PER_EXCHANGE = 2


class Timer:
    """A stopwatch. With `average`, its value is the time for one `step`."""

    def __init__(self, average: bool = False) -> None:
        self._average = average
        self.reset()

    def attach(
        self,
        engine: Engine,
        start: Any = Events.STARTED,
        pause: Any = Events.COMPLETED,
        resume: Any = None,
        step: Any = None,
    ) -> Self:
        """Call `reset`, `pause`, `resume` and `step` on these events. None leaves one out."""
        for event, handler in ((start, self.reset), (pause, self.pause), (resume, self.resume), (step, self.step)):
            if event is not None:
                engine.add_event_handler(event, handler)
        return self

    def reset(self, *args: Any) -> Self:
        """Start again from zero, running."""
        self.total = 0.0
        self.step_count = 0.0
        self.running = True
        self._since = perf_counter()
        return self

    def pause(self, *args: Any) -> None:
        """Stop the clock."""
        self.total = self._seconds()
        self.running = False

    def resume(self, *args: Any) -> None:
        """Start the clock again, if it is stopped."""
        if not self.running:
            self.running = True
            self._since = perf_counter()

    def step(self, *args: Any) -> None:
        """Count one step for the average."""
        self.step_count += 1

    def value(self) -> float:
        """Return the seconds so far, or with `average` the seconds per step."""
        if self._average and self.step_count:
            return self._seconds() / self.step_count
        return self._seconds()

    def _seconds(self) -> float:
        if self.running:
            return self.total + (perf_counter() - self._since)
        return self.total


class TimeLimit:
    """A handler that ends the run `limit_sec` seconds after the handler was made, at one iteration on all ranks."""

    def __init__(self, limit_sec: int = 28800) -> None:
        if not isinstance(limit_sec, int):
            raise TypeError(f"limit_sec must be a whole number of seconds, not {limit_sec!r}")
        if limit_sec <= 0:
            raise ValueError(f"limit_sec must be above 0, not {limit_sec}")
        self.limit_sec = limit_sec
        self._start = monotonic()
        self._time_is_up = DeferredCheck(CALLS_PER_EXCHANGE)
        self._last_iteration = 0

    def __call__(self, engine: Engine) -> None:
        """Terminate the engine's run if the time is up."""
        iteration = engine.state.iteration
        is_over = monotonic() - self._start > self.limit_sec
        reached = self._time_is_up.check(iteration, float(is_over))
        # Called rarely, it would hear the other ranks far too late, and can afford to wait for them.
        if reached is None and iteration - self._last_iteration > 1:
            reached = self._time_is_up.settle()
        self._last_iteration = iteration
        if reached is not None:
            engine.logger.info("The limit of %d seconds is reached", self.limit_sec)
            engine.terminate()
