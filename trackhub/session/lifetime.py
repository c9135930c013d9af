"""When a session ends, and with which status: at `close`, on a signal, at exit, or once it is abandoned."""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trackhub.session.endings import Verdict, verdict_after
from trackhub.support import shutdown
from trackhub.support.notices import tell
from trackhub.support.shutdown import Ending, Participant, Stage

if TYPE_CHECKING:
    from trackhub.session.session import Session

_open: list[Lifetime] = []
_last_failed_opened_at = 0.0
"""When the latest session was opened that has been closed as failed or killed."""


class Lifetime:
    """Ends a session once, whoever asks first, and gives it its verdict.

    Any thread may call the methods. There is no lock, since a signal may interrupt one call with another; each step
    of ending bears repeating.
    """

    def __init__(self, session: Session, owner: object) -> None:
        self.session = session
        self.has_all: bool | None = None
        """Whether the journal and the trackers got everything, once the session has ended."""
        self._opened_at = time.time()
        self._owner = weakref.ref(owner)
        self._cell = _notebook_cell()
        self._error_at_open = sys.exception()
        self._ending_error: Callable[[], BaseException | None] = self._error_in_hand
        self._shown_error_at_open = getattr(sys, "last_value", None)
        self._was_terminated = False
        self._verdict: Verdict | None = None
        self._participants: list[Participant] = []

    def begin(self) -> None:
        """Count the session as open, and take part in the process's shutdown."""
        _open.append(self)
        self._participants = [
            Participant(Stage.FLUSH, self._on_sigterm),
            Participant(Stage.CLOSE, lambda: self.close("killed")),
            Participant(Stage.EXIT, self._on_exit),
            Participant(Stage.FORK, self._on_fork),
        ]

    def note_ending_error(self, error: BaseException | None) -> None:
        """Say which exception is ending the attempt, or that none is."""
        self._ending_error = lambda: error

    def close(self, status: Ending | None = None, timeout: float | None = None) -> None:
        """End the attempt. A `status` overrides the one that the trainer and the ending exception would give."""
        verdict = verdict_after([*self.session.trainers.failures(), self._ending_error()])
        if status is not None:
            verdict = verdict._replace(status=status)
        if self._was_terminated and status != "finished":
            verdict = Verdict("killed")
        self.end(verdict, self.session.timeout if timeout is None else timeout)

    def end(self, verdict: Verdict, timeout: float, *, report: bool = True) -> None:
        """End the attempt with this verdict, unless it has one. `report` prints what did not reach a tracker."""
        if self.has_all is not None:
            return
        self._verdict = verdict = self._verdict or verdict
        if verdict.status != "finished":
            global _last_failed_opened_at
            _last_failed_opened_at = max(_last_failed_opened_at, self._opened_at)
        has_all = False
        try:
            has_all = self.session.shut(verdict, timeout, report=report)
        finally:
            self.has_all = has_all
            with suppress(ValueError):
                _open.remove(self)
            for participant in self._participants:
                participant.leave()

    def _error_in_hand(self) -> BaseException | None:
        """In a `finally` or `except` block, the exception in hand is taken for the reason to close."""
        return None if sys.exception() is self._error_at_open else sys.exception()

    def _on_sigterm(self) -> None:
        self._was_terminated = True
        self.session.recorder.flush(shutdown.FLUSH_SECONDS)  # Before any media, since the process may die soon.
        self.session.flush_what_is_published(shutdown.FLUSH_SECONDS)

    def _on_exit(self) -> None:
        error = shutdown.uncaught_error()
        # Newer sessions are closed first, so a later job that the error belongs to has taken it by now.
        logged_at = self.session.last_logged_at
        is_left_behind = logged_at is not None and logged_at < _last_failed_opened_at
        if self._was_terminated or (error is not None and not is_left_behind):
            self.note_ending_error(error)
            self.close()
        else:  # A later job of this process has raised, or nothing has; a bare `sys.exit(1)` cannot be seen.
            self._close_unattended(None, say_so=error is not None)

    def _close_unattended(self, likely_error: BaseException | None, *, say_so: bool) -> None:
        """Close a session that its user has left open. Only a trainer knows for sure how that one ended."""
        trainers = self.session.trainers
        verdict = verdict_after(trainers.failures())
        if verdict.error is None and trainers.trainer is None:
            verdict = verdict_after([likely_error])._replace(guessed=True)
        if verdict.guessed and say_so:
            tell(
                f"the logger for {self.session.path} was left open, so its status, {verdict.status}, is a guess. "
                "Use the logger in a `with` block."
            )
        self.end(verdict, self.session.timeout)

    def _is_abandoned(self) -> bool:
        """Return whether nobody can be expected to close this session, or to log to it again."""
        is_of_earlier_cell = self._cell is not None and self._cell != _notebook_cell()
        return self._owner() is None or is_of_earlier_cell or any(self.session.trainers.failures())

    def _close_as_abandoned(self) -> None:
        shown_error = getattr(sys, "last_value", None)
        self._close_unattended(None if shown_error is self._shown_error_at_open else shown_error, say_so=True)

    def _on_fork(self) -> None:
        self.session.is_open = self.has_all = False
        _open.clear()


def open_sessions() -> list[Session]:
    """Return the sessions that this process has open, the oldest first."""
    return [lifetime.session for lifetime in _open.copy()]


def close_abandoned(path: Path) -> None:
    """End the session that holds this folder, if nobody else can be expected to."""
    for lifetime in _open.copy():
        if lifetime.session.path == path and lifetime._is_abandoned():
            lifetime._close_as_abandoned()


def _notebook_cell() -> object:
    """Return something that differs from cell to cell of a notebook or a prompt, and is None in a script."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None:
        return shell.execution_count
    return object() if hasattr(sys, "ps1") else None
