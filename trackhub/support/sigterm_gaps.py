"""Closing the two gaps in which a handler that is written in Python misses SIGTERM.

A process without a handler would have died. One that lives on hangs its parent, since `multiprocessing` ends a child by
one SIGTERM and then waits for ever, as at the end of every `with Pool()`.
"""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from trackhub.support.notices import BackgroundThread

_forking = threading.local()
_wakeup: int | None = None


def block_for_fork() -> None:
    """Keep SIGTERM pending until `unblock_after_fork`. Python forgets the signals that a new child has caught."""
    _forking.has_blocked = signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def unblock_after_fork() -> None:
    """Undo `block_for_fork`, if this thread has called it."""
    if vars(_forking).pop("has_blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def listen(action: Callable[[], object]) -> None:
    """Call `action` on a thread at each SIGTERM. The handler has to wait for the main thread, which may be blocked.

    Call this on the main thread. It does nothing if an event loop has the signals.
    """
    global _wakeup
    if _wakeup is not None or os.name != "posix":
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    if (other := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(other)
        os.close(reading)
        os.close(writing)
        return
    _wakeup = writing
    with suppress(RuntimeError):  # No thread starts once the interpreter is shutting down.
        BackgroundThread("sigterm", partial(_call_at_sigterm, reading, action)).start()


def stop_listening_in_child() -> None:
    """After a fork, keep the child's signals from the parent's listener."""
    global _wakeup
    if _wakeup is not None and (current := signal.set_wakeup_fd(-1)) != _wakeup:
        signal.set_wakeup_fd(current)
    _wakeup = None


def die_by_sigterm() -> None:
    """End the process from any thread. Only the main thread may call `signal.signal`."""
    import ctypes

    ctypes.pythonapi.PyOS_setsig(signal.SIGTERM, None)
    os.kill(os.getpid(), signal.SIGTERM)


def _call_at_sigterm(pipe: int, action: Callable[[], object]) -> None:
    while numbers := os.read(pipe, 256):
        if signal.SIGTERM in numbers:
            action()
