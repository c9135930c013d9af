"""Stopping on NaN without waiting for the device, and keeping a spoiled state out of checkpoints."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.support.notices import tell
from trackhub.training.late import Alarm, nan_level
from trackhub.training.metrics.base import unchanged
from trackhub.training.step import step_of

STEPS_PER_READ = 8


class TerminateOnNan:
    """A handler that ends the run, as failed, when the output holds a NaN or an infinity.

    On the host it stops at once. On a device, or with several ranks, it stops a few iterations later, at the same
    one on every rank; no checkpoint is written in between.
    """

    def __init__(self, output_transform: Callable[[Any], Any] = unchanged) -> None:
        self._output_transform = output_transform
        self._alarms: WeakKeyDictionary[Engine, Alarm] = WeakKeyDictionary()

    def __call__(self, engine: Engine) -> None:
        level = nan_level(self._output_transform(engine.state.output))
        iteration = self._alarm(engine).check(engine.state.iteration, level)
        if iteration is not None:
            _stop(engine, "the output", iteration)

    def _settle(self, engine: Engine) -> None:
        state, alarm, step = engine.state, self._alarm(engine), step_of(engine)
        # A checkpoint may come before this handler's turn in the iteration.
        output = None if state.output is None else self._output_transform(state.output)
        # A gradient can be NaN where the loss is not, and spoil the weights one step before the output shows it.
        for subject, value in (("the output", output), ("a weight or gradient", step and step.lasting_tensors(engine))):
            iteration = alarm.check(state.iteration, nan_level(value))
            iteration = alarm.settle() if iteration is None else iteration
            if iteration is not None:
                _stop(engine, subject, iteration)
                return

    def _alarm(self, engine: Engine) -> Alarm:
        alarm = self._alarms.get(engine)
        if alarm is None:
            alarm = self._alarms[engine] = Alarm(STEPS_PER_READ)
            engine.add_event_handler(Events.STARTED, self._forget)
            engine.add_event_handler(Events.TERMINATE | Events.INTERRUPT | Events.COMPLETED, self._settle)
        return alarm

    def _forget(self, engine: Engine) -> None:
        """The user may have loaded good weights since the last run."""
        self._alarms[engine] = Alarm(STEPS_PER_READ)
        engine.state.output = None


def state_is_sound(engine: Engine) -> bool:
    """Whether no NaN stop objects to saving now. Waits for late checks; every rank must call it.

    The engines that this one runs inside count too: an evaluator's checkpoint holds its trainer's weights.
    """
    for each in dict.fromkeys([engine, *_running_engines()]):
        for stop in _stops_of(each):
            if not _has_stopped(each):
                stop._settle(each)
            if _has_stopped(each):
                return False
    return True


def _stop(engine: Engine, subject: str, iteration: int) -> None:
    if not _has_stopped(engine):
        engine.failure = FloatingPointError(f"{subject} was NaN or infinite at iteration {iteration}")
        tell(f"{engine.failure}; stopping at iteration {engine.state.iteration}")
    if not engine.should_terminate:
        engine.terminate()


def _has_stopped(engine: Engine) -> bool:
    return isinstance(engine.failure, FloatingPointError)


def _stops_of(engine: Engine) -> list[TerminateOnNan]:
    slots = engine._allowed_events.values() if isinstance(engine, Engine) else ()
    handlers = [entry.handler for slot in slots for entry in slot.handlers + slot.observers]
    return list(dict.fromkeys(handler for handler in handlers if isinstance(handler, TerminateOnNan)))


def _running_engines() -> Iterator[Engine]:
    # The call stack knows this exactly, where a registry would be global and would mix up separate runs.
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is Engine.run.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back
