"""Saving at the next step boundary when the job is told to end."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Protocol

import torch

from trackhub.checkpoints.unfinished import UnfinishedEvents
from trackhub.checkpoints.workers import before_each_batch, shielded_workers
from trackhub.device import DeferredCheck
from trackhub.distributed import all_meet, all_reduce, barrier, group_size, key_value_store, next_key
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.engine.loop import CutShort
from trackhub.support.notices import BackgroundThread, tell
from trackhub.support.shutdown import Participant, Stage, raise_again

STEPS_PER_EXCHANGE = 2
PATIENCE = 3.0
"""The seconds for which a validation may go on after a signal. torchrun allows 30 in all."""
LOOK_INTERVAL = 0.5
MEETING_WAITS = (1.0, 1.0, 2.0, 4.0, 4.0)
"""How long a rank waits for the others, after each of a validation's next batches. One may need it for a step first."""


def check_signals(given: Iterable[int | str]) -> list[signal.Signals]:
    """Return the signals with these numbers or names, such as "SIGUSR1" or "usr1", or raise for one that is unfit."""
    if isinstance(given, str | int):
        raise TypeError(f"save_on_signals is a list of signals: write [{given!r}]")
    signals = []
    for each in given:
        try:
            name = "SIG" + each.upper().removeprefix("SIG") if isinstance(each, str) else signal.Signals(each).name
            signals.append(signal.Signals[name])
        except (KeyError, ValueError):
            raise ValueError(f"save_on_signals has {each!r}, which is no signal on this system") from None
        if name in ("SIGKILL", "SIGSTOP"):
            raise ValueError(f"save_on_signals has {name}, which no program can catch")
    return signals


def _is_being_cut_short() -> bool:
    return isinstance(sys.exception(), CutShort)


class Saver(Protocol):
    """A trainer's checkpoints, as far as a signal needs them."""

    is_saving: bool
    unfinished: UnfinishedEvents

    def save_before_stopping(self) -> None: ...


class SaveOnSignal:
    """While the trainer runs, holds the signals back until a step has ended and is saved, then raises one again.

    A signal to any one rank makes all of them save at the same iteration, and all of them get the signal. A handler
    that goes on for too long is cut short: in a single process anywhere, and with several ranks, which must leave no
    collective half done, between the batches of an engine or a loader that it runs.

    Everything runs on the main thread. `_note_signal` may interrupt any other method.
    """

    def __init__(self, trainer: Engine, signals: Collection[int], saver: Saver, off_main: Callable[[], None]) -> None:
        self._trainer = trainer
        self._signals = set(signals)
        self._saver = saver
        self._off_main = off_main
        self._holding: ExitStack | None = None  # While the trainer runs: what undoes `_hold`.
        self._forget()
        # An interrupted run goes on without STARTED.
        trainer.add_event_handler(Events.STARTED | Events.ITERATION_STARTED, self._hold)

    def _forget(self) -> None:
        self._heard = 0  # The signal that this process owes itself, if any.
        self._exchange = DeferredCheck(STEPS_PER_EXCHANGE)
        self._all_ranks_know = False  # Of a signal to any of them.
        self._is_stopping = False
        self._waiting: tuple[int, float] | None = None  # After which iteration the signal has been waiting, since when.
        self._looked = (-1, 0.0)  # In which iteration the other ranks were last asked about a signal, and when.
        self._meeting_waits = list(MEETING_WAITS)

    def _hold(self, trainer: Engine) -> None:
        if self._holding is not None:
            return
        holding = self._holding = ExitStack()
        # These come after the loggers, which get the last step before the process may die.
        ending = Events.TERMINATE | Events.INTERRUPT | Events.COMPLETED
        holding.enter_context(trainer._add_final_observer(Events.ITERATION_COMPLETED, self._after_step))
        holding.enter_context(trainer._add_final_observer(Events.EPOCH_COMPLETED, self._after_epoch))
        holding.enter_context(trainer._add_final_observer(ending, self._at_end))
        holding.enter_context(trainer._add_final_observer(Events.EXCEPTION_RAISED, self._after_error))
        if threading.current_thread() is not threading.main_thread():
            self._off_main()
            return
        if group_size() > 1:
            trainer._after_inner_step = partial(self._between_batches, next_key("signal"))
            holding.callback(setattr, trainer, "_after_inner_step", None)
            holding.enter_context(before_each_batch(trainer._after_inner_step))
        for number in self._signals:
            if number == signal.SIGTERM:
                holding.enter_context(Participant(Stage.HOLD, partial(self._note_signal, number)))
            else:
                earlier = signal.signal(number, self._note_signal)
                holding.callback(signal.signal, number, earlier or signal.SIG_DFL)
        if hasattr(signal, "pthread_sigmask"):
            holding.enter_context(shielded_workers(self._signals))

    def _note_signal(self, number: int, frame: object = None) -> None:
        is_first = not self._heard
        if self._heard != signal.SIGTERM:  # An order to end outranks a notice.
            self._heard = number
        if self._holding is None or self._is_stopping or group_size() > 1:
            return
        if is_first and hasattr(signal, "pthread_kill"):
            self._keep_signalling(self._holding, number)
        if self._has_waited_too_long():
            self._cut_short()

    @staticmethod
    def _keep_signalling(holding: ExitStack, number: int) -> None:
        """Have `_note_signal` called again and again: only a signal reaches the main thread wherever it is."""
        over, main = threading.Event(), threading.get_ident()

        def remind() -> None:
            while not over.wait(LOOK_INTERVAL):
                signal.pthread_kill(main, number)

        thread = BackgroundThread("signal", remind)
        thread.start()
        holding.callback(thread.join)
        holding.callback(over.set)

    def _has_waited_too_long(self) -> bool:
        """Return whether the trainer has been between the same two steps for longer than a signal can wait."""
        iteration, now = self._trainer.state.iteration, time.monotonic()
        if self._trainer._is_in_step or self._saver.is_saving or _is_being_cut_short():
            self._waiting = None
            return False
        if self._waiting is None or self._waiting[0] != iteration:
            self._waiting = iteration, now
        return now - self._waiting[1] >= PATIENCE

    def _between_batches(self, key: str) -> None:
        """The ranks' evaluators need not run in step, nor on all ranks, so they meet without a collective."""
        if self._is_stopping or not self._meeting_waits:
            return
        iteration, now = self._trainer.state.iteration, time.monotonic()
        if self._looked[0] != iteration:  # The trainer's own batch, which must cost nothing.
            self._looked, self._waiting = (iteration, now), None
            return
        if self._waiting is None and now < self._looked[1] + LOOK_INTERVAL:
            return
        self._looked = iteration, now
        store = key_value_store()
        if self._heard:
            store.set(key, "heard")
        if store.check([key]) and self._has_waited_too_long():
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.synchronize()  # Or a collective might be queued here, and not on a rank that is behind.
            if all_meet(f"{key}/{iteration}", self._meeting_waits.pop(0)):
                self._cut_short()

    def _cut_short(self) -> None:
        self._all_ranks_know = True
        self._waiting = None  # It is tried again, should a finalizer or a bare `except` swallow this.
        raise CutShort(self._trainer)

    def _any_rank_is_signalled(self, *, wait: bool) -> bool:
        if not self._all_ranks_know:
            signalled_at = self._exchange.check(self._trainer.state.iteration, float(self._heard))
            if signalled_at is None and wait:
                signalled_at = self._exchange.settle()
            self._all_ranks_know = signalled_at is not None
        return self._all_ranks_know

    def _after_step(self, trainer: Engine) -> None:
        is_due = self._any_rank_is_signalled(wait=False)
        saves_after_epoch = not trainer._resumes_exactly and trainer._data_position.is_closing(trainer)
        if is_due and trainer._state_is_complete() and not saves_after_epoch:
            self._save_and_release(was_cut_short=False)

    def _after_epoch(self, trainer: Engine) -> None:
        if self._any_rank_is_signalled(wait=True) and trainer._state_is_complete():
            self._save_and_release(was_cut_short=False)

    def _at_end(self) -> None:
        if self._any_rank_is_signalled(wait=True):
            self._save_and_release(was_cut_short=_is_being_cut_short())
        else:
            self._release()

    def _after_error(self, trainer: Engine, error: BaseException) -> None:
        # The signal may have ended a program that the data comes from. Between two steps the state is whole.
        if self._heard and not trainer._is_in_step and group_size() == 1:
            self._save_and_release(was_cut_short=True)
        else:
            self._release()

    def _save_and_release(self, *, was_cut_short: bool) -> None:
        self._is_stopping = True
        heard_by_any = all_reduce(int(self._heard), "MAX")
        self._heard = self._heard or heard_by_any
        try:
            if was_cut_short:
                self._saver.unfinished.note()
            self._saver.save_before_stopping()
            barrier()  # torchrun ends every rank once one has died.
        except Exception as error:
            tell(f"the checkpoint for the signal was not saved: {error}")  # The process may die before it is raised.
            raise
        finally:
            if not self._trainer.should_terminate:
                self._trainer.terminate()
            self._release()

    def _release(self) -> None:
        """Stop holding the signal back, and raise it if it came."""
        holding, self._holding = self._holding, None
        if holding is not None:
            holding.close()
        number = self._heard
        self._forget()
        if number:
            # Another signal's default would end the process without closing the loggers.
            raise_again(number if callable(signal.getsignal(number)) else signal.SIGTERM)
