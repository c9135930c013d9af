"""One attempt of a run: its writer, its recorders and its delivery, from opening to the final status."""

from __future__ import annotations

import sys
import time
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trackhub.capture.media.artifacts import Copier
from trackhub.capture.media.writer import MediaWriter
from trackhub.capture.overwrites import OverwriteCheck
from trackhub.capture.provenance import ProvenanceCapture
from trackhub.capture.recorder import STALL_WAIT, Recorder
from trackhub.delivery.modes import Mode, choose_delivery
from trackhub.delivery.target import Target
from trackhub.delivery.worker import AttemptEnd
from trackhub.journal.folder import RunFolder, new_run_dir
from trackhub.journal.history import History, read_history
from trackhub.journal.labels import LabelChange
from trackhub.journal.lock import TAKEOVER_SECONDS
from trackhub.journal.records import End, Scalars
from trackhub.journal.writer import JournalWriter
from trackhub.provenance.attempt import Scope, users_script
from trackhub.session.endings import Verdict, failure_record, verdict_after
from trackhub.session.identity import IfExists, announce, warn_if_another_run
from trackhub.session.trainers import TrainerWatch
from trackhub.support import shutdown
from trackhub.support.files import explain_disk_errors
from trackhub.support.notices import tell
from trackhub.support.shutdown import Ending, Participant, Stage
from trackhub.support.waiting import call_with_timeout

LEAST_DISK_TIMEOUT = STALL_WAIT
"""However short the wait for trackers, the disk gets this long."""
LEAST_OPEN_TIMEOUT = TAKEOVER_SECONDS + 5
CHECKPOINT_SYNC_TIMEOUT = 5.0

_open_sessions: list[Session] = []
_last_failed_opened_at = 0.0
"""When the latest session was opened that has been closed as failed or killed."""


@dataclass
class Plan:
    """A logger's arguments, checked. A `run_dir` of None asks for a new folder in `root`."""

    targets: Sequence[Target]
    run_dir: Path | None
    root: Path
    labels: LabelChange
    params: Mapping[str, Any]
    delivery: Mode
    timeout: float
    if_exists: IfExists | None
    system_interval: float | None
    """The seconds between samples of the machine; None for no samples."""
    resume_advice: str


class Session:
    """What a logger has open on rank 0.

    The caller's thread never touches the run folder: all that does runs on other threads, and is waited for with a
    timeout. `close` takes no lock, since a signal may interrupt one call with another; each of its steps bears
    repeating.
    """

    def __init__(self, plan: Plan, owner: object) -> None:
        self.timeout = plan.timeout
        self.is_open = True
        self.has_automatic_folder = plan.run_dir is None
        self.opened_at = time.time()
        self.last_logged_at: float | None = None
        self.on_close = ExitStack()
        self._plan = plan
        self._owner = weakref.ref(owner)
        self._cell = _notebook_cell()
        self._error_at_open = sys.exception()
        self._ending_error: Callable[[], BaseException | None] = self._error_in_hand
        self._shown_error_at_open = getattr(sys, "last_value", None)
        self._was_terminated = False
        self._verdict: Verdict | None = None
        self._has_all: bool | None = None
        """The outcome of `close`, once that has ended."""
        self._participants: list[Participant] = []
        self._provenance: ProvenanceCapture | None = None
        self._delivery = choose_delivery(plan.delivery, plan.targets)

        self.writer, self._history = self._open_folder()
        overwrites = OverwriteCheck(self._history, plan.resume_advice)
        self.recorder = Recorder(self.writer, overwrites, self._delivery.follow_rebuilt_folder)
        self.media = MediaWriter(self.writer, self.recorder)
        self.copier = Copier(self.writer, max(self.timeout, LEAST_DISK_TIMEOUT))
        appends = plan.if_exists == "append"
        self.trainers = TrainerWatch(self.writer, self.recorder, self._history.highest_step, appends=appends)

    def start(self, *, announces: bool = True) -> None:
        """Start delivery, and take part in the process's shutdown. A wrong setting leaves an earlier run as it was."""
        _open_sessions.append(self)
        self._participants = [
            Participant(Stage.FLUSH, self._on_sigterm),
            Participant(Stage.CLOSE, lambda: self.close("killed")),
            Participant(Stage.EXIT, self._on_exit),
            Participant(Stage.FORK, self._on_fork),
        ]
        if announces:
            announce(self.writer)
        try:
            self._delivery.start(self.writer.folder, self.writer.manifest.id, self.timeout)
        except BaseException as error:
            self._undo_start(error)
            raise
        if self.writer.earlier_status is not None:
            self._relabel()
        if self._plan.system_interval is not None:
            self._sample_system(self._plan.system_interval)

    def record_provenance(self, scope: Scope) -> None:
        """Start to look up what made this attempt. Closing waits for that."""
        self._provenance = ProvenanceCapture(scope, self.recorder, self.media)

    def record_iteration(self, iteration: int, numbers: dict[str, float]) -> None:
        """Queue the trainer's current iteration, whose keys and numbers need no check."""
        if not numbers:
            return
        self.last_logged_at = now = time.time()
        trainers = self.trainers
        if trainers.highest_step is None or iteration > trainers.highest_step:
            trainers.highest_step = iteration
        trainers.reached = iteration
        self.recorder.put(Scalars(now, iteration, numbers, at=iteration))

    def offer_name(self, name: str) -> None:
        """Name the run, unless its logger was given a name."""
        if self._plan.labels.name is None:
            self.label(LabelChange(name=name, by_logger=True))

    def flush(self, timeout: float) -> bool:
        """Return whether the journal and every tracker have all that was logged."""
        if not self.is_open:
            return bool(self._has_all)
        disk_timeout = max(timeout, LEAST_DISK_TIMEOUT)
        if self._provenance is not None:
            self._provenance.flush(timeout)
        has_media = self.media.flush(disk_timeout)
        is_recorded = self.recorder.flush(disk_timeout)
        is_delivered = self._delivery.flush(self.writer.position, timeout)
        return has_media and is_recorded and is_delivered and not self.recorder.lost_points

    def note_ending_error(self, error: BaseException | None) -> None:
        """Say which exception is ending the attempt, or that none is, so that `close` need not guess."""
        self._ending_error = lambda: error

    def _error_in_hand(self) -> BaseException | None:
        """In a `finally` or `except` block, the exception in hand is taken for the reason to close."""
        return None if sys.exception() is self._error_at_open else sys.exception()

    def close(self, status: Ending | None = None, timeout: float | None = None) -> None:
        """End the attempt. A `status` overrides the one that the trainer and the ending exception would give."""
        verdict = verdict_after([*self.trainers.failures(), self._ending_error()])
        if status is not None:
            verdict = verdict._replace(status=status)
        if self._was_terminated and status != "finished":
            verdict = Verdict("killed")
        self._end(verdict, self.timeout if timeout is None else timeout)

    def _open_folder(self) -> tuple[JournalWriter, History]:
        plan, run_id = self._plan, uuid.uuid4().hex
        path = plan.run_dir or Path(new_run_dir(run_id, plan.root))
        stored = [target.stored(settled=plan.delivery != "manual") for target in plan.targets if target.registered]
        timeout = max(self.timeout, LEAST_OPEN_TIMEOUT)

        def open_writer() -> tuple[JournalWriter, History]:
            writer = JournalWriter(folder.path, plan.labels.name, stored, run_id)
            try:
                if time.monotonic() > deadline:  # The caller has given up, and nobody else would free the lock.
                    raise TimeoutError("the disk answered too late")
                if writer.earlier_status is not None:
                    return writer, read_history(writer.folder, writer.position.segment)
                writer.label(replace(plan.labels, by_logger=True))
            except BaseException:
                writer.close()
                raise
            return writer, History()

        with explain_disk_errors(path, "run_dir, or TRACKHUB_ROOT for all runs"):
            folder = call_with_timeout(lambda: RunFolder(path), timeout)
            is_refused = plan.if_exists == "error" and call_with_timeout(folder.is_run, timeout)
            if not is_refused:
                _close_abandoned(folder.path)
                deadline = time.monotonic() + timeout
                return call_with_timeout(open_writer, timeout)
        raise FileExistsError(f"{folder.path} holds a run already, and if_exists is 'error': choose another run_dir")

    def _sample_system(self, interval: float) -> None:
        from trackhub.capture.system import SystemSampler

        folder, created = self.writer.folder.path, self.writer.manifest.created
        sampler = SystemSampler(self.recorder, folder, created, self._history.last_system_step, interval)
        self.on_close.callback(sampler.stop)

    def _relabel(self) -> None:
        before = self.writer.labels
        self.label(replace(self._plan.labels, by_logger=True))
        if self._plan.if_exists is None:
            warn_if_another_run(self.writer, before, self._history, self._plan.params, users_script())

    def label(self, change: LabelChange) -> None:
        """Store a change of the labels, or say that the disk would not take it."""
        try:
            call_with_timeout(lambda: self.writer.label(change), LEAST_DISK_TIMEOUT)
        except (OSError, ValueError) as error:
            tell(f"the labels could not be kept in {self.writer.folder.path} ({error})")

    def _undo_start(self, error: BaseException) -> None:
        earlier = self.writer.earlier_status
        with suppress(OSError):
            call_with_timeout(self.writer.restore_manifest, LEAST_DISK_TIMEOUT)
        if self._history.failure is not None:
            self.recorder.put(self._history.failure)
        verdict = verdict_after([error]) if earlier is None or earlier == "running" else Verdict(earlier)
        self._end(verdict, min(self.timeout, CHECKPOINT_SYNC_TIMEOUT), report=False)

    def _end(self, verdict: Verdict, timeout: float, *, report: bool = True) -> None:
        if self._has_all is not None:
            return
        self._verdict = verdict = self._verdict or verdict
        if verdict.status != "finished":
            global _last_failed_opened_at
            _last_failed_opened_at = max(_last_failed_opened_at, self.opened_at)
        has_all = False
        try:
            try:
                self.trainers.detach(killed=verdict.status == "killed")
                self.on_close.close()
                self._note_reason(verdict)
            finally:
                self.is_open = False
                has_all = self._close_journal_and_delivery(verdict, timeout, report=report)
        finally:
            self._has_all = has_all
            with suppress(ValueError):
                _open_sessions.remove(self)
            for participant in self._participants:
                participant.leave()

    def _note_reason(self, verdict: Verdict) -> None:
        if verdict.is_pruned:
            self.label(LabelChange(add_tags=["pruned"]))
        elif verdict.status == "failed" and verdict.error is not None:
            self.recorder.put(failure_record(verdict.error))

    def _close_journal_and_delivery(self, verdict: Verdict, timeout: float, *, report: bool) -> bool:
        """Close each part even if an interrupt ends the wait for the one before, so that each reports its losses."""
        disk_timeout = max(timeout, LEAST_DISK_TIMEOUT)
        end = End(time.time(), verdict.status, verdict.guessed, at=self.trainers.iteration())
        try:
            try:
                if self._provenance is not None:
                    self._provenance.close(timeout)
                self.media.close(disk_timeout)
            except BaseException:
                disk_timeout = LEAST_DISK_TIMEOUT
                raise
            finally:
                is_recorded = self.recorder.close(end, disk_timeout)
        except BaseException:
            timeout = 0
            raise
        finally:
            is_delivered = self._delivery.close(
                AttemptEnd(self.writer.position, end.status, end.time), timeout, report=report
            )
        return is_recorded and is_delivered

    def _on_sigterm(self) -> None:
        self._was_terminated = True
        self.recorder.flush(shutdown.FLUSH_SECONDS)  # Before any media, since the process may die soon.
        self.flush(shutdown.FLUSH_SECONDS)

    def _on_exit(self) -> None:
        error = shutdown.uncaught_error()
        # Newer sessions are closed first, so a later job that the error belongs to has taken it by now.
        is_left_behind = self.last_logged_at is not None and self.last_logged_at < _last_failed_opened_at
        if self._was_terminated or (error is not None and not is_left_behind):
            self.note_ending_error(error)
            self.close()
        else:  # A later job of this process has raised, or nothing has; a bare `sys.exit(1)` cannot be seen.
            self._close_unattended(None, say_so=error is not None)

    def _close_unattended(self, likely_error: BaseException | None, *, say_so: bool) -> None:
        """Close a session that its user has left open. Only a trainer knows for sure how that one ended."""
        verdict = verdict_after(self.trainers.failures())
        if verdict.error is None and not self.trainers.has_trained:
            verdict = verdict_after([likely_error])._replace(guessed=True)
        if verdict.guessed and say_so:
            tell(
                f"the logger for {self.writer.folder.path} was left open, so its status, {verdict.status}, is a guess. "
                "Use the logger in a `with` block."
            )
        self._end(verdict, self.timeout)

    def _is_abandoned(self) -> bool:
        """Return whether nobody can be expected to close this session, or to log to it again."""
        is_of_earlier_cell = self._cell is not None and self._cell != _notebook_cell()
        return self._owner() is None or is_of_earlier_cell or any(self.trainers.failures())

    def _close_as_abandoned(self) -> None:
        shown_error = getattr(sys, "last_value", None)
        self._close_unattended(None if shown_error is self._shown_error_at_open else shown_error, say_so=True)

    def _on_fork(self) -> None:
        self.is_open = self._has_all = False
        _open_sessions.clear()


def sync_journals() -> None:
    """Put on disk all the scalars that open loggers were given. Called before a checkpoint, so a resume leaves no gap.

    A journal that is known to be stalled is not waited for again.
    """
    for session in _open_sessions.copy():
        if session.recorder.stalled_for < CHECKPOINT_SYNC_TIMEOUT:
            session.recorder.flush(CHECKPOINT_SYNC_TIMEOUT)


def _close_abandoned(path: Path) -> None:
    for session in _open_sessions.copy():
        if session.writer.folder.path == path and session._is_abandoned():
            session._close_as_abandoned()


def _notebook_cell() -> object:
    """Return something that differs from cell to cell of a notebook or a prompt, and is None in a script."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None:
        return shell.execution_count
    return object() if hasattr(sys, "ps1") else None
