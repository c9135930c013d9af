"""The engine as users see it: starting, stopping, saving and loading a run, and its extension points."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from typing import Any

from trackhub.engine import plan
from trackhub.engine.events import Events, accepts
from trackhub.engine.extensions import SaveCheck, StatePart, StateParts
from trackhub.engine.loop import SKIP_COMPLETED, SKIP_EPOCH_COMPLETED, CutShort, Loop, Pausable
from trackhub.engine.state import State
from trackhub.support.arguments import refuse_text
from trackhub.support.shutdown import is_pruning

_running: ContextVar[tuple["Engine", ...]] = ContextVar("trackhub_running_engines", default=())
_after_run: ContextVar[ExitStack | None] = ContextVar("trackhub_after_run", default=None)


def running_engines() -> tuple["Engine", ...]:
    """Return the engines whose `run` the caller is inside, the outermost first. Each thread has its own."""
    return _running.get()


def leave_after_run(context: AbstractContextManager[Any]) -> None:
    """Enter a context, and leave it when the outermost `run` under way ends or is interrupted. Without one, never."""
    stack = _after_run.get()
    if stack is not None:
        stack.enter_context(context)


class Engine(Loop):
    """Calls `process_function(engine, batch)` for each batch and fires events around it.

    One thread runs an engine and changes its handlers. Any thread may call `terminate` or `interrupt`.
    """

    failure: BaseException | None
    """The exception that the last `run` raised, or one that a handler set to mark its stop as a failure."""

    _resumes_exactly = False
    """Whether a run that is resumed from `state_dict` repeats an unbroken one, as `DeterministicEngine`'s does."""

    _start_over_when_finished = True
    """With False, `run` leaves a finished run where it is: it fires STARTED and COMPLETED, and no epoch."""

    _before_inner_run: Callable[[], None] | None = None
    """Called before each run of an engine inside this one's."""

    _after_inner_step: Callable[[], None] | None = None
    """Called after each iteration of the engines that run inside this one."""

    _training_id: str | None = None
    """What checkpoints call this training, once one has been saved. It lasts until the run starts over."""

    _began_at_zero = False
    """Whether this engine has made every iteration of its run."""

    def __init__(self, process_function: Callable[["Engine", Any], Any]) -> None:
        if process_function is None or not accepts(process_function, self, None):
            raise ValueError(f"an engine needs a function of (engine, batch), not {process_function!r}")
        super().__init__(process_function)
        self.failure = None
        self.state_dict_user_keys: list[str] = []
        """The attributes of `state` that `state_dict` saves besides the position. Append your own."""
        self._state_parts = StateParts()
        self._evaluation_parts: dict[str, StatePart] = {}
        """What an evaluation changes, and must be taken back if that is repeated. Saving these waits for nothing."""
        self._save_checks: list[Callable[[Engine], bool]] = []
        self._interrupted_run: Pausable | None = None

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
        refuse_text(max_epochs=max_epochs, max_iters=max_iters, epoch_length=epoch_length)
        self._plan_run(data, max_epochs, max_iters, plan.whole_epoch_length(epoch_length))
        self.failure = None
        loop = self._interrupted_run or self._run()
        self._interrupted_run = None
        enclosing = _running.get()
        for observer in filter(None, (outer._before_inner_run for outer in enclosing)):
            observer()
        # An evaluator's lines could not be told from its trainer's.
        self._progress_level = logging.DEBUG if enclosing else logging.INFO
        token = _running.set((*enclosing, self))
        try:
            with ExitStack() as after_run:
                if not enclosing:
                    after_run.callback(_after_run.reset, _after_run.set(after_run))
                for observer in filter(None, (outer._after_inner_step for outer in enclosing)):
                    after_run.enter_context(self._add_final_observer(Events.ITERATION_COMPLETED, observer))
                for _ in loop:  # It yields only when it is interrupted.
                    self._interrupted_run = loop
                    break
        except CutShort:  # It is no failure.
            raise
        except BaseException as error:
            self.failure = error
            is_fault = isinstance(error, Exception) and not is_pruning(error)
            level = logging.ERROR if is_fault else self._progress_level
            self.logger.log(level, "Run ended at iteration %d by %r", self.state.iteration, error)
            raise
        finally:
            _running.reset(token)
            if self._interrupted_run is None:
                self._data_position.end_run(self)
        return self.state

    def terminate(self, skip_completed: bool = False) -> None:
        """End the run after the current event: TERMINATE fires, then COMPLETED unless it is skipped."""
        self.logger.info("Asked to terminate at iteration %d", self.state.iteration)
        self.should_terminate = SKIP_COMPLETED if _is_set(skip_completed) else True

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        """End the epoch after the current event. The next epoch begins a new pass over the data."""
        self.logger.info("Asked to end epoch %d at iteration %d", self.state.epoch, self.state.iteration)
        self.should_terminate_single_epoch = SKIP_EPOCH_COMPLETED if _is_set(skip_epoch_completed) else True

    def interrupt(self) -> None:
        """Make `run` return after the current event. The next `run` goes on from there, with the same data."""
        self.logger.info("Asked to interrupt at iteration %d", self.state.iteration)
        self.should_interrupt = True

    def _is_finished(self) -> bool:
        """Return whether the run has reached its `max_epochs` or `max_iters`."""
        return self._data_position.is_finished(self)

    def set_data(self, data: Iterable[Any]) -> None:
        """Take the next batch from the start of `data`. The epoch length stays as it is."""
        self.state.dataloader = data
        self._data_position.change_data()

    def state_dict(self) -> OrderedDict[str, Any]:
        """Return the run's position and limit, the attributes named in `state_dict_user_keys`, and the state parts."""
        limit = "max_epochs" if self.state.max_iters is None else "max_iters"
        keys = ("epoch_length", "iteration", limit, *self.state_dict_user_keys)
        saved = OrderedDict((key, getattr(self.state, key)) for key in keys)
        if self._training_id is not None:
            saved["training_id"] = self._training_id
        saved.update(self._data_position.save(self))
        saved.update(self._state_parts.save())
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Set where the next `run` goes on; a STARTED handler may call it too. `epoch` may stand for `iteration`."""
        plan.restore(self.state, state_dict, self.state_dict_user_keys)
        self._training_id, self._began_at_zero = state_dict.get("training_id"), False
        self._drop_interrupted_run()
        self._data_position.load(self, state_dict)
        self._state_parts.load(state_dict)

    def add_state_part(
        self,
        key: str,
        save: Callable[[], Any],
        load: Callable[[Any], None],
        *,
        is_complete: Callable[[], bool] | None = None,
    ) -> None:
        """Put `save()` in the state dict under `key`, unless it is empty, and hand it to `load` on a load.

        A state dict without the key still loads: `load` then gets an empty dict. If one with the key was loaded
        since the last STARTED, `load` is called at once. `is_complete` says whether `save` would capture everything
        now, and must be the same on every rank.
        """
        self._state_parts.add(key, StatePart(save, load, is_complete))

    def _state_is_complete(self) -> bool:
        """Return whether `state_dict` would now capture all that every state part needs for an exact resume."""
        return self._state_parts.are_complete()

    def add_save_check(self, check: Callable[["Engine"], bool]) -> None:
        """Let a checkpoint be saved only if `check(engine)` is true. Every rank calls it, and all must agree.

        It guards the checkpoints that hold this engine, and those that it or an engine inside its run triggers.
        """
        self._save_checks.append(check)

    def _passes_save_checks(self) -> bool:
        """Run the checks before a save, and return whether all allow it. Every rank must call this."""
        attached: list[object] = [function for handlers in self._events.values() for function in handlers.functions()]
        from_handlers = [handler._allows_save for handler in attached if isinstance(handler, SaveCheck)]
        return all(check(self) for check in [*dict.fromkeys(from_handlers), *self._save_checks])

    def _plan_run(
        self, data: Iterable[Any] | None, max_epochs: int | None, max_iters: int | None, epoch_length: int | None
    ) -> None:
        """Decide whether the run starts over or goes on, and set its data, limits and epoch length."""
        state = self.state
        position = self._data_position
        self._give_counters_to_state()
        position.prepare_run(self, data, is_interrupted=self._interrupted_run is not None)
        plan.move_limit(state, max_epochs, max_iters)
        is_finished = self._interrupted_run is None and self._is_finished()
        has_limit = state.max_epochs is not None or state.max_iters is not None
        starts_over = not has_limit or (is_finished and self._start_over_when_finished)
        if starts_over:
            self._drop_interrupted_run()

        is_interrupted = self._interrupted_run is not None
        if is_interrupted or position.data_was_set:
            data = state.dataloader
        if starts_over or (state.epoch_length is None and not is_interrupted):
            state.epoch_length = plan.choose_epoch_length(data, epoch_length, state.epoch_length)
        elif state.epoch_length is None:
            state.epoch_length = epoch_length
        elif epoch_length not in (None, state.epoch_length) and not is_finished:
            raise ValueError(f"epoch_length is {epoch_length}, but the run being resumed has {state.epoch_length}")
        state.dataloader = data

        if starts_over:
            if state.iteration:
                self._training_id, self._began_at_zero = None, False
            plan.set_limit(state, max_epochs, max_iters)
            position.start_over(self)
        else:
            position.continue_run(self)

    def _after_started(self) -> None:
        self._state_parts.discard_unclaimed()
        self._began_at_zero |= self.state.iteration == 0

    def _drop_interrupted_run(self) -> None:
        if self._interrupted_run is not None:
            self._interrupted_run = None
            self._data_position.end_run(self)


def _is_set(flag: object) -> bool:
    """Return whether a flag is true. Added as a handler, a method like `terminate` gets an engine in its place."""
    return bool(flag) and not isinstance(flag, Engine)
