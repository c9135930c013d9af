"""Stopping on NaN without waiting for the device, and keeping a spoiled state out of checkpoints."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from trackhub.device import DeferredCheck
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.engine.extensions import SaveCheck
from trackhub.support.notices import tell
from trackhub.training.finite import nan_level
from trackhub.training.metrics.base import unchanged
from trackhub.training.supervised.step import training_step_of

STEPS_PER_READ = 8


class TerminateOnNan(SaveCheck):
    """A handler that ends the run, as failed, when the output holds a NaN or an infinity.

    On the host it stops at once. On a device, or with several ranks, it stops a few iterations later, at the same
    one on every rank; no checkpoint is written in between.
    """

    def __init__(self, output_transform: Callable[[Any], Any] = unchanged) -> None:
        self._output_transform = output_transform
        self._checks: WeakKeyDictionary[Engine, DeferredCheck] = WeakKeyDictionary()
        self._checked_at: WeakKeyDictionary[Engine, int] = WeakKeyDictionary()

    def __call__(self, engine: Engine) -> None:
        """Check the output of the engine's last step."""
        level = nan_level(self._output_transform(engine.state.output))
        self._checked_at[engine] = engine.state.iteration
        iteration = self._check_for(engine).check(engine.state.iteration, level)
        if iteration is not None:
            _stop(engine, "the output", iteration)

    def _allows_save(self, engine: Engine) -> bool:
        """Return whether no NaN has been seen, after waiting for the checks that are under way."""
        if not _has_stopped(engine):
            self._settle(engine)
        return not _has_stopped(engine)

    def _settle(self, engine: Engine) -> None:
        """Check all that could hold a NaN by now, and wait for the answer."""
        state = engine.state
        check = self._check_for(engine)
        step = training_step_of(engine)
        # A checkpoint may come before this handler's turn in the iteration. After that turn the output is left alone,
        # since a compiled model's validation may have written over it.
        is_unchecked = state.output is not None and self._checked_at.get(engine) != state.iteration
        output = self._output_transform(state.output) if is_unchecked else None
        # A gradient can be NaN where the loss is not, and spoil the weights one step before the output shows it.
        lasting = None if step is None else step.lasting_tensors(engine)
        for subject, value in (("the output", output), ("a weight or gradient", lasting)):
            iteration = check.check(state.iteration, nan_level(value))
            if iteration is None:
                iteration = check.settle()
            if iteration is not None:
                _stop(engine, subject, iteration)
                return

    def _check_for(self, engine: Engine) -> DeferredCheck:
        """Return this engine's check. The first call also adds the handlers for the start and end of its runs."""
        check = self._checks.get(engine)
        if check is None:
            check = self._checks[engine] = DeferredCheck(STEPS_PER_READ)
            engine.add_event_handler(Events.STARTED, self._forget)
            for ending in (Events.TERMINATE, Events.INTERRUPT, Events.COMPLETED):  # ignite's engine takes no union.
                engine.add_event_handler(ending, self._settle)
        return check

    def _forget(self, engine: Engine) -> None:
        """Drop what the last run left, since the user may have loaded good weights."""
        self._checks[engine] = DeferredCheck(STEPS_PER_READ)
        self._checked_at.pop(engine, None)
        engine.state.output = None


def _stop(engine: Engine, subject: str, iteration: int) -> None:
    if not _has_stopped(engine):
        engine.failure = FloatingPointError(f"{subject} was NaN or infinite at iteration {iteration}")
        tell(f"{engine.failure}; stopping at iteration {engine.state.iteration}")
    if not engine.should_terminate:
        engine.terminate()


def _has_stopped(engine: Engine) -> bool:
    return isinstance(getattr(engine, "failure", None), FloatingPointError)
