"""Recording the console for each open logger, with one thread for all of them."""

import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from trackhub.capture.console.streams import Streams
from trackhub.capture.console.transcript import Transcript
from trackhub.capture.media.writer import Encoded, MediaJob, MediaWriter
from trackhub.journal.console import ConsoleLog
from trackhub.journal.records import Console, Failure
from trackhub.journal.writer import JournalWriter
from trackhub.support.notices import BackgroundThread, warn
from trackhub.support.waiting import Flag, call_with_timeout

T = TypeVar("T")

INTERVAL = 0.1


class _Listener:
    """Passes what the process prints to the transcript. It is used under `_lock`, and never touches a disk."""

    def __init__(self) -> None:
        self.streams = Streams()
        self.transcript = Transcript()
        self._stopped = Flag()
        BackgroundThread("console", self._run).start()

    def catch_up(self, *, settles: bool = False) -> None:
        writes = self.streams.take()
        try:
            if writes or settles:
                self.transcript.write(writes, settles=settles)
        except Exception as error:
            warn(f"some of the console's output could not be kept: {error!r}", repeat=False)

    def stop(self) -> None:
        self.streams.stop()
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(INTERVAL):
            with _lock:
                self.catch_up()


_listener: _Listener | None = None
_lock = threading.RLock()  # A finalizer may close a logger on the thread that has it.


class ConsoleCapture:
    """Keeps what the process prints among an attempt's private files, which the recorder stores.

    With `shared_by`, closing also queues it there, for the trackers. Any thread may call the methods.
    """

    def __init__(self, journal: JournalWriter, secrets: Mapping[str, Any], shared_by: MediaWriter | None) -> None:
        self._log = ConsoleLog(journal.private.files)
        self._file_name = f"console-{journal.start.id[:8]}.txt"
        self._media = shared_by
        self._listener = _with_lock(lambda: self._join(secrets))

    def flush(self) -> None:
        """Take in all that has been printed."""
        _with_lock(self._listener.catch_up)

    def close(self, failure: Failure | None) -> None:
        """Stop. `failure` is the exception that ends the attempt, which Python may print only later."""
        was_open = _with_lock(lambda: self._leave(failure))
        if was_open and self._media is not None and (content := self._log.text().encode()):
            record = Console(time.time(), self._file_name)
            self._media.put(MediaJob("console", len(content), lambda hurry: Encoded(record, content)))

    def _join(self, secrets: Mapping[str, Any]) -> _Listener:
        global _listener
        _listener = _listener or _Listener()
        _listener.catch_up(settles=True)
        _listener.transcript.learn_secrets(secrets)
        _listener.transcript.logs.append(self._log)
        _listener.streams.listen()
        return _listener

    def _leave(self, failure: Failure | None) -> bool:
        global _listener
        listener = self._listener
        if self._log not in listener.transcript.logs:
            return False
        listener.catch_up(settles=True)
        listener.transcript.leave(self._log, _yet_to_print(failure, self._log))
        if not listener.transcript.logs:
            listener.stop()
            _listener = None
        return True


def _with_lock(action: Callable[[], T]) -> T:
    """Call `action` off the main thread. SIGTERM's handler could not close a logger while that one has the lock."""

    def locked() -> T:
        with _lock:
            return action()

    return call_with_timeout(locked, math.inf) if threading.current_thread() is threading.main_thread() else locked()


def _yet_to_print(failure: Failure | None, log: ConsoleLog) -> str:
    """Return an exception's traceback, unless the log has it. Python prints none for an exit."""
    if failure is None or failure.type == "SystemExit":
        return ""
    last_line = failure.traceback.rstrip().rpartition("\n")[2]
    return "" if last_line in log.text()[-len(failure.traceback) :] else failure.traceback


def _forget_in_child() -> None:
    """A forked child has no thread that would take what it prints."""
    global _listener, _lock
    if _listener is not None:
        _listener.streams.stop()
        _listener.transcript.logs.clear()
    _listener, _lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
