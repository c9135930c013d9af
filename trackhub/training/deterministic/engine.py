"""An engine whose resumed runs are bit-equal to unbroken ones.

Restoring the random state is not enough for that: it misses loader workers, and whatever handlers drew after the
checkpoint was written. So each batch, step and epoch gets a seed of its own, made from the run's seed and its number.
"""

from collections.abc import Callable
from typing import Any

from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.training.deterministic.position import SeededPosition


class DeterministicEngine(Engine):
    """An `Engine` that resumes exactly: put it in a checkpoint's `to_save`, beside the model and the optimizer.

    It draws its seed from torch when a run starts, and seeds the global generators before each batch and step. With
    several ranks, all of them must run it.
    """

    def __init__(self, process_function: Callable[[Engine, Any], Any]) -> None:
        super().__init__(process_function)
        position = SeededPosition()
        self._data_position = position
        self._resumes_exactly = True
        self.add_event_handler(Events.EPOCH_STARTED | Events.EPOCH_COMPLETED, position.seed_handlers)
        self.add_event_handler(Events.ITERATION_STARTED, position.enter_step)
        self.add_event_handler(Events.ITERATION_COMPLETED, position.leave_step)
