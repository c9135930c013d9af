"""The loop: epochs, iterations, and the ways to stop and go on."""

import logging
import warnings
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextvars import ContextVar
from itertools import islice, repeat
from time import perf_counter
from typing import Any

from trackhub.engine import plan
from trackhub.engine.dispatch import Dispatcher
from trackhub.engine.events import Events, accepts
from trackhub.engine.extensions import SaveCheck, StatePart, StateParts
from trackhub.engine.state import State

# A stretch of the loop. It yields where the run is interrupted, so that the next `run` goes on from that very spot.
Stretch = Generator[None, None, None]

_NO_BATCH = object()
_running: ContextVar[tuple["Engine", ...]] = ContextVar("running", default=())


def running_engines() -> tuple["Engine", ...]:
    return _running.get()


class _Terminated(BaseException):
    pass


class _EpochTerminated(BaseException):
    pass


def _asked(flag: object) -> bool:
    """Added as a handler, a method like `terminate` gets an engine in the place of its flag."""
    return bool(flag) and not isinstance(flag, Engine)


class Engine(Dispatcher):
    """Calls `process_function(engine, batch)` for each batch and fires events around it.

    `failure` is the exception that the last `run` raised, or one that a handler set to mark its stop as a failure.
    """

    def __init__(self, process_function: Callable[["Engine", Any], Any]) -> None:
        if process_function is None or not accepts(process_function, self, None):
            raise ValueError(f"an engine needs a function of (engine, batch), not {process_function!r}")
        super().__init__()
        self.logger = logging.getLogger(f"{__name__}.{type(self).__name__}")
        self.failure: BaseException | None = None
        self.should_terminate: bool | str = False
        self.should_terminate_single_epoch: bool | str = False
        self.should_interrupt = False
        self.state_dict_user_keys: list[str] = []
        self._process_function = process_function
        self._parts = StateParts()
        self.resumes_exactly = False
        self._paused: Stretch | None = None
        self._batches: Iterator[Any] | None = None  # None: the next batch begins a pass over the data.
        self._data_was_set = False
        self._restored = False
        self._ran_dry = False
        self._escaping = False  # The exception on its way out has been offered to the handlers.
        self._cut_short = False  # max_iters ended the last run inside an epoch.
        self._resume_at: int | None = None  # Until a resumed run's first batch: the iterations done in its epoch.

    def run(
        self,
        data: Iterable[Any] | None = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        epoch_length: int | None = None,
    ) -> State:
        """Run for `max_epochs` (1 by default) or `max_iters`. An unfinished run goes on; a finished one starts over.

        An epoch is `epoch_length` iterations: by default `len(data)`, or as many as the first pass gives.
        """
        if data is not None and not isinstance(data, Iterable):
            raise TypeError(f"data must be iterable, not {type(data).__name__}")
        self._prepare(data, max_epochs, max_iters, epoch_length)
        self.failure = None
        stretch, self._paused = self._paused or self._run(), None
        token = _running.set((*_running.get(), self))
        try:
            for _ in stretch:
                self._paused = stretch
                break
        except BaseException as error:
            self.failure = error
            level = logging.ERROR if isinstance(error, Exception) else logging.INFO
            self.logger.log(level, "Run ended at iteration %d by %r", self.state.iteration, error)
            raise
        finally:
            _running.reset(token)
            if self._paused is None:
                self._drop_run()
        return self.state

    def terminate(self, skip_completed: bool = False) -> None:
        """End the run after the current event: TERMINATE fires, then COMPLETED unless it is skipped."""
        self.logger.info("Asked to terminate at iteration %d", self.state.iteration)
        self.should_terminate = "skip_completed" if _asked(skip_completed) else True

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        """End the epoch after the current event. The next epoch begins a new pass over the data."""
        self.logger.info("Asked to end epoch %d at iteration %d", self.state.epoch, self.state.iteration)
        self.should_terminate_single_epoch = "skip_epoch_completed" if _asked(skip_epoch_completed) else True

    def interrupt(self) -> None:
        """Make `run` return after the current event. The next `run` goes on from there, with the same data."""
        self.logger.info("Asked to interrupt at iteration %d", self.state.iteration)
        self.should_interrupt = True

    def set_data(self, data: Iterable[Any]) -> None:
        """Take the next batch from the start of `data`. The epoch length stays as it is."""
        self.state.dataloader = data
        self._batches, self._data_was_set = None, True

    def state_dict(self) -> OrderedDict[str, Any]:
        """The run's position and limit, and the state attributes named in `state_dict_user_keys`."""
        limit = "max_epochs" if self.state.max_iters is None else "max_iters"
        keys = ("epoch_length", "iteration", limit, *self.state_dict_user_keys)
        return OrderedDict((key, getattr(self.state, key)) for key in keys) | self._parts.save()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Set where the next `run` goes on; a STARTED handler may call it too. `epoch` may stand for `iteration`."""
        plan.restore(self.state, state_dict, self.state_dict_user_keys)
        if self._paused is not None:
            self._drop_run()
        self._restored, self._cut_short = True, False
        self._parts.load(state_dict)

    def add_state_part(
        self,
        key: str,
        save: Callable[[], Any],
        load: Callable[[Any], None],
        *,
        is_complete: Callable[[], bool] | None = None,
    ) -> None:
        self._parts.add(key, StatePart(save, load, is_complete))

    def state_is_complete(self) -> bool:
        return self._parts.are_complete()

    def passes_save_checks(self) -> bool:
        handlers = [entry.handler for slot in self._allowed_events.values() for entry in slot.handlers + slot.observers]
        return all(handler.allows_save(self) for handler in handlers if isinstance(handler, SaveCheck))

    def _is_done(self) -> bool:
        return plan.is_done(self.state)

    def _drop_run(self) -> None:
        # Letting go of the iterator also ends a loader's workers.
        self._paused, self._batches, self._data_was_set = None, None, False

    def _prepare(
        self, data: Iterable[Any] | None, max_epochs: int | None, max_iters: int | None, epoch_length: int | None
    ) -> None:
        state = self.state
        plan.move_limit(state, max_epochs, max_iters)
        fresh = (state.max_epochs is None and state.max_iters is None) or (self._paused is None and self._is_done())
        if self._paused is not None and fresh:
            self._drop_run()
        if self._paused is not None or self._data_was_set:
            data = state.dataloader

        if fresh or (state.epoch_length is None and self._paused is None):
            state.epoch_length = plan.choose_epoch_length(data, epoch_length, state.epoch_length)
        elif state.epoch_length is None:
            state.epoch_length = epoch_length
        elif epoch_length not in (None, state.epoch_length):
            raise ValueError(f"epoch_length is {epoch_length}, but the run being resumed has {state.epoch_length}")
        state.dataloader = data
        if fresh:
            state.max_epochs, state.max_iters = None if max_iters else max_epochs or 1, max_iters
            self._start_over()
        elif self._cut_short:
            state.epoch -= 1
        self._cut_short = False

    def _start_over(self) -> None:
        self.state.iteration = self.state.epoch = 0
        self._restored = False

    def _forget_requests(self) -> None:
        self.should_terminate = self.should_terminate_single_epoch = self.should_interrupt = False

    def _run(self) -> Stretch:
        self._forget_requests()
        self.state.times.update({Events.EPOCH_COMPLETED.name: 0.0, Events.COMPLETED.name: 0.0})
        self.logger.info("Run starts at iteration %d", self.state.iteration)
        started = perf_counter()
        self._escaping = False
        try:
            try:
                self.fire_event(Events.STARTED)
                self._parts.discard_unclaimed()
                yield from self._obey()
                yield from self._run_epochs()
            except _Terminated:
                self.fire_event(Events.TERMINATE)
            except _EpochTerminated:
                raise RuntimeError("terminate_epoch() needs a running epoch: call it after EPOCH_STARTED") from None
            self._fire_timed(Events.COMPLETED, started, skip=self.should_terminate == "skip_completed")
            self.logger.info("Run ended after %.3f s", perf_counter() - started)
        except GeneratorExit:
            raise
        except BaseException as error:
            if self._escaping or not self._offer(error):
                raise

    def _run_epochs(self) -> Stretch:
        done = self._find_position()
        while not self._is_done() and not self.should_terminate:
            started, first_iteration = perf_counter(), self.state.iteration
            self.state.epoch += 1
            self.fire_event(Events.EPOCH_STARTED)
            yield from self._obey()
            try:
                yield from self._run_iterations(done)
            except Exception as error:
                if not self._offer(error):
                    raise
            yield from self._complete_epoch(started)
            if self.state.max_iters is not None and self.state.iteration == first_iteration and self._ran_dry:
                return  # No number of empty epochs would reach max_iters.
            done = 0

    def _complete_epoch(self, started: float) -> Stretch:
        skip = self.should_terminate_single_epoch == "skip_epoch_completed"
        self._fire_timed(Events.EPOCH_COMPLETED, started, skip)
        self.should_terminate_single_epoch = False
        self.logger.info("Epoch %d took %.3f s", self.state.epoch, perf_counter() - started)
        yield from self._obey()

    def _run_iterations(self, done: int) -> Stretch:
        # The hot path: the checks are written out, since a call would cost more than all of them together.
        state, fire, slot = self.state, self._fire, self._slot
        fetching, fetched = slot(Events.GET_BATCH_STARTED), slot(Events.GET_BATCH_COMPLETED)
        starting, completed = slot(Events.ITERATION_STARTED), slot(Events.ITERATION_COMPLETED)
        self._ran_dry = False
        try:
            while True:
                state.batch = None
                if state.dataloader is not None:
                    if fetching.in_use:
                        fire(fetching)
                    if self.should_terminate or self.should_terminate_single_epoch or self.should_interrupt:
                        yield from self._obey()

                batch = self._first_batch() if self._batches is None else next(self._batches, _NO_BATCH)
                if batch is _NO_BATCH:
                    if state.epoch_length is None:
                        state.epoch_length = done
                        return
                    self.fire_event(Events.DATALOADER_STOP_ITERATION)
                    yield from self._obey()
                    if (batch := self._first_batch()) is _NO_BATCH:
                        self._run_dry()
                        return
                state.batch, state.output = batch, None
                del batch  # Or it would stay on the device while the next one loads.

                if state.dataloader is not None:
                    if fetched.in_use:
                        fire(fetched)
                    if self.should_terminate or self.should_terminate_single_epoch or self.should_interrupt:
                        yield from self._obey()

                done += 1
                state.iteration += 1
                self.last_event_name = starting.event
                if starting.in_use:
                    fire(starting)
                if self.should_terminate or self.should_terminate_single_epoch or self.should_interrupt:
                    yield from self._obey()

                state.output = self._process_function(self, state.batch)
                if completed.in_use:
                    fire(completed)
                if self.should_terminate or self.should_terminate_single_epoch or self.should_interrupt:
                    yield from self._obey()

                if done == state.epoch_length:
                    return
                if state.iteration == state.max_iters:
                    self.should_terminate = self._cut_short = True
                    raise _Terminated
        except _EpochTerminated:
            fire(slot(Events.TERMINATE_SINGLE_EPOCH), details={"iter_counter": done})
            self._batches = None

    def _find_position(self) -> int:
        """Get ready to feed the run's first batch, and say how many iterations of its epoch are done already."""
        done = plan.done_in_next_epoch(self.state)
        self._resume_at = done if done or self._restored else None
        self._restored = False
        return done

    def _first_batch(self) -> Any:
        self._batches = self._begin_pass(self.state.dataloader)
        return next(self._batches, _NO_BATCH)

    def _begin_pass(self, data: Iterable[Any] | None) -> Iterator[Any]:
        done, self._resume_at = self._resume_at, None
        if data is None:
            return repeat(None)
        # An iterator, and a loader with a state of its own, know their position better than the engine does.
        if done is None or isinstance(data, Iterator) or hasattr(data, "load_state_dict"):
            return iter(data)
        length = plan.length_of(data)
        seen = self.state.iteration % length if length and not self._data_was_set else done
        self.logger.info("Reading past %d batches to resume at iteration %d", seen, self.state.iteration)
        return islice(data, seen, None)

    def _run_dry(self) -> None:
        self._ran_dry = True
        if not self._is_done():
            warnings.warn(f"the data ran out at iteration {self.state.iteration}, before the run's end", stacklevel=1)

    def _obey(self) -> Stretch:
        if self.should_terminate:
            raise _Terminated
        if self.should_terminate_single_epoch:
            raise _EpochTerminated
        if self.should_interrupt:
            self.fire_event(Events.INTERRUPT)
            self.should_interrupt = False
            yield

    def _fire_timed(self, event: Events, started: float, skip: bool) -> None:
        """The event's handlers can read the time taken so far; afterwards it includes their own."""
        self.state.times[event.name] = perf_counter() - started
        if not skip:
            self.fire_event(event)
            self.state.times[event.name] = perf_counter() - started

    def _offer(self, error: BaseException) -> bool:
        """Fire EXCEPTION_RAISED, and say whether a handler has taken the exception over."""
        slot = self._slot(Events.EXCEPTION_RAISED)
        handled, self._escaping = bool(slot.handlers), True
        if slot.in_use:
            self._fire(slot, (error,))
        self._escaping = not handled
        return handled
