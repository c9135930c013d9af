"""Closing open loggers, with the true status, however the process ends."""

import atexit
import concurrent.futures.thread
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, Literal, Protocol

Ending = Literal["finished", "failed", "killed"]
SIGTERM_GRACE = 20.0  # Schedulers commonly send SIGKILL 30 s after SIGTERM.
SIGTERM_FLUSH = 2.0


class Closable(Protocol):
    terminated: bool

    def flush_journal(self, timeout: float) -> bool: ...
    def flush(self, timeout: float) -> bool: ...
    def close(self, status: Ending | None = None, timeout: float | None = None) -> None: ...
    def disown(self) -> None: ...


_open: list[Closable] = []


def status_after(error: BaseException | None) -> Ending:
    if error is None or isinstance(error, GeneratorExit):
        return "finished"
    if isinstance(error, SystemExit):
        killed = (128 + signal.SIGINT, 128 + signal.SIGTERM)
        return "finished" if not error.code else "killed" if error.code in killed else "failed"
    return "killed" if isinstance(error, KeyboardInterrupt) else "failed"


def uncaught_error() -> BaseException | None:
    """The exception that is ending the program. At a prompt, the last one shown says nothing about the run."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        # multiprocessing catches a worker's exception, and keeps nothing of it but this.
        if frame.f_globals.get("__name__") == "multiprocessing.process" and frame.f_locals.get("exitcode"):
            return SystemExit(frame.f_locals["exitcode"])
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def watch(session: Closable) -> None:
    _open.append(session)
    run_first_at_exit()
    with suppress(AttributeError, RuntimeError):
        threading._register_atexit(_close_before_shutdown)  # type: ignore[attr-defined]
    previous = signal.getsignal(signal.SIGTERM)
    if previous not in (None, signal.SIG_IGN) and not isinstance(previous, _SigtermHandler):
        with suppress(ValueError):  # Only the main thread may set a handler.
            signal.signal(signal.SIGTERM, _SigtermHandler(previous))


def unwatch(session: Closable) -> None:
    with suppress(ValueError):
        _open.remove(session)
    _restore_sigterm()


def flush_journals(timeout: float) -> None:
    for session in list(_open):
        session.flush_journal(timeout)


def run_first_at_exit() -> None:
    """Exit hooks run last in, first out, and an SDK adds its own when it opens a run: ours must be newer."""
    atexit.register(_close_all)


def _restore_sigterm() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    if not _open and isinstance(handler, _SigtermHandler):
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, handler.previous)


def _close_before_shutdown() -> None:
    """Runs when the main thread ends: in a worker process too, and while the SDKs can still use thread pools."""
    frames = sys._current_frames()
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    running = [frames[thread.ident].f_code for thread in others if not thread.daemon and thread.ident in frames]
    if all(code is concurrent.futures.thread._worker.__code__ for code in running):  # All but an idle pool may train.
        _close_all()


def _close_all() -> None:
    error, sessions = uncaught_error(), _open[::-1]
    for session in sessions:
        session.close(status_after(error) if error else None)
    if sessions and isinstance(error, KeyboardInterrupt):
        # CPython exits by SIGINT if the last text that it evaluated was interrupted, and imports evaluate some.
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


class _SigtermHandler:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        sessions = list(_open)
        for session in sessions:
            session.terminated = True
        _for_each(sessions, lambda session: session.flush(SIGTERM_FLUSH), SIGTERM_FLUSH)
        if callable(self.previous):
            self.previous(number, frame)
            return
        # A later handler that calls this one has taken the ending over; one that wants to die puts this one back.
        if signal.getsignal(number) is self:
            _for_each(sessions, lambda session: session.close("killed"), SIGTERM_GRACE)
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _for_each(sessions: list[Closable], action: Callable[[Closable], object], seconds: float) -> None:
    """On threads and with a deadline, since the signal may have caught the main thread holding any lock."""
    threads = [threading.Thread(target=action, args=(session,), daemon=True) for session in sessions]
    with suppress(RuntimeError):  # No thread starts once the interpreter is shutting down.
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(seconds / len(threads))


def _disown_all() -> None:
    while _open:
        _open.pop().disown()
    _restore_sigterm()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
