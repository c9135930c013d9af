"""Waiting with a timeout that holds, also for a call on a mount that hangs.

Waits poll instead of using a lock or a condition, since a signal handler may interrupt the thread that holds one.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from trackhub.support.notices import BackgroundThread

T = TypeVar("T")

FIRST_POLL = 0.0005
LONGEST_POLL = 0.05
POLL_GROWTH = 1.2


class StalledError(TimeoutError):
    """A call made no progress in time. It may still be running."""


class Flag:
    """A `threading.Event` without its lock, which a signal could find the main thread holding. One thread waits."""

    def __init__(self) -> None:
        self._is_set = False
        self._nudges: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        self._is_set = True
        if self._nudges.empty():
            self._nudges.put(None)

    def clear(self) -> None:
        self._is_set = False

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether the flag is set, as soon as it is, or after `timeout` seconds."""
        with suppress(Empty):
            while not self._is_set:
                self._nudges.get(timeout=timeout)
        return self._is_set


def wait_until(is_done: Callable[[], bool], timeout: float, progress: Callable[[], object] = lambda: None) -> bool:
    """Wait for `is_done()`, and return False once `progress()` has stayed the same for `timeout` seconds."""
    mark = progress()
    deadline = time.monotonic() + timeout
    pause = FIRST_POLL
    while not is_done():
        new_mark = progress()
        if new_mark != mark:
            mark = new_mark
            deadline = time.monotonic() + timeout
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * POLL_GROWTH, LONGEST_POLL)
    return True


def call_with_timeout(function: Callable[[], T], timeout: float, progress: Callable[[], object] = lambda: None) -> T:
    """Call `function` on a thread of its own. Raises `StalledError` as `wait_until` would give up."""
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        BackgroundThread("disk", call).start()
    except RuntimeError:  # No thread starts once the interpreter is shutting down.
        return function()
    if not wait_until(outcome.done, timeout, progress):
        raise StalledError(f"no answer for {timeout:g} s")
    return outcome.result()
