"""Saving at the next step boundary when the job is told to end."""

import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack

from trackhub.device import DeferredCheck
from trackhub.distributed import barrier, group_size
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.support.notices import WarnOnce
from trackhub.support.shutdown import Participant, Stage

STEPS_PER_EXCHANGE = 2


class SaveOnSigterm:
    """While the engine runs, holds a SIGTERM back until a step has ended and `save` has run, then raises it again.

    A signal to any one rank makes all of them save at the same iteration, and all of them get the signal.
    It is held for further steps until `ready()`, which must be the same on every rank.

    Everything runs on the main thread. `_note_signal` may interrupt any other method, and only takes note.
    """

    def __init__(self, save: Callable[[Engine], None], ready: Callable[[], bool]) -> None:
        self._save = save
        self._ready = ready
        self._exchange = DeferredCheck(STEPS_PER_EXCHANGE)
        self._warn = WarnOnce()
        self._is_signalled = False  # This process owes itself a SIGTERM.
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
        holding.enter_context(engine.add_final_observer(Events.ITERATION_COMPLETED, self._after_step))
        holding.enter_context(engine.add_final_observer(ending, self._at_end))
        holding.enter_context(engine.add_final_observer(Events.EXCEPTION_RAISED, self._after_error))
        if threading.current_thread() is threading.main_thread():
            holding.enter_context(Participant(Stage.HOLD, self._note_signal))
        else:
            self._warn("save_on_sigterm has no effect: only the main thread can handle a signal")

    def _note_signal(self) -> None:
        self._is_signalled = True
        # Schedulers signal the loader's workers too, and torch reports their death by raising in mid-step.
        if self._holding is not None and hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            torchs_handler = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._holding.callback(signal.signal, signal.SIGCHLD, torchs_handler)

    def _any_rank_is_signalled(self, engine: Engine) -> bool:
        if not self._all_ranks_know:
            signalled_at = self._exchange.check(engine.state.iteration, float(self._is_signalled))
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
        if self._is_signalled and was_fetching and group_size() == 1:
            self._save_and_release(engine)
        else:
            self._release()

    def _save_and_release(self, engine: Engine) -> None:
        self._is_signalled = True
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
        if self._is_signalled:
            self._is_signalled = False
            signal.raise_signal(signal.SIGTERM)
