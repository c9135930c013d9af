"""Saving at the next step boundary when the job is told to end."""

import os
import signal
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from functools import partial

from trackhub.checkpoints.workers import shield_loader_worker
from trackhub.device import DeferredCheck
from trackhub.distributed import all_reduce, barrier, group_size
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.support.notices import WarnOnce
from trackhub.support.shutdown import Participant, Stage

STEPS_PER_EXCHANGE = 2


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


class SaveOnSignal:
    """While the engine runs, holds the signals back until a step has ended and `save` has run, then raises one again.

    A signal to any one rank makes all of them save at the same iteration, and all of them get the signal.
    It is held for further steps until `ready()`, which must be the same on every rank.

    Everything runs on the main thread. `_note_signal` may interrupt any other method, and only takes note.
    """

    def __init__(self, signals: Collection[int], save: Callable[[Engine], None], ready: Callable[[], bool]) -> None:
        self._signals = set(signals)
        self._save = save
        self._ready = ready
        self._exchange = DeferredCheck(STEPS_PER_EXCHANGE)
        self._warn = WarnOnce()
        self._heard = 0  # The signal that this process owes itself, if any.
        self._all_ranks_know = False  # Of a signal to any of them.
        self._holding: ExitStack | None = None  # While the engine runs: what undoes `_hold`.

    def attach(self, engine: Engine) -> None:
        """Guard every run of this engine."""
        # An interrupted run goes on without STARTED.
        engine.add_event_handler(Events.STARTED | Events.ITERATION_STARTED, self._hold)

    def _hold(self, engine: Engine) -> None:
        if self._holding is not None:
            return
        holding = self._holding = ExitStack()
        # These come after the loggers, which get the last step before the process may die.
        ending = Events.TERMINATE | Events.INTERRUPT | Events.COMPLETED
        holding.enter_context(engine._add_final_observer(Events.ITERATION_COMPLETED, self._after_step))
        holding.enter_context(engine._add_final_observer(ending, self._at_end))
        holding.enter_context(engine._add_final_observer(Events.EXCEPTION_RAISED, self._after_error))
        if threading.current_thread() is not threading.main_thread():
            self._warn("save_on_sigterm and save_on_signals have no effect: only the main thread can handle a signal")
            return
        holding.enter_context(Participant(Stage.FORK, partial(shield_loader_worker, self._signals, os.getpid())))
        for number in self._signals:
            if number == signal.SIGTERM:
                holding.enter_context(Participant(Stage.HOLD, partial(self._note_signal, number)))
            else:
                earlier = signal.signal(number, self._note_signal)
                holding.callback(signal.signal, number, earlier or signal.SIG_DFL)

    def _note_signal(self, number: int, frame: object = None) -> None:
        if self._heard != signal.SIGTERM:  # An order to end outranks a notice.
            self._heard = number
        # The signal ends workers that have no shield, and torch reports their death by raising in mid-step.
        if self._holding is not None and hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            torchs_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._holding.callback(signal.signal, signal.SIGCHLD, torchs_handler)

    def _any_rank_is_signalled(self, engine: Engine) -> bool:
        if not self._all_ranks_know:
            signalled_at = self._exchange.check(engine.state.iteration, float(self._heard))
            self._all_ranks_know = signalled_at is not None
        return self._all_ranks_know

    def _after_step(self, engine: Engine) -> None:
        if self._any_rank_is_signalled(engine) and self._ready():
            self._save_and_release(engine)

    def _at_end(self, engine: Engine) -> None:
        if self._any_rank_is_signalled(engine) or self._exchange.settle() is not None:
            self._save_and_release(engine)
        else:
            self._release()

    def _after_error(self, engine: Engine, error: BaseException) -> None:
        # A loader whose workers were killed fails between two steps, where the state is whole.
        was_fetching = engine.state.batch is None and engine.state.dataloader is not None
        if self._heard and was_fetching and group_size() == 1:
            self._save_and_release(engine)
        else:
            self._release()

    def _save_and_release(self, engine: Engine) -> None:
        heard_by_any = all_reduce(int(self._heard), "MAX")
        self._heard = self._heard or heard_by_any
        try:
            self._save(engine)
            barrier()  # torchrun ends every rank once one has died.
        finally:
            if not engine.should_terminate:
                engine.terminate()
            self._release()

    def _release(self) -> None:
        """Stop holding the signal back, and raise it if it came."""
        if self._holding is not None:
            self._holding.close()
        self._holding = None
        self._all_ranks_know = False
        number, self._heard = self._heard, 0
        if number:
            # Another signal's default would end the process without closing the loggers.
            signal.raise_signal(number if callable(signal.getsignal(number)) else signal.SIGTERM)
