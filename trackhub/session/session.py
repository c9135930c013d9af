"""One attempt of a run: its writer, its recorders and its delivery, from opening to the final status."""

from __future__ import annotations

import os
import sys
import time
import uuid
import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from trackhub.capture.console.capture import ConsoleCapture
from trackhub.capture.limits import MAX_VALUES_PER_CALL, check_key
from trackhub.capture.media.artifacts import Copier
from trackhub.capture.media.jobs import Stamp, stored_job
from trackhub.capture.media.writer import MediaWriter
from trackhub.capture.provenance import ProvenanceCapture
from trackhub.capture.recorder import STALL_WAIT, Recorder
from trackhub.delivery.modes import Mode
from trackhub.delivery.target import Target
from trackhub.journal import lineage
from trackhub.journal.folder import RunFolder, new_run_dir
from trackhub.journal.labels import LabelChange
from trackhub.journal.lock import TAKEOVER_SECONDS
from trackhub.journal.reader import Position, bytes_after
from trackhub.journal.records import Artifact, End, Scalars, Start
from trackhub.journal.writer import JournalWriter
from trackhub.provenance.attempt import Scope
from trackhub.session.endings import Verdict, failure_record, verdict_after
from trackhub.session.keeper import OverviewKeeper
from trackhub.session.outlet import Outlet
from trackhub.session.requests import FirstItem, GoBack, Mark, Publish, Relabel
from trackhub.session.steps import Steps
from trackhub.session.trainers import TrainerWatch
from trackhub.session.writer import IfExists, RunWriter
from trackhub.support import shutdown
from trackhub.support.files import explain_disk_errors
from trackhub.support.notices import tell
from trackhub.support.paths import shown_path
from trackhub.support.script import users_script
from trackhub.support.shutdown import Ending, Participant, Stage
from trackhub.support.waiting import call_with_timeout

LEAST_DISK_TIMEOUT = STALL_WAIT
"""However short the wait for trackers, the disk gets this long."""
LEAST_OPEN_TIMEOUT = TAKEOVER_SECONDS + 5
CHECKPOINT_SYNC_TIMEOUT = 5.0
SLOWEST_READING = 1e6
"""Bytes a second. A run that has no stored overview is read whole when it is continued."""

given_time: ContextVar[float | None] = ContextVar("given_time", default=None)
"""The time of the items that are being logged, where the caller has named one."""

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
    delivery: Mode
    timeout: float
    if_exists: IfExists | None
    system_interval: float | None
    """The seconds between samples of the machine; None for no samples."""
    announces: bool = True
    """False for a run that this program has announced already."""


class Session:
    """What a logger has open on rank 0.

    The caller's thread never touches the run folder: all that does runs on other threads, and is waited for with a
    timeout. `close` takes no lock, since a signal may interrupt one call with another; each of its steps bears
    repeating.
    """

    def __init__(self, plan: Plan, owner: object) -> None:
        self.targets = plan.targets
        self.if_exists = plan.if_exists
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
        self._console: ConsoleCapture | None = None
        self.next_seq = lineage.numbers().__next__
        """Gives a record its number. Any thread may call it."""
        self._outlet = Outlet(plan.targets, plan.delivery, plan.timeout, announces=plan.announces)

        self._writer = self._outlet.writer = self._open_folder()
        self.journal = self._writer.journal
        self.steps = Steps(self._writer.earlier.step)
        self.recorder = Recorder(self._writer, self._outlet.follow_rebuilt_folder)
        self.media = MediaWriter(self.journal, self.recorder)
        self.copier = Copier(self.journal, max(self.timeout, LEAST_DISK_TIMEOUT))
        self.trainers = TrainerWatch(self)
        self._media_keys: set[str] = set()
        self._keeper = OverviewKeeper(self._writer.overviews)
        self.waits_for_trackers = False
        """Whether each record must be seen through, since it may move the SDK's current run."""

    @property
    def path(self) -> Path:
        """The run folder."""
        return self.journal.folder.path

    def start(self, *, uses_sdk: bool) -> None:
        """Start delivery, and take part in the process's shutdown. A wrong setting leaves an earlier run as it was.

        While a run might yet be set aside, its trackers are opened only if the script `uses_sdk` beside the logger.
        """
        _open_sessions.append(self)
        self._participants = [
            Participant(Stage.FLUSH, self._on_sigterm),
            Participant(Stage.CLOSE, lambda: self.close("killed")),
            Participant(Stage.EXIT, self._on_exit),
            Participant(Stage.FORK, self._on_fork),
        ]
        writer = self._writer
        if writer.is_new and self._plan.announces:
            tell(f"recording a new run in {shown_path(self.path)}")
        try:
            self._outlet.start(uses_sdk=uses_sdk)
        except BaseException as error:
            self._end(verdict_after([error]), min(self.timeout, CHECKPOINT_SYNC_TIMEOUT), report=False)
            raise
        self.waits_for_trackers = uses_sdk and writer.may_set_aside
        if not writer.is_new:
            self.recorder.put(Relabel(time.time(), replace(self._plan.labels, by_logger=True)))
        if not writer.may_set_aside:
            self.recorder.put(Publish(time.time()))
        if not writer.is_new:
            self.recorder.settle(LEAST_DISK_TIMEOUT)
        if self._plan.system_interval is not None:
            self._sample_system(self._plan.system_interval)

    def record_provenance(self, scope: Scope) -> None:
        """Start to keep the console and to look up what made this attempt, as far as `scope` asks for them."""
        if scope.console:
            self._console = ConsoleCapture(
                self.journal, scope.secrets, self.media if scope.console == "shared" else None
            )
        if scope.provenance:
            self._provenance = ProvenanceCapture(scope, self.recorder, self.media)

    def record_iteration(self, iteration: int, numbers: dict[str, float]) -> None:
        """Queue the trainer's current iteration, whose keys and numbers need no check."""
        if not numbers:
            return
        self.last_logged_at = now = time.time()
        self.steps.note(iteration)
        self.trainers.reached = iteration
        self.recorder.put(Scalars(now, iteration, numbers, at=iteration, seq=self.next_seq()))

    def stamp(self, key: str, step: Any) -> Stamp:
        """Return the time and the place of an item that is being logged."""
        now = time.time()
        stamp = Stamp(given_time.get() or now, check_key(key), step, self.trainers.iteration(), self.next_seq())
        if key not in self._media_keys and len(self._media_keys) < MAX_VALUES_PER_CALL:
            self._media_keys.add(key)
            self.recorder.put(FirstItem(now, stamp.key, step, stamp.at))
        return stamp

    def record_stored(self, name: str, step: int | None, store: Callable[[Copier], str]) -> None:
        """Queue as an artifact the blob that `store` puts into the run folder. What that raises is not caught."""
        record = self.stamp(name, step).record(Artifact, "")
        try:
            self.media.put(stored_job(record, store(self.copier)))
        except OSError:
            self.recorder.lost_points += 1
            raise

    def mark(self) -> dict[str, Any]:
        """Return the run's present place, for a checkpoint to keep."""
        mark = Mark(self.journal.manifest.id, self.journal.start.id, self.next_seq(), self.steps.highest_so_far)
        return msgspec.structs.asdict(mark)

    def go_back(
        self, step: int | None, *, key: str | None = None, marks: Sequence[Mark] = (), by_trainer: bool = False
    ) -> None:
        """Say that training goes on from a checkpoint. `step` is None for one that was made before any point."""
        step = -1 if step is None else step
        self._media_keys.clear()
        self.recorder.put(GoBack(time.time(), self.next_seq(), step, key, list(marks), by_trainer))
        if step or not (by_trainer and self._writer.trains):  # A further stage takes no step back.
            self.steps.go_back(step)
        if self.waits_for_trackers:
            self.wait_for_trackers()

    def expect_trainer(self) -> None:
        """Hear that a trainer will say where it starts."""
        self._writer.expects_trainer = self._writer.expects_trainer or self.trainers.trainer is None

    def wait_for_trackers(self) -> None:
        """If what was just queued starts a new run, wait until the SDK's own calls reach that."""
        self.recorder.settle(max(self.timeout, LEAST_OPEN_TIMEOUT))
        self._outlet.wait_until_open()
        self.waits_for_trackers = self._writer.may_set_aside and not self._writer.is_published

    def offer_name(self, name: str) -> None:
        """Name the run, unless its logger was given a name."""
        if self._plan.labels.name is None:
            self.label(LabelChange(name=name, by_logger=True))

    def sync(self, timeout: float = 0) -> bool:
        """Put all that was logged on disk, and return whether it is. Unlike `flush`, it does not publish."""
        if not self.is_open:
            return bool(self._has_all)
        disk_timeout = max(timeout, LEAST_DISK_TIMEOUT)
        if self._provenance is not None:
            self._provenance.flush(timeout)
        if self._console is not None:
            self._console.flush()
        has_media = self.media.flush(disk_timeout)
        return self.recorder.flush(disk_timeout) and has_media

    def flush(self, timeout: float) -> bool:
        """Return whether the journal and every tracker have all that was logged."""
        if self.is_open:
            self.recorder.put(Publish(time.time()))
        return self._flush_what_is_published(timeout)

    def _flush_what_is_published(self, timeout: float) -> bool:
        if not self.is_open:
            return bool(self._has_all)
        is_recorded = self.sync(timeout)
        is_delivered = self._outlet.flush(timeout)
        return is_recorded and is_delivered and not self.recorder.lost_points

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

    def _open_folder(self) -> RunWriter:
        plan = self._plan
        start = Start(time.time(), uuid.uuid4().hex, _script_checksum())
        path = plan.run_dir or Path(new_run_dir(start.id, plan.root))
        stored = [target.stored(settled=plan.delivery != "manual") for target in plan.targets if target.registered]
        timeout = max(self.timeout, LEAST_OPEN_TIMEOUT)

        def open_writer() -> RunWriter:
            journal = JournalWriter(folder, start, plan.labels.name, stored)
            try:
                writer = RunWriter(journal, plan.if_exists, self._outlet)
                if time.monotonic() > deadline:  # The caller has given up, and nobody else would free the lock.
                    raise TimeoutError("the disk answered too late")
                if writer.is_new:
                    journal.label(replace(plan.labels, by_logger=True))
            except BaseException:
                journal.close()
                raise
            return writer

        with explain_disk_errors(path, "run_dir, or TRACKHUB_ROOT for all runs"):
            folder = call_with_timeout(lambda: RunFolder(path), timeout)
            is_refused = plan.if_exists == "error" and call_with_timeout(folder.is_run, timeout)
            if not is_refused:
                _close_abandoned(folder.path)
                timeout += call_with_timeout(lambda: bytes_after(folder, Position()), timeout) / SLOWEST_READING
                deadline = time.monotonic() + timeout
                return call_with_timeout(open_writer, timeout)
        raise FileExistsError(f"{folder.path} holds a run already, and if_exists is 'error': choose another run_dir")

    def _sample_system(self, interval: float) -> None:
        from trackhub.capture.system import SystemSampler

        last_step = max((curve.last.step for curve in self._writer.earlier.readings.values()), default=-1)
        sampler = SystemSampler(self.recorder, self.journal, last_step, interval)
        self.on_close.callback(sampler.stop)

    def label(self, change: LabelChange) -> None:
        """Change the run's labels."""
        self.recorder.put(Relabel(time.time(), change))
        self.recorder.settle(LEAST_DISK_TIMEOUT)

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
            self._outlet.failure = failure_record(verdict.error)
            self.recorder.put(self._outlet.failure)

    def _close_journal_and_delivery(self, verdict: Verdict, timeout: float, *, report: bool) -> bool:
        """Close each part even if an interrupt ends the wait for the one before, so that each reports its losses."""
        disk_timeout = max(timeout, LEAST_DISK_TIMEOUT)
        reached = None if self.trainers.iteration() is None else self.trainers.reached
        end = End(time.time(), verdict.status, verdict.guessed, at=reached)
        try:
            try:
                if self._console is not None:
                    self._console.close(None if verdict.status == "finished" else verdict.error)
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
            self._keeper.stop()
            is_delivered = self._outlet.close(end, timeout, report=report)
        if is_recorded:
            self._keeper.wait(disk_timeout)
        return is_recorded and is_delivered

    def _on_sigterm(self) -> None:
        self._was_terminated = True
        self.recorder.flush(shutdown.FLUSH_SECONDS)  # Before any media, since the process may die soon.
        self._flush_what_is_published(shutdown.FLUSH_SECONDS)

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
        if verdict.error is None and self.trainers.trainer is None:
            verdict = verdict_after([likely_error])._replace(guessed=True)
        if verdict.guessed and say_so:
            tell(
                f"the logger for {self.path} was left open, so its status, {verdict.status}, is a guess. "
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
        if session.path == path and session._is_abandoned():
            session._close_as_abandoned()


def _script_checksum() -> int:
    return zlib.crc32(os.fsencode(os.path.basename(users_script() or "")))


def _notebook_cell() -> object:
    """Return something that differs from cell to cell of a notebook or a prompt, and is None in a script."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None:
        return shell.execution_count
    return object() if hasattr(sys, "ps1") else None
