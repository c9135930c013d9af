"""Who delivers a run: threads of this process, a child process, or nobody for now."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Literal

from trackhub.backends.base import RunInfo
from trackhub.delivery.cursor import Cursor, CursorStore
from trackhub.delivery.failures import Cause, describe
from trackhub.delivery.feed import JournalFeed, SyncOptions
from trackhub.delivery.leftovers import report_skipped, report_unsent, sync_command
from trackhub.delivery.orders import order_for, start_child
from trackhub.delivery.target import Target, as_json
from trackhub.delivery.worker import AttemptEnd, Worker, WorkerState
from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import Position
from trackhub.support import shutdown
from trackhub.support.notices import tell, warn
from trackhub.support.requirements import check_installed
from trackhub.support.secrets import without_login
from trackhub.support.waiting import StalledError, call_with_timeout, wait_until

Mode = Literal["thread", "process", "manual"]
STATUS_WAIT = 2.0  # A tracker that has the curves can still be told the status.
STOP_WAIT = 0.2
CURSOR_TIMEOUT = 2.0

_shown_links: set[tuple[str, str]] = set()
"""Run ids and URLs. A process that opens a run many times shows its link once."""


class Delivery(ABC):
    """Delivers a logger's run to its targets. The constructor raises for mistakes that show without a run folder.

    `flush` and `close` give up after `timeout` seconds without progress, even if the run folder's mount hangs.
    """

    folder: RunFolder
    attempt = ""
    """The id of the attempt that is being delivered."""
    can_hold = False
    """Whether the trackers can be opened before they may be sent anything."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = targets

    def start(
        self, folder: RunFolder, run_id: str, timeout: float, *, is_held: bool = False, checks: bool = False
    ) -> None:
        """Begin without waiting, also for another run after `leave`. With `checks`, call `check_settings` next."""
        self.folder = folder

    def wait_until_open(self) -> None:  # noqa: B027
        """Wait briefly for each tracker's first answer."""

    def check_settings(self) -> None:  # noqa: B027
        """Wait as `wait_until_open` does, and raise if a tracker has met a wrong setting."""

    def wrong_setting(self) -> BaseException | None:
        """Return the wrong setting that a tracker has named too late for `check_settings`."""
        return None

    def release(self) -> None:  # noqa: B027
        """End the hold."""

    def leave(self, end: AttemptEnd, timeout: float) -> None:  # noqa: B027
        """Let go of a run that is about to be moved. What is left of it after `timeout` is for `trackhub sync`."""

    def stop(self) -> None:  # noqa: B027
        """Send nothing more, not even a status."""

    def follow_rebuilt_folder(self) -> None:  # noqa: B027
        """Go on after the writer has made the run folder again."""

    @abstractmethod
    def flush(self, end: Position, timeout: float) -> bool:
        """Wait for the journal up to `end`, and return whether every target has all of it."""

    @abstractmethod
    def close(self, end: AttemptEnd, timeout: float, *, report: bool = True) -> bool:
        """Deliver the rest and the status, and return whether every target has it all. `report` prints what not."""


class ManualDelivery(Delivery):
    """Sends nothing, and leaves that to `trackhub sync`."""

    def __init__(self, targets: Sequence[Target]) -> None:
        super().__init__(targets)
        _check_registered(targets)

    def flush(self, end: Position, timeout: float) -> bool:
        return not self.targets

    def close(self, end: AttemptEnd, timeout: float, *, report: bool = True) -> bool:
        if self.targets and report:
            tell(f"the run is recorded and not yet delivered. To deliver it: {sync_command(self.folder)}")
        return not self.targets


class ThreadDelivery(Delivery):
    """A worker thread for each target, in this process."""

    can_hold = True

    def __init__(self, targets: Sequence[Target]) -> None:
        super().__init__(targets)
        self.workers: list[Worker] = []
        for target in targets:
            target.build()

    def create_workers(self, folder: RunFolder, run_id: str, sync: SyncOptions | None = None) -> None:
        """Make the workers without starting them. `close` starts those that have not been."""
        self.folder = folder
        self.workers = [Worker(JournalFeed(folder, run_id, target, sync, _on_open)) for target in self.targets]

    def start(
        self, folder: RunFolder, run_id: str, timeout: float, *, is_held: bool = False, checks: bool = False
    ) -> None:
        earlier = self.workers
        self.create_workers(folder, run_id)
        self._started_at = time.monotonic()
        for worker, predecessor in zip_longest(self.workers, earlier):
            worker.is_held, worker.predecessor = is_held, predecessor
            worker.raises_at_start = checks
            if checks or not is_held:  # Otherwise the run is about to be left, and is opened only if something is owed.
                worker.start()

    def wait_until_open(self) -> None:
        for worker in self.workers:
            _wait_for_answer(worker, self._started_at)

    def check_settings(self) -> None:
        for worker in self.workers:
            _check_settings(worker, self._started_at)

    def wrong_setting(self) -> BaseException | None:
        late = (worker for worker in self.workers if worker.has_answered_late and worker.cause is Cause.REJECTED)
        return next((worker.error for worker in late if not worker.feed.is_open), None)

    def release(self) -> None:
        for worker in self.workers:
            worker.is_held = False

    def leave(self, end: AttemptEnd, timeout: float) -> None:
        for worker in self.workers:
            worker.finish(end)
        wait_until(lambda: all(worker.is_done for worker in self.workers), timeout)
        self.stop()

    def follow_rebuilt_folder(self) -> None:
        for worker in self.workers:
            worker.hurry()

    def flush(self, end: Position, timeout: float) -> bool:
        for worker in self.workers:
            worker.hurry()
        self._wait(lambda worker: worker.has_answered(end), timeout)
        return all(worker.feed.confirmed.has_all(end) for worker in self.workers)

    def close(self, end: AttemptEnd, timeout: float, *, report: bool = True) -> bool:
        try:
            for worker in self.workers:
                worker.finish(end)
            self._wait(lambda worker: worker.is_done, timeout)
        finally:
            self.stop()
            if report:
                for worker in self.workers:
                    self._report(worker, timeout)
        return not self.has_unsent and all(worker.feed.cursor.has_all(end.position) for worker in self.workers)

    @property
    def has_unsent(self) -> bool:
        """After `close`: whether a later `sync` has something to send."""
        return any(worker.state is not WorkerState.COMPLETE for worker in self.workers)

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()
        can_take_status = [worker for worker in self.workers if worker.error and worker.has_sent_curves]
        try:
            wait_until(lambda: all(worker.is_done for worker in can_take_status), STATUS_WAIT)
            wait_until(lambda: all(worker.is_done for worker in self.workers), STOP_WAIT)
        finally:
            for worker in self.workers:
                worker.feed.let_go()

    def _report(self, worker: Worker, timeout: float) -> None:
        feed = worker.feed
        if feed.is_unconfirmed:
            tell(f"{feed.target} has not confirmed that it still has the run ({_why_unsent(worker, timeout)})")
        elif worker.state is not WorkerState.COMPLETE:
            report_unsent(self.folder, feed.target, feed.confirmed, _why_unsent(worker, timeout))
        report_skipped(self.folder, feed.target, feed.cursor)

    def _wait(self, is_done: Callable[[Worker], bool], timeout: float) -> None:
        workers = self.workers
        wait_until(lambda: all(map(is_done, workers)), timeout, lambda: [worker.progress for worker in workers])


class ProcessDelivery(Delivery):
    """A child process that delivers, and outlives this one. The cursors are all that is known of it."""

    def __init__(self, targets: Sequence[Target]) -> None:
        super().__init__(targets)
        _check_registered(targets)
        for target in targets:
            check_installed(target.kind.__name__, target.kind.requires)
            try:
                as_json(target.options | target.location)
            except TypeError as error:
                raise TypeError(f"delivery='process' needs plain options for {target.name}: {error}") from None
        self._cursors = {target.id: Cursor() for target in targets}

    def start(
        self, folder: RunFolder, run_id: str, timeout: float, *, is_held: bool = False, checks: bool = False
    ) -> None:
        self.folder, self._run_id, self._timeout = folder, run_id, timeout
        self._child_path = folder.path
        order = order_for(folder, run_id, self.attempt, self.targets, timeout, follows=os.getpid())
        self._child = start_child(order)

    def leave(self, end: AttemptEnd, timeout: float) -> None:
        self.stop()

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()

    def follow_rebuilt_folder(self) -> None:
        if self._child.poll() is not None or self.folder.path != self._child_path:
            self.start(self.folder, self._run_id, self._timeout)

    def flush(self, end: Position, timeout: float) -> bool:
        confirming = [target.id for target in self.targets if not target.kind.settle_time]

        def has_answered(target_id: str) -> bool:
            return self._cursors[target_id].reaches(end) or self._cursors[target_id].is_assumed

        self._wait(lambda: all(map(has_answered, confirming)), timeout)
        return len(confirming) == len(self.targets) and all(cursor.has_all(end) for cursor in self._cursors.values())

    def close(self, end: AttemptEnd, timeout: float, *, report: bool = True) -> bool:
        try:
            self._wait(lambda: False, timeout)
        finally:
            owing = [target for target in self.targets if self._owes(target, end)]
            code = self._child.poll()
            state = "is still trying" if code is None else f"ended with {code}"
            for target in owing if report else ():
                report_unsent(self.folder, target, self._cursors[target.id], f"process {self._child.pid} {state}")
        return not owing and all(cursor.has_all(end.position) for cursor in self._cursors.values())

    def _owes(self, target: Target, end: AttemptEnd) -> bool:
        cursor = self._cursors[target.id]
        return not cursor.reaches(end.position) or cursor.status == "running" or cursor.held_points > 0

    def _wait(self, is_enough: Callable[[], bool], timeout: float) -> None:
        def is_done() -> bool:
            has_ended = self._child.poll() is not None
            self._cursors = call_with_timeout(self._read_cursors, max(timeout, CURSOR_TIMEOUT))
            return has_ended or is_enough()

        with suppress(StalledError):
            wait_until(is_done, timeout, lambda: self._cursors)

    def _read_cursors(self) -> dict[str, Cursor]:
        cursors = CursorStore(self.folder, self._run_id).read_all()
        return {target.id: cursors.get(target.id_among(cursors), Cursor()) for target in self.targets}


_MODES: dict[str, type[Delivery]] = {"thread": ThreadDelivery, "process": ProcessDelivery, "manual": ManualDelivery}


def choose_delivery(mode: Mode, targets: Sequence[Target]) -> Delivery:
    """Return the delivery that a logger's `delivery` argument names."""
    if mode not in _MODES:
        raise ValueError(f"delivery must be 'thread', 'process' or 'manual', not {mode!r}")
    return _MODES[mode](targets) if targets else ManualDelivery(targets)


def _on_open(run: RunInfo) -> None:
    shutdown.run_first_at_exit()
    if run.url and (run.id, run.url) not in _shown_links:
        _shown_links.add((run.id, run.url))
        tell(f"see {run.name!r} at {without_login(run.url)}")


def _check_registered(targets: Sequence[Target]) -> None:
    for target in targets:
        if not target.registered:
            raise ValueError(f"{target.name} has no entry point, so only delivery='thread' can reach it")


def _wait_for_answer(worker: Worker, started_at: float) -> bool:
    deadline = started_at + worker.feed.backend.open_wait
    return wait_until(lambda: worker.state is not WorkerState.STARTING, deadline - time.monotonic())


def _check_settings(worker: Worker, started_at: float) -> None:
    has_answered = _wait_for_answer(worker, started_at)
    worker.raises_at_start = False
    if worker.error is not None and worker.cause is Cause.REJECTED:
        worker.stop()
        raise worker.error
    if not has_answered:
        worker.has_answered_late = True
        warn(f"{worker.feed.target} has not answered yet. Training goes on, and delivery will catch up.")


def _why_unsent(worker: Worker, timeout: float) -> str:
    if worker.error is None:
        return f"interrupted, or no progress for {timeout:g} s"
    if worker.cause is Cause.BUG:
        return f"a bug in its adapter: {describe(worker.error)}"
    return describe(worker.error)
