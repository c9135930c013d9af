"""Following a logger's trainer: how far it has got, and where it starts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Literal, Protocol
from weakref import WeakSet

from trackhub.bindings.base import Binding
from trackhub.engine.events import Events
from trackhub.journal.records import MAX_STEP
from trackhub.session.requests import Mark, mark_in
from trackhub.support.notices import warn


class Marker(Protocol):
    """A session, as far as following a trainer needs one."""

    def mark(self) -> dict[str, Any]: ...
    def expect_trainer(self) -> None: ...
    def offer_goal(self, key: str, mode: Literal["min", "max"], source: str) -> None: ...
    def go_back(self, step: int, *, marks: list[Mark], by_trainer: bool) -> None: ...


class TrainerWatch:
    """Knows the trainer's iteration, puts the session's mark into its checkpoints, and says where it starts.

    The trainer is the engine that a set-up helper or `global_step_from_engine` names. If none is named, it is the
    outermost engine that has a handler attached. It runs on the training thread, except for `iteration`, which any
    thread that logs calls.
    """

    def __init__(self, session: Marker) -> None:
        self.trainer: Binding | None = None
        """Known once it has started: until then, its iteration may be that of some checkpoint under test."""
        self.engines: dict[object, Binding] = {}
        """Those whose failure is the run's, by the attachment that brought each."""
        self.used: WeakSet[Binding] = WeakSet()
        """Every engine that has had a handler attached."""
        self.attachments = ExitStack()
        """Ends all that is attached for this session."""
        self.before_ending: Callable[[], None] = lambda: None
        """Logs what the handlers still hold of the training."""
        self.is_attached = True
        self.was_killed = False
        """Whether a signal is ending the session, which is known by the time of `before_ending`."""
        self.reached = 0
        """The highest iteration at which anything was logged, since the trainer last started."""
        self._session = session
        self._named: set[Binding] = set()
        self._started: set[Binding] = set()
        self._is_running = False
        self._failures_before_successor: list[BaseException | None] | None = None
        """Set once a newer logger follows the same trainer, whose later failures may be that one's."""

    def iteration(self) -> int | None:
        """Return the trainer's iteration, for a record that is being logged."""
        trainer = self.trainer
        if trainer is None or not self.is_attached:
            return None
        iteration = trainer.state.iteration
        if type(iteration) is not int or not 0 <= iteration <= MAX_STEP:
            return None
        if iteration > self.reached:
            self.reached = iteration
        return iteration

    @property
    def has_successor(self) -> bool:
        """Whether a newer logger follows the trainer too."""
        return self._failures_before_successor is not None

    def failures(self) -> list[BaseException | None]:
        """Return what ended the last training of each engine that counts."""
        if self._failures_before_successor is not None and not self.is_attached:
            return self._failures_before_successor
        return [engine.failure for engine in list(self.engines.values())]

    def watch(self, binding: Binding, *, is_named: bool) -> None:
        """Hear of an engine that a handler uses. Call this before attaching the handler."""
        if not binding.offers(Events.STARTED):
            return
        if is_named:
            self._named.add(binding)
            self._session.expect_trainer()
        if self in binding._followers:
            return
        self.attachments.callback(binding.subscribe(Events.STARTED, lambda: self._on_start(binding)))
        if binding.offers(Events.COMPLETED):
            self.attachments.callback(binding.subscribe(Events.COMPLETED, lambda: self._on_complete(binding)))
        for earlier in binding._followers:
            earlier.note_successor(binding)
        binding._followers.append(self)
        self.attachments.callback(binding._followers.remove, self)

    def offer_goal(self, engines: Sequence[object], key: str, mode: Literal["min", "max"], source: str) -> None:
        """Pass on a goal, if a handler of the session is attached to any of some engines."""
        if any(binding.engine is engine for binding in [*self.used, *self._named] for engine in engines):
            self._session.offer_goal(key, mode, source)

    def mark_for(self, binding: Binding) -> Mapping[str, Any] | None:
        """Return the mark for a checkpoint of this engine, if it is the trainer."""
        if binding is not self.trainer and binding not in self._named:
            return None
        return self._session.mark() | {"at": int(binding.state.iteration or 0)}

    def note_successor(self, binding: Binding) -> None:
        """Hear that a newer logger follows this engine."""
        if binding is self.trainer:
            self.before_ending()
            self._failures_before_successor = self.failures()

    def detach(self, *, killed: bool) -> None:
        """Log what is left of the training, and end all that is attached."""
        self.was_killed = killed
        try:
            if self.is_attached:
                self.before_ending()
        finally:
            self.attachments.close()

    def _on_start(self, binding: Binding) -> None:
        if not self.is_attached or not self._is_trainer(binding):
            return
        iteration = int(binding.state.iteration or 0)
        goes_back = binding is self.trainer and iteration < self.reached
        if goes_back and self._failures_before_successor is not None:
            self._give_way()
            return
        is_first_start = binding not in self._started
        self._started.add(binding)
        self.trainer, self.reached, self._is_running = binding, iteration, True
        self._failures_before_successor = None
        marks = _marks_at(binding, iteration)
        is_named = binding in self._named
        # An engine that nobody has named may be an evaluator, which starts from 0 each time.
        if (is_first_start and (is_named or iteration)) or (iteration and (goes_back or marks)):
            self._session.go_back(iteration, marks=marks, by_trainer=is_named or bool(marks))
        goal = binding._goal()
        if goal is not None:
            self._session.offer_goal(*goal)

    def _on_complete(self, binding: Binding) -> None:
        if binding is self.trainer:
            self._is_running = False

    def _is_trainer(self, binding: Binding) -> bool:
        if self._named:
            return binding in self._named
        is_nested = self._is_running and self.trainer is not None and self.trainer.failure is None
        return binding is self.trainer or not is_nested

    def _give_way(self) -> None:
        """A notebook cell was run again: the new training is the new logger's, and must not be added to this run."""
        self.is_attached = False
        self.attachments.close()
        warn(
            "the trainer starts over with a newer logger, so the earlier one keeps its curves and no longer follows "
            "it. Close each logger when its training ends."
        )


def _marks_at(binding: Binding, iteration: int) -> list[Mark]:
    """Return the marks of the checkpoint that was loaded, unless the engine has moved on from it."""
    marks = []
    for state in binding._loaded_marks:
        with suppress(ValueError):
            marks.append(mark_in(state))
    return [mark for mark in marks if mark.at == iteration and iteration]
