"""Following a logger's trainer: how far it has got, where it resumed, and when it starts over."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from weakref import WeakSet

from trackhub.bindings.base import Binding
from trackhub.capture.overwrites import SEE_ALL
from trackhub.capture.recorder import Recorder
from trackhub.engine.events import Events
from trackhub.journal.records import MAX_STEP, Restart, Rewind
from trackhub.journal.writer import JournalWriter
from trackhub.support.notices import WarnOnce

_open_watches: WeakSet[TrainerWatch] = WeakSet()


class Evidence(IntEnum):
    """Why an engine may be taken for the trainer, from the weakest reason to the strongest."""

    NONE = 0
    ATTACHED = 1
    """A handler is attached to it. That is enough only if it resumes, or runs for several epochs."""
    ITERATES = 2
    """A handler logs its iterations as steps."""
    GIVES_STEPS = 3
    """Another engine's handler takes its steps from it."""
    NAMED = 4
    """A set-up helper was given it as the trainer."""


class TrainerWatch:
    """Stamps a session's records with the trainer's iteration, and writes where the trainer resumes.

    It runs on the training thread, except for `iteration`, which any thread that logs calls.
    """

    def __init__(self, writer: JournalWriter, recorder: Recorder, highest_step: int | None, *, appends: bool) -> None:
        self.highest_step = highest_step
        """The highest step of any scalars that are in force, as far as is known."""
        self.trainer: Binding | None = None
        """Known once it has started: until then, its iteration may be that of some checkpoint under test."""
        self.engines: dict[object, Binding] = {}
        """Those whose failure is the run's, by the attachment that brought each."""
        self.attachments = ExitStack()
        """Ends all that is attached for this session."""
        self.before_ending: Callable[[], None] = lambda: None
        """Logs what the handlers still hold of the training."""
        self.is_attached = True
        self.was_killed = False
        """Whether a signal is ending the session, which is known by the time of `before_ending`."""
        self.reached = 0
        """The highest iteration at which anything was logged, since the trainer last went back."""
        self._writer = writer
        self._recorder = recorder
        self._appends = appends
        self._evidence: dict[Binding, Evidence] = {}
        self._is_running = False
        self._failures_before_successor: list[BaseException | None] | None = None
        """Set once a newer logger follows the same trainer, whose later failures may be that one's."""
        self._warn = WarnOnce()
        _open_watches.add(self)
        if appends and writer.earlier_status is not None:
            recorder.put(Restart(time.time(), keep=True))

    @property
    def has_trained(self) -> bool:
        return self.trainer is not None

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

    def failures(self) -> list[BaseException | None]:
        """Return what ended the last training of each engine that counts."""
        if self._failures_before_successor is not None and not self.is_attached:
            return self._failures_before_successor
        return [engine.failure for engine in list(self.engines.values())]

    def watch(self, binding: Binding, evidence: Evidence) -> None:
        """Hear of an engine that a handler uses. Call this before attaching the handler."""
        if not binding.offers(Events.STARTED):
            return
        if binding not in self._evidence:
            self.attachments.callback(binding.subscribe(Events.STARTED, lambda: self._on_start(binding)))
            if binding.offers(Events.COMPLETED):
                self.attachments.callback(binding.subscribe(Events.COMPLETED, lambda: self._on_complete(binding)))
            for other in set(_open_watches) - {self}:
                other._note_successor(binding)
        elif evidence <= self._evidence[binding]:
            return
        self._evidence[binding] = evidence
        is_loaded = evidence >= Evidence.ITERATES and bool(binding.state.iteration)
        if (evidence is Evidence.NAMED or is_loaded) and self._may_rewind_earlier_attempts:
            self._recorder.put(Rewind(time.time(), None))

    def _note_successor(self, binding: Binding) -> None:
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
            _open_watches.discard(self)
            self.attachments.close()

    def rewind(self, step: int, key: str | None = None) -> None:
        """Write that training goes on after `step`."""
        self._recorder.put(Rewind(time.time(), step, key))
        self.highest_step = step
        self.reached = min(self.reached, step)

    @property
    def _may_rewind_earlier_attempts(self) -> bool:
        return self._writer.earlier_status is not None and not self._appends

    def _on_start(self, binding: Binding) -> None:
        iteration = int(binding.state.iteration or 0)
        if not self.is_attached or not self._is_trainer(binding, iteration):
            return
        earlier_trainer, self.trainer = self.trainer, binding
        self._is_running = True
        if earlier_trainer is None:
            self._start_attempt(binding, iteration)
        elif earlier_trainer is not binding:
            self._start_next_stage(iteration)
        elif iteration >= self.reached:
            self._failures_before_successor = None
        elif self._failures_before_successor is not None:
            self._give_way()
        else:
            self._go_back(binding, iteration)
        self.reached = iteration

    def _on_complete(self, binding: Binding) -> None:
        if binding is self.trainer:
            self._is_running = False

    def _is_trainer(self, binding: Binding, iteration: int) -> bool:
        """Return whether an engine that starts now is the trainer, or takes over from it. Evaluators start too."""
        if binding is self.trainer or self._evidence[binding] is Evidence.NAMED:
            return True
        strongest = max(self._evidence.values())
        is_nested = self._is_running and self.trainer is not None and self.trainer.failure is None
        if strongest is Evidence.NAMED or is_nested:
            return False
        has_epochs = (getattr(binding.state, "max_epochs", None) or 1) > 1
        return has_epochs or iteration > 0 or self._evidence[binding] >= max(strongest, Evidence.ITERATES)

    def _start_next_stage(self, iteration: int) -> None:
        if iteration and self._may_rewind_earlier_attempts:
            self.rewind(iteration)
        else:
            self._recorder.put(Restart(time.time(), keep=self._appends))

    def _start_attempt(self, trainer: Binding, iteration: int) -> None:
        if not self._may_rewind_earlier_attempts:
            return
        if iteration:
            self.rewind(iteration)
        elif self._writer.earlier_status == "finished" or self._evidence[trainer] is not Evidence.NAMED:
            # This may be other work, such as a second stage, so it replaces only what it logs again.
            self._recorder.put(Restart(time.time(), keep=False))
        else:
            if self.highest_step is not None:
                self._warn(
                    f"the trainer starts from 0, so all that the run has logged in training is superseded; {SEE_ALL}."
                    " To resume, load a checkpoint first; for a new run, choose another run_dir."
                )
            self.rewind(0)

    def _go_back(self, trainer: Binding, iteration: int) -> None:
        if self._appends:
            self._recorder.put(Restart(time.time(), keep=True))
        elif iteration:
            self._warn(
                f"the trainer went back from iteration {self.reached} to {iteration}, so what was logged in between "
                f"is superseded; {SEE_ALL}.",
                subject="rewind",
            )
            self.rewind(iteration)
        elif self._evidence[trainer] is Evidence.NAMED:
            self._warn(
                f"a second training starts on this logger, and its curves replace the first one's; {SEE_ALL}. Give "
                "each training a logger of its own, or pass if_exists='append' to keep both in one run."
            )
            self._recorder.put(Restart(time.time(), keep=False, announced=True))
        else:  # Its steps may be anything, so the warning is left to the first point that hides another.
            self._recorder.put(Restart(time.time(), keep=False))

    def _give_way(self) -> None:
        """A notebook cell was run again: the new training is the new logger's, and must not overwrite this run."""
        self.is_attached = False
        self.attachments.close()
        self._warn(
            f"the trainer starts over with a newer logger, so the one for {self._writer.folder.path} keeps "
            "its curves and no longer follows it. Close each logger when its training ends."
        )
