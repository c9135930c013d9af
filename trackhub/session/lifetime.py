"""When a session ends, and with which status: at `close`, on a signal, at exit, or once it is abandoned."""

from __future__ import annotations

import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Protocol

from trackhub.capture.recorder import Recorder
from trackhub.delivery.watchdog import Watchdog
from trackhub.mirror.worker import Mirror
from trackhub.session.cells import CellWatch
from trackhub.session.endings import Verdict, most_telling, verdict_after
from trackhub.session.jobs import current_job
from trackhub.session.trainers import TrainerWatch
from trackhub.support import shutdown
from trackhub.support.exits import uncaught_error
from trackhub.support.notices import BackgroundThread
from trackhub.support.shutdown import Ending, Participant, Stage

DROPPED_WAIT = 3.0
"""How long a dropped logger stays open, in case the program is about to fail, as in `sys.exit(main())`."""
FEW_SESSIONS = 8

_open: list[Lifetime] = []
_collect_at = FEW_SESSIONS
"""With this many sessions open, some may be garbage that Python has yet to find: a trainer is full of cycles."""
_last_failed_opened_at = 0.0
"""When the latest session was opened that has been closed as failed or killed."""


class OpenSession(Protocol):
    """A session, as far as ending it needs one."""

    is_open: bool
    is_owner: bool
    timeout: float
    last_logged_at: float | None
    recorder: Recorder
    mirror: Mirror | None
    trainers: TrainerWatch

    @property
    def path(self) -> Path: ...
    def flush_what_is_published(self, timeout: float) -> bool: ...
    def shut(self, verdict: Verdict, timeout: float, *, report: bool) -> bool: ...


class Lifetime:
    """Ends a session once, whoever asks first, and gives it its verdict.

    It holds the session weakly until the logger is dropped, since the session holds the trainer, and that the logger.
    Any thread may call the methods. `close` takes no lock, since a signal may interrupt one call with another; each
    step of ending bears repeating.
    """

    def __init__(self, session: OpenSession) -> None:
        self.watchdog = Watchdog()
        self.has_all: bool | None = None
        """Whether the journal and the trackers got everything, once the session has ended."""
        self._session = weakref.ref(session)
        self._dropped: OpenSession | None = None
        self._opened_at = time.time()
        self._job = current_job()
        self._cell = CellWatch(lambda: self._logged_at or self._opened_at)
        self._error_at_open = sys.exception()
        self._block_verdict: Verdict | None = None
        self._uses_sdk = self._was_terminated = False
        self._verdict: Verdict | None = None
        self._hooks = ExitStack()
        self._news: SimpleQueue[None] = SimpleQueue()  # A finalizer may use this, unlike an event.
        self._closing_unattended = threading.RLock()

    @property
    def session(self) -> OpenSession | None:
        """The session. It is None for an instant, while the garbage collector finds that the logger is dropped."""
        return self._dropped or self._session()

    def begin(self, *, uses_sdk: bool) -> None:
        """Count the session as open, and take part in the process's shutdown.

        If the script `uses_sdk`, it may go on doing so without the logger, so only the next logger ends a dropped one.
        """
        self._uses_sdk = uses_sdk
        _open.append(self)
        actions: dict[Stage, Callable[[], object]] = {
            Stage.FLUSH: self._on_sigterm,
            Stage.CLOSE: lambda: self.close(None if self._has_ended_its_work else "killed"),
            Stage.EXIT: self._close_unattended,
            Stage.FORK: self._on_fork,
        }
        for stage, action in actions.items():
            self._hooks.enter_context(Participant(stage, action))
        self._cell.watch(self._hooks)
        if not uses_sdk:
            with suppress(RuntimeError):  # No thread starts once the interpreter is shutting down.
                BackgroundThread("lifetime", self._close_once_dropped).start()

    def note_dropped(self, session: OpenSession) -> None:
        """Hear that nothing refers to the logger any more. This is for its finalizer, so it only leaves word."""
        if self.has_all is None:
            self._dropped = session
            self._news.put(None)

    def take_back(self) -> bool:
        """Keep a dropped session open for another logger, and return whether there was such a one."""
        with self._closing_unattended:
            session, self._dropped = self._dropped, None
        return session is not None

    def note_ending_error(self, error: BaseException | None) -> None:
        """Say which exception is leaving the logger's `with` block, or that none is."""
        self._block_verdict = verdict_after(error)

    def close(self, status: Ending | None = None, timeout: float | None = None) -> None:
        """End the attempt. A `status` overrides the one that was observed.

        In a `finally` or `except` block, the exception in hand is taken for the reason to close.
        """
        in_hand = None if sys.exception() is self._error_at_open else sys.exception()
        block = self._block_verdict or verdict_after(in_hand)
        self._close([self._job_verdict(), block], status, timeout)

    def end(self, verdict: Verdict, timeout: float | None, *, report: bool = True) -> None:
        """End the attempt with this verdict, unless it has one. `report` prints what did not reach a tracker."""
        session = self.session
        if self.has_all is not None or session is None:
            return
        self._verdict = verdict = self._verdict or verdict
        if verdict.status != "finished" and session.is_owner:
            global _last_failed_opened_at
            _last_failed_opened_at = max(_last_failed_opened_at, self._opened_at)
        has_all = False
        try:
            has_all = session.shut(verdict, session.timeout if timeout is None else timeout, report=report)
        finally:
            self.has_all, self._dropped, self._job = has_all, None, None
            with suppress(ValueError):
                _open.remove(self)
            self._news.put(None)
            self._hooks.close()
            self.watchdog.release()

    def _close(self, seen: list[Verdict | None], status: Ending | None = None, timeout: float | None = None) -> None:
        verdict = most_telling([*map(verdict_after, self._trainers_failures()), *seen])
        if status is not None:
            verdict = verdict._replace(status=status)
        if self._was_terminated and status != "finished":
            verdict = Verdict("killed")
        self.end(verdict, timeout)

    def _close_unattended(self) -> None:
        """Close a session that was left open, by how its job of a sweep, its notebook's cell or the program ended."""
        with self._closing_unattended:
            # At exit newer sessions are closed first, so a later job that the error belongs to has taken it by now.
            is_left_behind = self._logged_at is not None and self._logged_at < _last_failed_opened_at
            error = None if is_left_behind else uncaught_error()
            job = self._job_verdict()
            if job is not None and job.status == "finished":
                self._close([job])
            else:
                self._close([job, verdict_after(error), self._cell.verdict])

    def _close_once_dropped(self) -> None:
        while self.has_all is None:
            try:
                self._news.get(timeout=None if self._dropped is None else DROPPED_WAIT)
            except Empty:
                with self._closing_unattended:
                    if self._dropped is not None:
                        self._close_unattended()

    def _is_abandoned(self, wanted: Path | None) -> bool:
        """Return whether nobody can be expected to close this session, now that a logger wants this folder."""
        if self._dropped is not None:
            return True
        if self._job is not None and self._job.has_crashed:
            return True
        if not self._holds(wanted):
            return False
        has_job_ended = self._job_verdict() is not None
        return self._cell.has_passed or has_job_ended or any(self._trainers_failures())

    def _holds(self, folder: Path | None) -> bool:
        return (session := self.session) is not None and session.path == folder

    @property
    def _logged_at(self) -> float | None:
        session = self.session
        return None if session is None else session.last_logged_at

    def _trainers_failures(self) -> list[BaseException | None]:
        session = self.session
        return [] if session is None else session.trainers.failures()

    def _job_verdict(self) -> Verdict | None:
        job = self._job
        return None if job is None else job.verdict(self._logged_at)

    @property
    def _has_ended_its_work(self) -> bool:
        """If so, SIGTERM cuts nothing short. That is how a pool ends its idle workers."""
        return self._dropped is not None and not self._uses_sdk

    def _on_sigterm(self) -> None:
        self._was_terminated |= not self._has_ended_its_work
        if (session := self.session) is not None:
            session.recorder.flush(shutdown.FLUSH_SECONDS)  # Before any media, since the process may die soon.
            if session.mirror is not None:
                session.mirror.send_lines(shutdown.FLUSH_SECONDS)
            session.flush_what_is_published(shutdown.FLUSH_SECONDS)

    def _on_fork(self) -> None:
        self.has_all = False
        self.watchdog.drop_pipe()
        if (session := self.session) is not None:
            session.is_open = False
        _open.clear()


def open_sessions() -> list[OpenSession]:
    """Return the sessions that this process has open, the oldest first."""
    return [session for lifetime in _open.copy() if (session := lifetime.session) is not None]


def close_abandoned(wanted: Path | None = None) -> None:
    """End the sessions that nobody else can be expected to, before a new one opens. An owner names its folder."""
    global _collect_at
    is_crowded = len(_open) >= _collect_at
    holders = [lifetime for lifetime in _open.copy() if lifetime._holds(wanted)]
    is_folder_taken = not all(holder._is_abandoned(wanted) for holder in holders)
    if is_crowded or is_folder_taken:
        gc.collect()
    for lifetime in _open.copy():
        if lifetime._is_abandoned(wanted):
            lifetime._close_unattended()
    next_time = len(_open) + FEW_SESSIONS
    _collect_at = next_time if is_crowded else min(_collect_at, next_time)
