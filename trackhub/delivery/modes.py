"""Who delivers a run: threads of this process, a child process, or nobody for now."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from trackhub.backends.base import check_installed
from trackhub.delivery.courier import Courier
from trackhub.delivery.cursor import Cursor, read_cursor
from trackhub.delivery.sender import describe
from trackhub.delivery.target import Target, as_json
from trackhub.delivery.worker import Worker
from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import end_position
from trackhub.support.notices import tell

Mode = Literal["thread", "process", "manual"]
POLL = 0.005
STATUS_WAIT = 2.0  # A tracker that fails only on media can still be told the status.
T = TypeVar("T")


class Delivery:
    """Manual delivery, which sends nothing; the other modes build on it."""

    def __init__(self, targets: Sequence[Target]) -> None:
        """Raises for the mistakes that show before there is a run folder."""
        self.targets = targets
        for target in targets:
            if not target.registered:
                raise ValueError(f"{target.name} has no entry point, so only delivery='thread' can reach it")

    def start(self, folder: RunFolder, timeout: float, on_open: Callable[[], None]) -> None:
        """`on_open` is called whenever a backend has been opened in this process."""
        self.folder = folder

    def flush(self, timeout: float) -> bool:
        """Wait for what the journal holds now, and say whether every target has it."""
        return not self.targets

    def close(self, timeout: float, *, report: bool = True) -> None:
        if self.targets and report:
            tell(f"the run is recorded and not yet delivered. To deliver it: {self._command()}")

    def _command(self) -> str:
        return f"trackhub sync {shlex.quote(str(self.folder.path))}"

    def _report_left(self, target: Target, cursor: Cursor, cause: str) -> None:
        points = cursor.points_left(self.folder)
        owed = [f"{points:,} point{'s' if points > 1 else ''}"] if points else []
        if cursor.status == "running" or not points:
            owed.append("the run's status")
        command = self._command() if target.registered else f"{self._command()} --to BACKEND"
        left = " and ".join(owed)
        tell(f"{left} did not reach {target} ({cause}). All is kept in the run folder. To deliver it: {command}")


class ThreadDelivery(Delivery):
    def __init__(self, targets: Sequence[Target]) -> None:
        self.targets = targets
        self.workers: list[Worker] = []
        for target in targets:
            target.build()

    def start(self, folder: RunFolder, timeout: float, on_open: Callable[[], None]) -> None:
        self.hire(folder)
        for worker in self.workers:
            worker.start(on_open, attended=True)
        for worker in self.workers:
            worker.check_settings()

    def hire(self, folder: RunFolder, *, restart: bool = False) -> None:
        """Make the workers, without starting them."""
        self.folder = folder
        self.workers = [Worker(Courier(folder, target, restart=restart)) for target in self.targets]

    def flush(self, timeout: float) -> bool:
        goal = end_position(self.folder)
        for worker in self.workers:
            worker.hurry()
        wait_while_moving(
            self.workers,
            lambda worker: worker.done or worker.error is not None or worker.courier.cursor.position >= goal,
            lambda worker: worker.progress,
            timeout,
        )
        return all(worker.courier.cursor.position >= goal for worker in self.workers)

    def close(self, timeout: float, *, report: bool = True) -> None:
        try:
            for worker in self.workers:
                worker.finish()
            wait_while_moving(self.workers, lambda worker: worker.done, lambda worker: worker.progress, timeout)
        finally:
            for worker in self.workers:
                worker.abandon()
            able = [worker for worker in self.workers if worker.error and worker.owes_only_media]
            wait_while_moving(able, lambda worker: worker.done, lambda worker: None, STATUS_WAIT)
            for worker in self.workers if report else ():
                self._report(worker, timeout)

    def _report(self, worker: Worker, timeout: float) -> None:
        courier = worker.courier
        if not worker.complete:
            cause = describe(worker.error) if worker.error else f"interrupted, or no progress for {timeout:g} s"
            self._report_left(courier.target, courier.confirmed, cause)
        if courier.cursor.rejected:
            tell(
                f"{courier.target} has skipped {courier.cursor.rejected:,} rejected or damaged point(s). "
                f"To send the whole run again: {self._command()} --restart"
            )


class ProcessDelivery(Delivery):
    def __init__(self, targets: Sequence[Target]) -> None:
        super().__init__(targets)
        self._orders = []
        for target in self.targets:
            check_installed(target.kind)
            try:
                self._orders.append((target.name, as_json(target.options | target.location)))
            except TypeError as error:
                raise TypeError(f"delivery='process' needs plain options for {target.name}: {error}") from None

    def start(self, folder: RunFolder, timeout: float, on_open: Callable[[], None]) -> None:
        self.folder = folder
        command = [sys.executable, "-P", "-m", "trackhub", "sync", str(folder.path), "--follow", "--as-child"]
        # The child must outlive us, so it shares neither our terminal's signals nor our W&B service.
        environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
        self._child = subprocess.Popen(
            [*command, f"--timeout={timeout}"], stdin=subprocess.PIPE, env=environment, start_new_session=True
        )
        assert self._child.stdin
        with self._child.stdin as pipe:  # Options can hold secrets, which a command line would show to all.
            pipe.write(json.dumps(self._orders).encode())

    def _cursor(self, target: Target) -> Cursor:
        return read_cursor(self.folder, target.id)

    def flush(self, timeout: float) -> bool:
        goal = end_position(self.folder)
        wait_while_moving(
            [target for target in self.targets if not target.kind.settle_time],
            lambda target: self._child.poll() is not None or self._cursor(target).position >= goal,
            self._cursor,
            timeout,
        )
        return all(self._cursor(target).position >= goal for target in self.targets)

    def close(self, timeout: float, *, report: bool = True) -> None:
        goal = end_position(self.folder)
        wait_while_moving(self.targets, lambda _: self._child.poll() is not None, self._cursor, timeout)
        code = self._child.poll()
        for target in self.targets:
            cursor = self._cursor(target)
            if report and (cursor.position < goal or cursor.status == "running"):
                cause = f"process {self._child.pid} " + ("is still trying" if code is None else f"ended with {code}")
                self._report_left(target, cursor, cause)


def choose_delivery(mode: Mode, targets: Sequence[Target]) -> Delivery:
    kinds = {"thread": ThreadDelivery, "process": ProcessDelivery, "manual": Delivery}
    if mode not in kinds:
        raise ValueError(f"delivery must be 'thread', 'process' or 'manual', not {mode!r}")
    return kinds[mode](targets) if targets else Delivery(targets)


def wait_while_moving(
    items: Sequence[T], is_done: Callable[[T], bool], progress: Callable[[T], object], timeout: float
) -> None:
    """Wait until each item is done, or none of those left has made progress for `timeout` seconds."""
    marks = [progress(item) for item in items]
    deadlines = [time.monotonic() + timeout] * len(items)
    pause = POLL
    while left := [index for index, item in enumerate(items) if not is_done(item)]:
        for index in left:
            if (mark := progress(items[index])) != marks[index]:
                marks[index], deadlines[index] = mark, time.monotonic() + timeout
        if all(time.monotonic() >= deadlines[index] for index in left):
            return
        time.sleep(pause)
        pause = min(pause * 1.2, 10 * POLL)
