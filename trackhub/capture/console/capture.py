"""Recording the console for each open logger, with one thread for all of them."""

import os
import threading
import time
from collections.abc import Mapping
from typing import Any

from trackhub.capture.console.streams import Streams
from trackhub.capture.console.transcript import Transcript
from trackhub.capture.media.writer import Encoded, MediaJob, MediaWriter
from trackhub.journal.console import ConsoleLog
from trackhub.journal.records import Console, Failure
from trackhub.journal.writer import JournalWriter
from trackhub.support.notices import BackgroundThread, warn
from trackhub.support.waiting import Flag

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
_lock = threading.RLock()  # A signal handler may close a logger while its thread opens another.


class ConsoleCapture:
    """Keeps what the process prints among an attempt's private files, which the recorder stores.

    With `shared_by`, closing also queues it there, for the trackers. Any thread may call the methods.
    """

    def __init__(self, journal: JournalWriter, secrets: Mapping[str, Any], shared_by: MediaWriter | None) -> None:
        global _listener
        self._log = ConsoleLog(journal.private.files)
        self._file_name = f"console-{journal.start.id[:8]}.txt"
        self._media = shared_by
        with _lock:
            self._listener = _listener = _listener or _Listener()
            _listener.catch_up(settles=True)
            _listener.transcript.learn_secrets(secrets)
            _listener.transcript.logs.append(self._log)
            _listener.streams.listen()

    def flush(self) -> None:
        """Take in all that has been printed."""
        with _lock:
            self._listener.catch_up()

    def close(self, failure: Failure | None) -> None:
        """Stop. `failure` is the exception that ends the attempt, which Python may print only later."""
        global _listener
        with _lock:
            listener = self._listener
            if self._log not in listener.transcript.logs:
                return
            listener.catch_up(settles=True)
            listener.transcript.leave(self._log, _yet_to_print(failure, self._log))
            if not listener.transcript.logs:
                listener.stop()
                _listener = None
        if self._media is not None and (content := self._log.text().encode()):
            record = Console(time.time(), self._file_name)
            self._media.put(MediaJob("console", len(content), lambda hurry: Encoded(record, content)))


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
