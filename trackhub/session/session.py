"""What a logger has open: the queues that take its records to a log, and the way from there to the trackers."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from trackhub.capture.console.capture import ConsoleCapture
from trackhub.capture.limits import MAX_VALUES_PER_CALL, check_key
from trackhub.capture.media.artifacts import Copier
from trackhub.capture.media.jobs import Stamp, stored_job
from trackhub.capture.media.writer import MediaWriter
from trackhub.capture.provenance import ProvenanceCapture
from trackhub.capture.recorder import STALL_WAIT, Recorder, Writer
from trackhub.delivery.modes import Mode
from trackhub.delivery.target import Target
from trackhub.journal.folder import Role, RunFolder
from trackhub.journal.labels import LabelChange
from trackhub.journal.lock import TAKEOVER_SECONDS
from trackhub.journal.reader import Position, bytes_after
from trackhub.journal.records import Artifact, End, Goal, Scalars
from trackhub.mirror.worker import Mirror
from trackhub.session.counter import Address
from trackhub.session.endings import Verdict
from trackhub.session.lifetime import Lifetime, open_sessions
from trackhub.session.requests import FirstItem, Mark, Publish, Relabel
from trackhub.session.steps import Steps
from trackhub.session.trainers import TrainerWatch
from trackhub.session.writer import IfExists
from trackhub.support.keys import standing
from trackhub.support.paths import StrPath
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


class Ticket(NamedTuple):
    """What a guest needs to log into a run. It is pickled with a logger, so it holds no option of a backend."""

    path: str
    run_id: str
    name: str
    role: Role
    rank: int = 0
    """That of the process which made the logger."""
    prefix: str = ""
    """What goes before each key."""
    attempt: str | None = None
    """The id of the attempt that it belongs to; with None, it follows the latest."""
    counter: Address | None = None
    highest_step: int | None = None


class Session(ABC):
    """The one writing interface, for a run's owner and for its guests.

    The caller's thread never touches the run folder: all that does runs on other threads, and is waited for with a
    timeout. Its `lifetime` says when it ends, and how.
    """

    is_owner = False
    mirror: Mirror | None = None
    """What sends the run to its bucket, if it has one."""
    next_seq: Callable[[], int]
    """Gives a record its number. Any thread may call it."""

    def __init__(self, plan: Plan) -> None:
        self.targets = plan.targets
        self.if_exists = plan.if_exists
        self.timeout = plan.timeout
        self.delivery = plan.delivery
        self.pid = os.getpid()
        self.is_open = True
        self.has_automatic_folder = plan.run_dir is None
        self.last_logged_at: float | None = None
        self.on_close = ExitStack()
        self._plan = plan
        self.lifetime = Lifetime(self)
        self._provenance: ProvenanceCapture | None = None
        self._console: ConsoleCapture | None = None
        self.trainers = TrainerWatch(self)
        self._media_keys: set[str] = set()
        self._goal: str | None = None
        self.waits_for_trackers = False
        """Whether each record must be seen through, since it may move the SDK's current run."""

    def _connect(self, writer: Writer, highest_step: int | None, on_rebuilt: Callable[[], None]) -> None:
        self.journal = writer.journal
        self.steps = Steps(highest_step)
        self.recorder = Recorder(writer, on_rebuilt)
        self.media = MediaWriter(self.journal, self.recorder)
        self.copier = Copier(self.journal, max(self.timeout, LEAST_DISK_TIMEOUT))

    @property
    @abstractmethod
    def name(self) -> str:
        """The run's name."""

    @abstractmethod
    def ticket(self) -> Ticket:
        """Return what lets another process, or this one after `close`, log into the run. It does no I/O."""

    @abstractmethod
    def mark(self) -> dict[str, Any]:
        """Return the run's present place, for a checkpoint to keep."""

    @abstractmethod
    def go_back(
        self,
        step: int | None,
        *,
        key: str | None = None,
        marks: Sequence[Mark] = (),
        by_trainer: bool = False,
        parent: StrPath | None = None,
    ) -> None:
        """Say that training goes on from a checkpoint. `step` is None for one that was made before any point."""

    def expect_trainer(self) -> None:  # noqa: B027
        """Hear that a trainer will say where it starts."""

    def wrong_setting(self) -> BaseException | None:
        """Return what opening would have raised, had the tracker answered in time."""
        return None

    def wait_for_trackers(self) -> None:  # noqa: B027
        """If what was just queued starts a new run, wait until the SDK's own calls reach that."""

    @abstractmethod
    def _note_reason(self, verdict: Verdict) -> None:
        """Record why the session ends."""

    @abstractmethod
    def _deliver(self, timeout: float) -> bool:
        """Wait for delivery, and return whether every tracker has what the log has."""

    @abstractmethod
    def _close_delivery(self, end: End, timeout: float, *, is_recorded: bool, report: bool) -> bool:
        """Deliver the rest, and return whether every tracker has it."""

    @property
    def path(self) -> Path:
        """The run folder."""
        return self.journal.folder.path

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

    def record_stored(self, name: str, step: int | None, store: Callable[[Copier], str], score: float | None) -> None:
        """Queue as an artifact the blob that `store` puts into the run folder. What that raises is not caught."""
        record = self.stamp(name, step).record(Artifact, "", score)
        try:
            self.media.put(stored_job(record, store(self.copier)))
        except OSError:
            self.recorder.lost_points += 1
            raise

    def offer_goal(self, key: str, mode: Literal["min", "max"], source: str) -> None:
        """Record what something else than the user judges the run by, unless a more telling key is known already."""
        if self._goal is None or standing(key) < standing(self._goal):
            with suppress(TypeError, ValueError):  # No curve has such a key.
                self.recorder.put(Goal(time.time(), check_key(key), mode, source))
                self._goal = key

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
        if self._console is not None:
            self._console.flush()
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
        is_delivered = self._deliver(timeout)
        return is_recorded and is_delivered and not self.recorder.lost_points

    def close(self, status: Ending | None = None, timeout: float | None = None) -> None:
        """End the attempt. A `status` overrides the one that the trainer and the ending exception would give."""
        self.lifetime.close(status, timeout)

    @staticmethod
    def _reading_timeout(folder: RunFolder, least: float) -> float:
        return least + call_with_timeout(lambda: bytes_after(folder, Position()), least) / SLOWEST_READING

    def _sample_system(self, prefix: str) -> None:
        if self._plan.system_interval is not None:
            from trackhub.capture.system import SystemSampler

            sampler = SystemSampler(self.recorder, self.journal.folder, self._plan.system_interval, prefix)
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

    def _close_journal_and_delivery(self, verdict: Verdict, timeout: float, *, report: bool) -> bool:
        """Close each part even if an interrupt ends the wait for the one before, so that each reports its losses."""
        disk_timeout = max(timeout, LEAST_DISK_TIMEOUT)
        reached = None if self.trainers.iteration() is None else self.trainers.reached
        end = End(time.time(), verdict.status, at=reached)
        is_recorded = False
        try:
            try:
                if self._console is not None:
                    self._console.close(None if verdict.status == "finished" else verdict.failure)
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
            is_delivered = self._close_delivery(end, timeout, is_recorded=is_recorded, report=report)
        return is_recorded and is_delivered


def offer_goal(engines: Sequence[object], key: str, mode: Literal["min", "max"], source: str) -> None:
    """Tell the loggers that follow any of some engines what their runs are judged by."""
    for session in open_sessions():
        session.trainers.offer_goal(engines, key, mode, source)


def sync_journals() -> None:
    """Put on disk all the scalars that open loggers were given. Called before a checkpoint, so a resume leaves no gap.

    A journal that is known to be stalled is not waited for again, nor a bucket that is known to be failing.
    """
    for session in open_sessions():
        if session.recorder.stalled_for < CHECKPOINT_SYNC_TIMEOUT:
            session.recorder.flush(CHECKPOINT_SYNC_TIMEOUT)
        if session.mirror is not None and session.mirror.error is None:
            session.mirror.send_lines(CHECKPOINT_SYNC_TIMEOUT)


def mirror_journals() -> bool:
    """Send to their buckets the lines that open loggers have on disk, and return whether that has worked."""
    mirrors = [session.mirror for session in open_sessions() if session.mirror is not None]
    return all([mirror.send_lines(LEAST_OPEN_TIMEOUT) for mirror in mirrors])  # noqa: C419
