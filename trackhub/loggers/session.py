"""One writer's time with a run folder: the recorder and the delivery, from opening to the final status."""

import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Protocol

from trackhub.capture.recorder import Recorder
from trackhub.delivery.modes import Mode, choose_delivery
from trackhub.delivery.target import Target
from trackhub.journal.records import End
from trackhub.journal.writer import JournalWriter
from trackhub.support import shutdown
from trackhub.support.paths import StrPath
from trackhub.support.shutdown import Ending, Participant, Stage

JOURNAL_PATIENCE = 5.0  # However short the wait for trackers, the journal gets this long.


class CanFail(Protocol):
    @property
    def failure(self) -> BaseException | None: ...


class Session:
    def __init__(
        self, targets: Sequence[Target], run_dir: StrPath | None, name: str | None, mode: Mode, timeout: float
    ) -> None:
        self.timeout = timeout
        self.is_open = True
        self.terminated = False
        self.on_close = ExitStack()
        self.engines: dict[object, CanFail] = {}
        """Those whose failure is the run's, by the attachment that brought each."""
        self._status: Ending | None = None
        self._closed = False
        self._outer_error = sys.exception()
        self._delivery = choose_delivery(mode, targets)
        stored = [target.stored(settled=mode != "manual") for target in targets if target.registered]
        self.writer = JournalWriter(run_dir, name, stored)
        self.recorder = Recorder(self.writer)

    def start(self) -> None:
        _open.append(self)
        self._participants = [
            Participant(Stage.FLUSH, self._on_sigterm),
            Participant(Stage.CLOSE, lambda: self.close("killed")),
            Participant(Stage.EXIT, self._on_exit),
            Participant(Stage.FORK, self.disown),
        ]
        try:
            self._delivery.start(self.writer.folder, self.timeout, on_open=shutdown.run_first_at_exit)
        except BaseException:  # A wrong setting must leave an earlier run as it was.
            earlier = self.writer.earlier_status
            try:
                self.writer.restore_manifest()
            finally:
                self.close(None if earlier == "running" else earlier, min(self.timeout, JOURNAL_PATIENCE), report=False)
            raise

    def flush_journal(self, timeout: float) -> bool:
        return self.recorder.flush(timeout)

    def flush(self, timeout: float) -> bool:
        return self.flush_journal(max(timeout, JOURNAL_PATIENCE)) & self._delivery.flush(timeout)

    def close(self, status: Ending | None = None, timeout: float | None = None, *, report: bool = True) -> None:
        """Takes no lock: a signal may interrupt one call with another, and each step bears repeating."""
        if self._closed:
            return
        timeout = self.timeout if timeout is None else timeout
        if self._status is None:
            self._status = "killed" if self.terminated and status != "finished" else status or self._true_status()
        try:
            self.on_close.close()
        finally:
            self.is_open = False
            try:
                self.recorder.close(End(time.time(), self._status), max(timeout, JOURNAL_PATIENCE))
                self._delivery.close(timeout, report=report)
            finally:
                self._closed = True
                if self in _open:
                    _open.remove(self)
                for participant in self._participants:
                    participant.leave()

    def _on_sigterm(self) -> None:
        self.terminated = True
        self.flush(shutdown.FLUSH_SECONDS)

    def _on_exit(self) -> None:
        error = shutdown.uncaught_error()
        self.close(shutdown.status_after(error) if error else None)

    def _true_status(self) -> Ending:
        # In a `finally` or `except` block, the error in hand is the reason for closing.
        in_hand = None if sys.exception() is self._outer_error else sys.exception()
        errors = [*(engine.failure for engine in list(self.engines.values())), in_hand]
        return next((status for status in map(shutdown.status_after, errors) if status != "finished"), "finished")

    def disown(self) -> None:
        """In a forked child, which has the parent's objects but none of its threads."""
        self.is_open, self._closed = False, True
        _open.clear()


_open: list[Session] = []


def sync_journals() -> None:
    """Put on disk all that the open loggers have been given. Called before a checkpoint, so a resume leaves no gap."""
    for session in _open.copy():
        session.flush_journal(JOURNAL_PATIENCE)
