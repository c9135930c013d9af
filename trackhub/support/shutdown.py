"""How the process ends: the one SIGTERM handler, the one exit hook, and the status that an ending stands for.

Whoever has something to do at the end joins a `Stage`. On SIGTERM the stages run in order, with the handler that was
there before ours between `UNWIND` and `CLOSE`. The handler is installed only while someone takes part.
"""

import atexit
import concurrent.futures.thread
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from types import FrameType
from typing import Any, Literal, Self

from trackhub.support import sigterm_gaps
from trackhub.support.exits import uncaught_error, watch_exit
from trackhub.support.forks import free_orphaned_locks
from trackhub.support.notices import BackgroundThread

Ending = Literal["finished", "failed", "killed"]

FLUSH_SECONDS = 2.0
CLOSE_SECONDS = 20.0  # Schedulers commonly send SIGKILL 30 s after SIGTERM.
MAIN_THREAD_WAIT = 1.0
"""A child process whose main thread has not heard of SIGTERM by then is ended by another thread."""
KILLED_EXIT_CODES = (128 + signal.SIGINT, 128 + signal.SIGTERM)


class Stage(Enum):
    """When a participant's action is called. All but the last two are steps of handling SIGTERM, in this order."""

    HOLD = auto()
    """On the main thread. Takes the signal over: nothing else runs until the holder leaves and raises it again."""
    FLUSH = auto()
    """Each on a thread of its own, for `FLUSH_SECONDS` in all. The process may yet live on."""
    UNWIND = auto()
    """On the main thread. May raise, to end the program through its `finally` blocks."""
    CLOSE = auto()
    """On threads, for `CLOSE_SECONDS` in all, unless another handler takes over. Then the process dies."""
    EXIT = auto()
    """When the interpreter exits, the newest participant first."""
    FORK = auto()
    """In a forked child, which has the parent's objects and none of its threads. The child takes no further part."""


class Participant:
    """Takes part in a stage from its creation until `leave`, or until the end of its `with` block.

    Only the main thread can install a signal handler, so one made elsewhere hears SIGTERM only if ours is in place.
    """

    def __init__(self, stage: Stage, action: Callable[[], object]) -> None:
        self.stage = stage
        self.action = action
        _participants.append(self)
        if stage is Stage.EXIT:
            watch_exit()
            run_first_at_exit()
            _register_thread_exit_hook()
        elif stage is not Stage.FORK:
            _install_handler(stage)

    def leave(self) -> None:
        """Stop taking part. May be called more than once, from any thread."""
        with suppress(ValueError):
            _participants.remove(self)
        _remove_idle_handler()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.leave()


# No lock guards this list: a signal may interrupt the thread that holds one. Readers take a copy.
_participants: list[Participant] = []
_has_thread_exit_hook = False


def status_after(error: BaseException | None) -> Ending:
    """Return the status of a run that this exception has ended."""
    if error is None or isinstance(error, GeneratorExit):
        return "finished"
    if isinstance(error, KeyboardInterrupt):
        return "killed"
    if isinstance(error, SystemExit) and (error.code is None or (isinstance(error.code, int) and not error.code)):
        return "finished"
    if isinstance(error, SystemExit) and error.code in KILLED_EXIT_CODES:
        return "killed"
    return "failed"


def is_pruning(error: BaseException | None) -> bool:
    """Return whether this is how Optuna ends a trial early, which is no failure."""
    optuna = sys.modules.get("optuna.exceptions")
    return optuna is not None and isinstance(error, optuna.TrialPruned)


def sigterm_exit() -> SystemExit:
    """Return the exception that stands for an ending by SIGTERM."""
    return SystemExit(128 + signal.SIGTERM)


def status_after_abort(error: BaseException | None) -> Ending:
    """Return the status of a run that a framework says did not finish. Some answer SIGTERM with exit code 0."""
    if error is None:
        return "failed"
    status = status_after(error)
    return "killed" if status == "finished" else status


def raise_again(number: int) -> None:
    """Raise a signal that was held back. If nothing handles it, the process ends, also as a container's first."""
    if signal.getsignal(number) is not signal.SIG_DFL:
        signal.raise_signal(number)
        return
    os.kill(os.getpid(), number)  # This thread may have it blocked.
    if os.getpid() == 1:  # The kernel spares that one. It would go on, and exit as if it had finished.
        os._exit(128 + number)


def run_first_at_exit() -> None:
    """Make our exit hook the newest, and so the first to run. An SDK adds a hook of its own when it opens a run."""
    atexit.unregister(_on_exit)
    atexit.register(_on_exit)


def _actions(stage: Stage) -> list[Callable[[], object]]:
    return [participant.action for participant in _participants.copy() if participant.stage is stage]


class _SigtermHandler:
    """Runs the stages. `previous` is the handler that this one replaced."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self._has_run = False
        self._standing_in = threading.Lock()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._has_run = True
        if self._standing_in.locked():
            time.sleep(FLUSH_SECONDS + CLOSE_SECONDS)  # The process dies meanwhile.
        holders = _actions(Stage.HOLD)
        for hold in holders:
            hold()
        if holders or self.previous is signal.SIG_IGN:
            return
        _run_on_threads(Stage.FLUSH, FLUSH_SECONDS)
        for unwind in _actions(Stage.UNWIND):
            unwind()
        if callable(self.previous):
            self.previous(number, frame)
            return
        # A later handler that calls this one has taken the ending over; one that wants to die puts this one back.
        if signal.getsignal(number) is self:
            _run_on_threads(Stage.CLOSE, CLOSE_SECONDS)
            signal.signal(number, signal.SIG_DFL)
            raise_again(number)

    def stand_in(self) -> None:
        """On another thread: end the process as the handler would, if the main thread does not get to that."""
        time.sleep(MAIN_THREAD_WAIT)
        is_fatal = self.previous is signal.SIG_DFL and not (_actions(Stage.HOLD) or _actions(Stage.UNWIND))
        is_replaced = signal.getsignal(signal.SIGTERM) is not self
        if self._has_run or is_replaced or not is_fatal:
            return
        with self._standing_in:
            _run_on_threads(Stage.FLUSH, FLUSH_SECONDS)
            _run_on_threads(Stage.CLOSE, CLOSE_SECONDS)
            sigterm_gaps.die_by_sigterm()


def _stand_in_for_handler() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, _SigtermHandler):
        handler.stand_in()


def _install_handler(stage: Stage) -> None:
    current = signal.getsignal(signal.SIGTERM)
    if isinstance(current, _SigtermHandler):
        return
    is_ignored_or_foreign = current in (signal.SIG_IGN, None)  # None is a handler that was not set from Python.
    if is_ignored_or_foreign and stage is not Stage.HOLD:
        return
    with suppress(ValueError):  # Not the main thread.
        signal.signal(signal.SIGTERM, _SigtermHandler(current or signal.SIG_DFL))
        processes = sys.modules.get("multiprocessing.process")
        if processes and processes.parent_process():  # Whoever else sends SIGTERM follows it up with SIGKILL.
            sigterm_gaps.listen(_stand_in_for_handler)


def _remove_idle_handler() -> None:
    current = signal.getsignal(signal.SIGTERM)
    if isinstance(current, _SigtermHandler) and not _participants:
        with suppress(ValueError):  # Not the main thread. An idle handler only passes the signal on.
            signal.signal(signal.SIGTERM, current.previous)


def _run_on_threads(stage: Stage, seconds: float) -> None:
    """Run a stage with a deadline, since the signal may have caught the main thread holding any lock."""
    threads = [BackgroundThread("shutdown", action) for action in _actions(stage)]
    deadline = time.monotonic() + seconds
    with suppress(RuntimeError):  # No thread starts once the interpreter is shutting down.
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))


def _register_thread_exit_hook() -> None:
    global _has_thread_exit_hook
    if not _has_thread_exit_hook:
        _has_thread_exit_hook = True
        with suppress(AttributeError, RuntimeError):
            threading._register_atexit(_on_main_thread_end)  # type: ignore[attr-defined]


def _on_main_thread_end() -> None:
    """Run the exit stage early: worker processes skip `atexit`, and by then the SDKs can use no thread pool."""
    frames = sys._current_frames()
    idle_pool_worker = concurrent.futures.thread._worker.__code__
    # `threading.enumerate` takes a lock without which SIGTERM's handler can start no thread.
    for thread in threading._active.copy().values():  # type: ignore[attr-defined]
        if thread is threading.current_thread() or thread.daemon or thread.ident not in frames:
            continue
        if frames[thread.ident].f_code is not idle_pool_worker:
            return  # That thread may still be training; `atexit` comes after it has ended.
    _on_exit()


def _on_exit() -> None:
    error = uncaught_error()
    actions = _actions(Stage.EXIT)
    for action in reversed(actions):
        action()
    if actions and isinstance(error, KeyboardInterrupt):
        # CPython exits by SIGINT if the last text that it evaluated was interrupted, and imports evaluate some.
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _before_fork() -> None:
    if isinstance(signal.getsignal(signal.SIGTERM), _SigtermHandler):
        sigterm_gaps.block_for_fork()


def _on_fork() -> None:
    try:
        sigterm_gaps.stop_listening_in_child()
        free_orphaned_locks()
        for action in _actions(Stage.FORK):
            action()
        _participants.clear()
        _remove_idle_handler()
    finally:
        sigterm_gaps.unblock_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=sigterm_gaps.unblock_after_fork, after_in_child=_on_fork)
