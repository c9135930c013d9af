"""Which iterations the set-up helpers log."""

from time import monotonic
from typing import Literal

from trackhub.bindings.base import Binding
from trackhub.loggers.arguments import check_count

Interval = int | Literal["auto"] | None

FIRST_ITERATIONS = 100
USUAL_INTERVAL = 100
LONGEST_GAP = 5.0


class Schedule:
    """Every so many iterations. With "auto", also each of the first ones, and enough others to leave no long gap."""

    def __init__(self, log_every_iters: Interval) -> None:
        self._is_automatic = isinstance(log_every_iters, str) and log_every_iters == "auto"
        self._every = USUAL_INTERVAL
        if not self._is_automatic:
            self._every = 1 if log_every_iters is None else check_count("log_every_iters", log_every_iters)
        self._logged_at = self._asked_at = monotonic()

    def start(self, trainer: Binding) -> None:
        """Hear that the trainer starts, by when it knows its own interval."""
        if self._is_automatic:
            self._every = min(trainer._log_interval() or USUAL_INTERVAL, USUAL_INTERVAL)
        self._logged_at = self._asked_at = monotonic()

    def is_regular(self, iteration: int) -> bool:
        """Return whether this iteration is logged whatever the time, as every rank knows."""
        return not iteration % self._every or (self._is_automatic and iteration <= FIRST_ITERATIONS)

    def is_due(self, iteration: int) -> bool:
        """Return whether to log the iteration that has just ended. Ask once for each."""
        if not self._is_automatic:
            return not iteration % self._every
        now = monotonic()
        next_chance = now + (now - self._asked_at)
        self._asked_at = now
        if self.is_regular(iteration) or next_chance - self._logged_at >= LONGEST_GAP:
            self._logged_at = now
            return True
        return False
