"""The session that owns a run: one attempt, from opening to the final status."""

from __future__ import annotations

import io
import os
import sys
import time
import uuid
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from trackhub.capture.console.capture import ConsoleCapture
from trackhub.capture.provenance import ProvenanceCapture
from trackhub.delivery.watchdog import wait_for_settling
from trackhub.distributed import get_rank
from trackhub.journal.folder import RunFolder, fetched, new_run_dir
from trackhub.journal.labels import LabelChange
from trackhub.journal.records import End, Start
from trackhub.journal.whereabouts import note_attempt
from trackhub.journal.writer import JournalWriter
from trackhub.mirror.exchange import Exchange
from trackhub.mirror.trees import clean_up
from trackhub.mirror.worker import Mirror
from trackhub.provenance.attempt import Scope
from trackhub.session.counter import own_counter
from trackhub.session.endings import Verdict, verdict_after
from trackhub.session.keeper import OverviewKeeper
from trackhub.session.lifetime import close_abandoned
from trackhub.session.outlet import Outlet
from trackhub.session.requests import ROOM_FOR_PARENT, GoBack, Mark, Publish, Relabel
from trackhub.session.session import (
    CHECKPOINT_SYNC_TIMEOUT,
    LEAST_DISK_TIMEOUT,
    LEAST_OPEN_TIMEOUT,
    Plan,
    Session,
    Ticket,
)
from trackhub.session.writer import RunWriter
from trackhub.support import supervisor
from trackhub.support.files import explain_disk_errors
from trackhub.support.notices import BackgroundThread, tell
from trackhub.support.paths import StrPath
from trackhub.support.script import users_script
from trackhub.support.urls import named, shown_path, url_of
from trackhub.support.waiting import call_with_timeout

BUCKET_WAIT = 10.0
"""How long a bucket that is down is waited for at the start. A new container's network may come a little late."""
OVERVIEW_WAITS = {False: 0.3, True: 2.0}
"""How long a piece waits for a fresh overview, by whether somebody has asked for it, as a checkpoint does."""


class OwnerSession(Session):
    """Holds a run's lock, decides whether the attempt starts over, resumes or adds, and delivers all of its logs."""

    is_owner = True
    journal: JournalWriter
    _is_claimed: bool
    """Whether the run's bucket knows of this attempt."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._counter = own_counter()
        self.next_seq = self._counter.next
        self._outlet = Outlet(plan.targets, plan.delivery, plan.timeout, announces=plan.announces)
        self._writer = self._outlet.writer = self._open_folder()
        self._rank = get_rank()
        self._connect(self._writer, self._writer.earlier.step, self._outlet.follow_rebuilt_folder)
        self._keeper = keeper = OverviewKeeper(self._writer.overviews)
        if (copy := self.journal.folder.mirror) is not None:
            self.mirror = Mirror(copy, as_owner=True, prepare=lambda is_asked: keeper.wait(OVERVIEW_WAITS[is_asked]))
            self._outlet.mirror = self.mirror

    @property
    def name(self) -> str:
        return self.journal.labels.name

    def ticket(self) -> Ticket:
        journal, highest = self.journal, self.steps.highest_so_far
        place = (named(self.path), journal.manifest.id, self.name)
        return Ticket(*place, "child", self._rank, "", journal.start.id, self._counter.address, highest)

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
        self._sample_system("")
        if self.mirror is not None and self._is_claimed:  # Ranks and readers on other machines look for the attempt.
            self.mirror.send_lines(LEAST_OPEN_TIMEOUT)

    def record_provenance(self, scope: Scope) -> None:
        """Start to keep the console and to look up what made this attempt, as far as `scope` asks for them."""
        self._tell_exec(keeps_console=bool(scope.console))
        if scope.console:
            shared_by = self.media if scope.console == "shared" else None
            self._console = ConsoleCapture(self.journal, scope.secrets, shared_by)
        if scope.provenance:
            self._provenance = ProvenanceCapture(scope, self.recorder, self.media)

    def _tell_exec(self, *, keeps_console: bool) -> None:
        """Have the `trackhub exec` above this process, if there is one, follow the attempt."""
        if supervisor.VARIABLE not in os.environ:
            return
        if keeps_console and isinstance(sys.stdout, io.TextIOWrapper):
            with suppress(OSError, ValueError):
                sys.stdout.reconfigure(line_buffering=True)  # A crash would take the last lines with it.
        attempt = {"folder": str(self.path), "attempt": self.journal.start.id, "pid": os.getpid()}
        supervisor.report(attempt | {"console": keeps_console}, self.lifetime.watchdog.pipes)

    def mark(self) -> dict[str, Any]:
        mark = Mark(self.journal.manifest.id, self.journal.start.id, self.next_seq(), self.steps.highest_so_far)
        return msgspec.structs.asdict(mark)

    def go_back(
        self,
        step: int | None,
        *,
        key: str | None = None,
        marks: Sequence[Mark] = (),
        by_trainer: bool = False,
        parent: StrPath | None = None,
    ) -> None:
        step = -1 if step is None else step
        if self.mirror is not None and not self._is_claimed and step > 0:  # The bucket may have the checkpoint's run.
            self._is_claimed = self.mirror.send_lines(LEAST_OPEN_TIMEOUT)
        folder = None if parent is None else call_with_timeout(lambda: _run_folder(parent), LEAST_OPEN_TIMEOUT)
        may_fork = folder is not None or (bool(marks) and all(mark.run != self.journal.manifest.id for mark in marks))
        if may_fork:
            self._counter.skip(ROOM_FOR_PARENT)
        self._media_keys.clear()
        self.recorder.put(GoBack(time.time(), self.next_seq(), step, key, list(marks), by_trainer, folder, may_fork))
        self.recorder.hurry()
        if step or not (by_trainer and self._writer.trains):  # A further stage takes no step back.
            self.steps.go_back(step)
        if self.waits_for_trackers:
            self.wait_for_trackers()

    def expect_trainer(self) -> None:
        self._writer.expects_trainer = self._writer.expects_trainer or self.trainers.trainer is None

    def wrong_setting(self) -> BaseException | None:
        return self._outlet.wrong_setting()

    def wait_for_trackers(self) -> None:
        self.recorder.settle(max(self.timeout, LEAST_OPEN_TIMEOUT))
        self._outlet.wait_until_open()
        self.waits_for_trackers = self._writer.may_set_aside and not self._writer.is_published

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
                writer = RunWriter(journal, plan.if_exists, self._outlet, plan.root)
                if time.monotonic() > deadline:  # The caller has given up, and nobody else would free the lock.
                    raise TimeoutError("the disk answered too late")
                if writer.is_new:
                    journal.label(replace(plan.labels, by_logger=True))
            except BaseException:
                journal.close()
                raise
            return writer

        self._is_claimed = url_of(path) is not None and _claim(path, refuses=plan.if_exists == "error")
        with explain_disk_errors(path, "run_dir, or TRACKHUB_ROOT for all runs"):
            folder = call_with_timeout(lambda: RunFolder(path), timeout)
            is_refused = plan.if_exists == "error" and call_with_timeout(folder.has_had_owner, timeout)
            if not is_refused:
                close_abandoned(folder.path)
                with suppress(OSError):
                    call_with_timeout(lambda: note_attempt(start.id, folder), LEAST_DISK_TIMEOUT)
                timeout = self._reading_timeout(folder, timeout)
                deadline = time.monotonic() + timeout
                return call_with_timeout(open_writer, timeout)
        raise FileExistsError(f"{named(path)} holds a run already, and if_exists is 'error': choose another run_dir")

    def _note_reason(self, verdict: Verdict) -> None:
        if verdict.is_pruned:
            self.label(LabelChange(add_tags=["pruned"]))
        elif verdict.status == "failed" and verdict.failure is not None:
            self._outlet.failure = verdict.failure
            self.recorder.put(verdict.failure)

    def _deliver(self, timeout: float) -> bool:
        return self._outlet.flush(timeout)

    def _close_delivery(self, end: End, timeout: float, *, is_recorded: bool, report: bool) -> bool:
        self._keeper.stop()
        is_delivered = self._outlet.close(end, timeout, report=report)
        if is_recorded:
            self._keeper.wait(max(timeout, LEAST_DISK_TIMEOUT))
        return is_delivered


def _claim(path: Path, *, refuses: bool) -> bool:
    """Take over a run in a bucket, unless the logger `refuses` one that is there. Returns False in an outage."""
    folder = RunFolder(path)
    copy = folder.mirror
    assert copy is not None
    if copy.home != folder.path:
        raise ValueError(f"{named(path)} was set aside: to go on with it, resume its checkpoint in {copy.bucket.url}")
    close_abandoned(folder.path)
    if copy.has_local_owner:
        return False
    BackgroundThread("cleaning", clean_up).start()
    deadline = time.monotonic() + BUCKET_WAIT
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            if not (refuses and fetched(path).has_had_owner()):
                Exchange(copy).claim()
            return True
        time.sleep(BUCKET_WAIT / 10)
    return False  # The mirror tells the user, and takes the run over once it can.


def _run_folder(path: StrPath) -> RunFolder:
    folder = fetched(path)
    folder.read_manifest()
    return folder


def _script_checksum() -> int:
    return zlib.crc32(os.fsencode(os.path.basename(users_script() or "")))
