"""The loop: epochs, iterations, and the ways to stop."""

import logging
import warnings
from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any

from trackhub.engine.dispatch import Dispatcher
from trackhub.engine.events import Events
from trackhub.engine.handlers import Turn
from trackhub.engine.position import DataPosition
from trackhub.support.notices import users_line

Pausable = Generator[None, None, None]
"""A part of the loop. It yields where the run is interrupted, so that the next `run` goes on from that very spot."""

SKIP_COMPLETED = "skip_completed"
SKIP_EPOCH_COMPLETED = "skip_epoch_completed"

_NO_BATCH = object()
_shown_warnings: dict[Any, Any] = {}


class _Terminated(BaseException):
    """Unwinds the loop after `terminate`."""


class _EpochTerminated(BaseException):
    """Unwinds an epoch after `terminate_epoch`."""


class CutShort(BaseException):
    """Unwinds an engine's handlers, and the runs inside them. That engine then fires TERMINATE, and no COMPLETED."""

    def __init__(self, engine: "Loop") -> None:
        self.engine = engine


class Loop(Dispatcher):
    """The part of `Engine` that runs the epochs once a run has been planned."""

    def __init__(self, process_function: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.logger = logging.getLogger(f"trackhub.engine.engine.{type(self).__name__}")
        """A standard logger, which reports starts, epochs and stops: at INFO, or inside another run at DEBUG."""
        self.should_terminate: bool | str = False
        """True, or a text that counts as true, once `terminate` has been called in this run."""
        self.should_terminate_single_epoch: bool | str = False
        """Likewise from `terminate_epoch` until the epoch has ended."""
        self.should_interrupt = False
        """True from `interrupt` until the run has paused."""
        self._data_position = DataPosition()
        self._progress_level = logging.INFO
        self._process_function = process_function
        self._is_in_step = False  # From ITERATION_STARTED until the step has returned.
        self._data_ran_out = False  # In the epoch that ran last.
        self._error_was_offered = False  # The exception on its way out has been through EXCEPTION_RAISED.

    def _after_started(self) -> None:
        """Called once the handlers of STARTED have run."""

    def _run(self) -> Pausable:
        self._forget_stop_requests()
        self._error_was_offered = self._is_in_step = False
        self.state.times.update({Events.EPOCH_COMPLETED.name: 0.0, Events.COMPLETED.name: 0.0})
        self.logger.log(self._progress_level, "Run starts at iteration %d", self.state.iteration)
        started = perf_counter()
        try:
            try:
                self.fire_event(Events.STARTED)
                self._after_started()
                yield from self._apply_stop_request()
                yield from self._run_epochs()
            except _Terminated:
                self.fire_event(Events.TERMINATE)
            except _EpochTerminated:
                raise RuntimeError("terminate_epoch() needs a running epoch: call it after EPOCH_STARTED") from None
            self._fire_timed(Events.COMPLETED, started, skip=self.should_terminate == SKIP_COMPLETED)
            self.logger.log(self._progress_level, "Run ended after %.3f s", perf_counter() - started)
        except GeneratorExit:  # An interrupted run was dropped.
            raise
        except CutShort as cut:
            if cut.engine is not self:
                raise
            self.should_terminate = SKIP_COMPLETED
            self.fire_event(Events.TERMINATE)
        except BaseException as error:
            if self._error_was_offered or not self._offer_to_handlers(error):
                raise

    def _run_epochs(self) -> Pausable:
        position = self._data_position
        lacks_epoch_completed = position.begin_epochs(self)
        if lacks_epoch_completed:
            self.state.epoch += 1
            yield from self._complete_epoch(perf_counter())
        done = position.resume_epoch(self)
        while not position.is_finished(self) and not self.should_terminate:
            started = perf_counter()
            first_iteration = self.state.iteration
            self.state.epoch += 1
            self.fire_event(Events.EPOCH_STARTED)
            yield from self._apply_stop_request()
            try:
                yield from self._run_iterations(done)
            except Exception as error:
                if not self._offer_to_handlers(error):
                    raise
            yield from self._complete_epoch(started)
            was_empty = self._data_ran_out and self.state.iteration == first_iteration
            if was_empty and self.state.max_iters is not None:
                return  # No number of empty epochs would reach max_iters.
            done = 0

    def _complete_epoch(self, started: float) -> Pausable:
        self._is_in_step = False
        self._data_position.complete_epoch(self)
        skip = self.should_terminate_single_epoch == SKIP_EPOCH_COMPLETED
        self._fire_timed(Events.EPOCH_COMPLETED, started, skip)
        self.should_terminate_single_epoch = False
        self.logger.log(self._progress_level, "Epoch %d took %.3f s", self.state.epoch, perf_counter() - started)
        yield from self._apply_stop_request()

    def _run_iterations(self, done: int) -> Pausable:
        """Run the rest of an epoch, of which `done` iterations lie behind."""
        # The hot path: the checks are written out, since a call would cost more than all of them together.
        state = self.state
        position = self._data_position
        fire = self._fire
        process = self._process_function
        get_batch_started = self._handlers_of(Events.GET_BATCH_STARTED)
        get_batch_completed = self._handlers_of(Events.GET_BATCH_COMPLETED)
        iteration_started = self._handlers_of(Events.ITERATION_STARTED)
        iteration_completed = self._handlers_of(Events.ITERATION_COMPLETED)
        self._data_ran_out = False
        try:
            while True:
                state.batch = None
                if state.dataloader is not None:
                    if get_batch_started.in_use:
                        fire(get_batch_started)
                    if self.should_terminate or self.should_terminate_single_epoch or self.should_interrupt:
                        yield from self._apply_stop_request()

                batch = self._begin_pass() if position.batches is None else next(position.batches, _NO_BATCH)
                if batch is _NO_BATCH:
                    if state.epoch_length is None:  # The first pass has measured it.
                        state.epoch_length = done
                        return
                    self.fire_event(Events.DATALOADER_STOP_ITERATION)
                    yield from self._apply_stop_request()
                    batch = self._begin_pass()
                    if batch is _NO_BATCH:
                        self._note_end_of_data()
                        return
                state.batch = batch
                state.output = None
                del batch  # Or it would stay on the device while the next one loads.

                if state.dataloader is not None:
                    if get_batch_completed.in_use:
                        fire(get_batch_completed)
                    if self.should_terminate or self.should_terminate_single_epoch or self.should_interrupt:
                        yield from self._apply_stop_request()

                done += 1
                self._is_in_step = True
                state.iteration += 1
                self.last_event_name = iteration_started.event
                if iteration_started.in_use:
                    fire(iteration_started)
                if self.should_terminate or self.should_terminate_single_epoch or self.should_interrupt:
                    yield from self._apply_stop_request()

                state.output = process(self, state.batch)
                self._is_in_step = False
                if iteration_completed.in_use:
                    fire(iteration_completed)
                if self.should_terminate or self.should_terminate_single_epoch or self.should_interrupt:
                    yield from self._apply_stop_request()

                if done == state.epoch_length:
                    return
                if state.iteration == state.max_iters:
                    self.should_terminate = True
                    position.stopped_inside_epoch = True
                    raise _Terminated
        except _EpochTerminated:
            fire(self._handlers_of(Events.TERMINATE_SINGLE_EPOCH), details={"iter_counter": done})
            position.batches = None

    def _begin_pass(self) -> Any:
        """Begin a pass over the data, and return its first batch."""
        batches = self._data_position.batches = self._data_position.begin_pass(self)
        return next(batches, _NO_BATCH)

    def _note_end_of_data(self) -> None:
        self._data_ran_out = True
        if not self._data_position.is_finished(self):
            message = f"the data ran out at iteration {self.state.iteration}, before the run's end"
            # With a registry, Python shows the same text once, and not again in each of the empty epochs that follow.
            warnings.warn_explicit(message, UserWarning, *users_line(), module=__name__, registry=_shown_warnings)

    def _forget_stop_requests(self) -> None:
        self.should_terminate = False
        self.should_terminate_single_epoch = False
        self.should_interrupt = False

    def _apply_stop_request(self) -> Pausable:
        if self.should_terminate:
            raise _Terminated
        if self.should_terminate_single_epoch:
            raise _EpochTerminated
        if self.should_interrupt:
            self.fire_event(Events.INTERRUPT)
            self.should_interrupt = False
            yield

    def _fire_timed(self, event: Events, started: float, skip: bool) -> None:
        """Fire an event and keep its time in `state.times`: for its handlers the time so far, then with their own."""
        self.state.times[event.name] = perf_counter() - started
        if not skip:
            self.fire_event(event)
            self.state.times[event.name] = perf_counter() - started

    def _offer_to_handlers(self, error: BaseException) -> bool:
        """Fire EXCEPTION_RAISED, and return whether a handler has taken the exception over."""
        handlers = self._handlers_of(Events.EXCEPTION_RAISED)
        is_handled = bool(handlers.by_turn[Turn.HANDLER])
        self._error_was_offered = True  # Also for an exception that a handler raises.
        if handlers.in_use:
            self._fire(handlers, (error,))
        self._error_was_offered = not is_handled
        return is_handled
