"""Saving at the next step boundary when the job is told to end."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from trackhub.device import DeferredCheck
from trackhub.distributed import barrier, group_size
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.support.notices import WarnOnce


class SaveOnSigterm:
    """While the engine runs, holds a SIGTERM back until a step has ended and `save` has run, then lets it through.

    A signal to any one rank makes all of them save at the same iteration, and all of them get the signal.
    It is held for further steps until `ready()`, which must be the same on every rank.
    """

    def __init__(self, save: Callable[[Engine], None], ready: Callable[[], bool]) -> None:
        self._save, self._ready = save, ready
        self._alarm = DeferredCheck(interval=2)
        self._warn = WarnOnce()
        self._signalled = False
        self._heard = False  # By every rank, of a signal to any.
        self._undo: ExitStack | None = None

    def attach(self, engine: Engine) -> None:
        # An interrupted run goes on without STARTED.
        engine.add_event_handler(Events.STARTED | Events.ITERATION_STARTED, self._hold)

    def _hold(self, engine: Engine) -> None:
        if self._undo is not None:
            return
        self._undo = undo = ExitStack()
        # Added last, these come after the loggers, which get the last step before the process may die.
        ending = Events.TERMINATE | Events.INTERRUPT | Events.COMPLETED
        undo.enter_context(engine.add_event_observer(Events.ITERATION_COMPLETED, self._after_step))
        undo.enter_context(engine.add_event_observer(ending, self._at_end))
        undo.enter_context(engine.add_event_observer(Events.EXCEPTION_RAISED, self._after_error))
        if threading.current_thread() is not threading.main_thread():
            self._warn("save_on_sigterm has no effect: only the main thread can handle a signal")
        else:
            self._catch(undo)

    def _catch(self, undo: ExitStack) -> None:
        earlier: Any = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        pid = os.getpid()

        def on_signal(number: int, frame: FrameType | None) -> None:
            if self._undo is undo and os.getpid() == pid:
                self._note_signal(undo)
            elif callable(earlier) and signal.getsignal(number) is not on_signal:  # A later handler has passed it on.
                earlier(number, frame)
            else:
                signal.signal(number, earlier)
                signal.raise_signal(number)

        def put_back() -> None:
            if signal.getsignal(signal.SIGTERM) is on_signal:
                signal.signal(signal.SIGTERM, earlier)

        signal.signal(signal.SIGTERM, on_signal)
        undo.callback(put_back)

    def _note_signal(self, undo: ExitStack) -> None:
        self._signalled = True
        # Schedulers signal the loader's workers too, and torch reports their death by raising in mid-step.
        if hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            undo.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))

    def _listen(self, engine: Engine) -> bool:
        self._heard = self._heard or self._alarm.check(engine.state.iteration, float(self._signalled)) is not None
        return self._heard

    def _after_step(self, engine: Engine) -> None:
        if self._listen(engine) and self._ready():
            self._save_and_let_go(engine)

    def _at_end(self, engine: Engine) -> None:
        if self._listen(engine) or self._alarm.settle() is not None:
            self._save_and_let_go(engine)
        else:
            self._let_go()

    def _after_error(self, engine: Engine, error: BaseException) -> None:
        # A loader whose workers were killed fails between two steps, where the state is whole.
        fetching = engine.state.batch is None and engine.state.dataloader is not None
        if self._signalled and fetching and group_size() == 1:
            self._save_and_let_go(engine)
        else:
            self._let_go()

    def _save_and_let_go(self, engine: Engine) -> None:
        self._signalled = True
        try:
            self._save(engine)
            barrier()  # torchrun ends every rank once one has died.
        finally:
            if not engine.should_terminate:
                engine.terminate()
            self._let_go()

    def _let_go(self) -> None:
        if self._undo is not None:
            self._undo.close()
        self._undo, self._heard = None, False
        signalled, self._signalled = self._signalled, False
        if signalled:
            signal.raise_signal(signal.SIGTERM)
