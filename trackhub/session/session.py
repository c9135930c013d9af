"""One attempt of a run: its writer, its recorders and its delivery, from opening to the final status."""

from __future__ import annotations

import os
import time
import uuid
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from trackhub.capture.limits import MAX_VALUES_PER_CALL, check_key
from trackhub.capture.media.artifacts import Copier
from trackhub.capture.media.jobs import Stamp, stored_job
from trackhub.capture.media.writer import MediaWriter
from trackhub.capture.provenance import ProvenanceCapture
from trackhub.capture.recorder import STALL_WAIT, Recorder
from trackhub.delivery.modes import Mode
from trackhub.delivery.target import Target
from trackhub.delivery.watchdog import wait_for_settling
from trackhub.journal import lineage
from trackhub.journal.folder import RunFolder, new_run_dir
from trackhub.journal.labels import LabelChange
from trackhub.journal.lock import TAKEOVER_SECONDS
from trackhub.journal.reader import Position, bytes_after
from trackhub.journal.records import Artifact, End, Scalars, Start
from trackhub.journal.writer import JournalWriter
from trackhub.provenance.attempt import Scope, users_script
from trackhub.session.endings import Verdict, verdict_after
from trackhub.session.keeper import OverviewKeeper
from trackhub.session.lifetime import Lifetime, close_abandoned, open_sessions
from trackhub.session.outlet import Outlet
from trackhub.session.requests import FirstItem, GoBack, Mark, Publish, Relabel
from trackhub.session.steps import Steps
from trackhub.session.trainers import TrainerWatch
from trackhub.session.writer import IfExists, RunWriter
from trackhub.support.files import explain_disk_errors
from trackhub.support.notices import tell
from trackhub.support.paths import shown_path
from trackhub.support.shutdown import Ending
from trackhub.support.waiting import call_with_timeout

LEAST_DISK_TIMEOUT = STALL_WAIT
"""However short the wait for trackers, the disk gets this long."""
LEAST_OPEN_TIMEOUT = TAKEOVER_SECONDS + 5
CHECKPOINT_SYNC_TIMEOUT = 5.0
SLOWEST_READING = 1e6
"""Bytes a second. A run that has no stored overview is read whole when it is continued."""

given_time: ContextVar[float | None] = ContextVar("given_time", default=None)
"""The time of the items that are being logged, where the caller has named one."""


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
    timeout. Its `lifetime` says when it ends, and how.
    """

    def __init__(self, plan: Plan) -> None:
        self.targets = plan.targets
        self.if_exists = plan.if_exists
        self.timeout = plan.timeout
        self.is_open = True
        self.has_automatic_folder = plan.run_dir is None
        self.last_logged_at: float | None = None
        self.on_close = ExitStack()
        self._plan = plan
        self.lifetime = Lifetime(self)
        self._provenance: ProvenanceCapture | None = None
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
        self.lifetime.begin(uses_sdk=uses_sdk)
        writer, journal, plan = self._writer, self.journal, self._plan
        watchdog = self.lifetime.watchdog
        watchdog.start(journal.folder, journal.manifest.id, journal.start.id, plan.root, plan.targets, plan.delivery)
        if writer.is_new and self._plan.announces:
            tell(f"recording a new run in {shown_path(self.path)}")
        try:
            self._outlet.start(uses_sdk=uses_sdk)
        except BaseException as error:
            self.lifetime.end(verdict_after(error), min(self.timeout, CHECKPOINT_SYNC_TIMEOUT), report=False)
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
        """Start to look up what made this attempt. Closing waits for that."""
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
            return bool(self.lifetime.has_all)
        disk_timeout = max(timeout, LEAST_DISK_TIMEOUT)
        if self._provenance is not None:
            self._provenance.flush(timeout)
        has_media = self.media.flush(disk_timeout)
        return self.recorder.flush(disk_timeout) and has_media

    def flush(self, timeout: float) -> bool:
        """Return whether the journal and every tracker have all that was logged."""
        if self.is_open:
            self.recorder.put(Publish(time.time()))
        return self.flush_what_is_published(timeout)

    def flush_what_is_published(self, timeout: float) -> bool:
        """As `flush`, but leave it open which run this attempt belongs to."""
        if not self.is_open:
            return bool(self.lifetime.has_all)
        is_recorded = self.sync(timeout)
        is_delivered = self._outlet.flush(timeout)
        return is_recorded and is_delivered and not self.recorder.lost_points

    def close(self, status: Ending | None = None, timeout: float | None = None) -> None:
        """End the attempt. A `status` overrides the one that the trainer and the ending exception would give."""
        self.lifetime.close(status, timeout)

    def _open_folder(self) -> RunWriter:
        plan = self._plan
        start = Start(time.time(), uuid.uuid4().hex, _script_checksum())
        path = plan.run_dir or Path(new_run_dir(start.id, plan.root))
        stored = [target.stored(settled=plan.delivery != "manual") for target in plan.targets if target.registered]
        timeout = max(self.timeout, LEAST_OPEN_TIMEOUT)

        def open_writer() -> RunWriter:
            journal = JournalWriter(folder, start, plan.labels.name, stored)
            try:
                wait_for_settling(folder)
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
                close_abandoned(folder.path)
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

    def shut(self, verdict: Verdict, timeout: float, *, report: bool) -> bool:
        """Close every part, and return whether the journal and the trackers have it all. Only `lifetime` calls this."""
        try:
            self.trainers.detach(killed=verdict.status == "killed")
            self.on_close.close()
            self._note_reason(verdict)
        finally:
            self.is_open = False
            has_all = self._close_journal_and_delivery(verdict, timeout, report=report)
        return has_all

    def _note_reason(self, verdict: Verdict) -> None:
        if verdict.is_pruned:
            self.label(LabelChange(add_tags=["pruned"]))
        elif verdict.status == "failed" and verdict.failure is not None:
            self._outlet.failure = verdict.failure
            self.recorder.put(verdict.failure)

    def _close_journal_and_delivery(self, verdict: Verdict, timeout: float, *, report: bool) -> bool:
        """Close each part even if an interrupt ends the wait for the one before, so that each reports its losses."""
        disk_timeout = max(timeout, LEAST_DISK_TIMEOUT)
        reached = None if self.trainers.iteration() is None else self.trainers.reached
        end = End(time.time(), verdict.status, at=reached)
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
            self._keeper.stop()
            is_delivered = self._outlet.close(end, timeout, report=report)
        if is_recorded:
            self._keeper.wait(disk_timeout)
        return is_recorded and is_delivered


def sync_journals() -> None:
    """Put on disk all the scalars that open loggers were given. Called before a checkpoint, so a resume leaves no gap.

    A journal that is known to be stalled is not waited for again.
    """
    for session in open_sessions():
        if session.recorder.stalled_for < CHECKPOINT_SYNC_TIMEOUT:
            session.recorder.flush(CHECKPOINT_SYNC_TIMEOUT)


def _script_checksum() -> int:
    return zlib.crc32(os.fsencode(os.path.basename(users_script() or "")))
