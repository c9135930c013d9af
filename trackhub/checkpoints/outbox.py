"""Checkpoints on their way to a bucket. They wait on the local disk, where they outlive an outage and their process."""

import json
import math
import shlex
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from trackhub.checkpoints.orders import BlockedError, Order
from trackhub.journal.lock import Lock, is_locked
from trackhub.mirror.bucket import TIMEOUT, Bucket
from trackhub.support.files import atomic_write
from trackhub.support.notices import BackgroundThread, tell
from trackhub.support.shutdown import Participant, Stage
from trackhub.support.urls import copies_folder
from trackhub.support.waiting import wait_until

RETRY_PAUSE = 2.0
CHECK_PAUSE = 2.0
SIGTERM_PATIENCE = 10.0
EXIT_PATIENCE = 60.0
"""The seconds for which a process that ends keeps trying a bucket that fails."""
LONGEST_FINISH = 3600.0
POLL = 0.01


def outboxes_folder() -> Path:
    """Return the folder that has this user's outboxes."""
    return copies_folder().with_name("trackhub-outboxes")


class Outbox:
    """One process's orders for one folder in a bucket. They are carried out in turn, and deletions last.

    One thread at a time gives orders, and any may wait. While there are any, a thread of its own sends them, and
    holds the lock of the local folder. Waiting takes no lock, so a signal handler may do it.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self.orders: list[Order] = []
        self.path = outboxes_folder() / "unused"
        self._giving = threading.Lock()  # Keeps the sender from ending while an order is being written.
        self._is_sending = False
        self._endings: list[Participant] = []
        self._failure: Exception | None = None
        self._failed_at = -math.inf
        self._answers = 0
        self._has_warned = False
        self._given_up: list[Order] = []

    @contextmanager
    def giving(self, order: Order) -> Iterator[Path]:
        """Yield the path for the order's content, and then queue the order."""
        with self._giving:
            if not self._is_sending:
                self._start()
            content = order.content_in(self.path)
            try:
                yield content
                with atomic_write(self.path / f"{order.serial}.json") as file:
                    file.write(json.dumps(asdict(order)).encode())
            except BaseException:
                _discard(self.path, order)
                raise
            self.orders.append(order)

    def cancel(self, orders: list[Order]) -> None:
        """Forget orders, and free their room on the disk."""
        for order in orders:
            with suppress(ValueError):
                self.orders.remove(order)
            _discard(self.path, order)

    def wait(self) -> None:
        """Wait until all is sent, unless the bucket fails or hangs."""
        self._wait_until(lambda: not self._is_sending or self._failure is not None, TIMEOUT)
        if not self._is_sending:
            self._leave_endings()  # Only the main thread can put the earlier signal handler back.

    def finish(self, patience: float) -> bool:
        """Return whether all content is sent, or else say what is left. A bucket that fails gets `patience` seconds."""
        if self._unsent() != self._given_up:
            began = time.monotonic()

            def is_over() -> bool:
                has_failed = self._failed_at > began + patience
                return not self._unsent() or has_failed or time.monotonic() > began + LONGEST_FINISH

            self._wait_until(is_over, max(patience, TIMEOUT))
            self._given_up = self._unsent()
            if self._given_up:
                tell(_what_is_left(self.path, self._given_up, self._failure))
        wait_until(lambda: not self.orders or self._failure is not None, patience)  # For the deletions.
        return not self._given_up

    def _wait_until(self, is_done: Callable[[], bool], silence: float) -> None:
        if not wait_until(is_done, silence, lambda: self._answers):
            self._note_failure(TimeoutError(f"no answer for {silence:g} s"))

    def _unsent(self) -> list[Order]:
        return [order for order in self.orders.copy() if order.has_content]

    def _start(self) -> None:
        self.path = self.path.with_name(uuid.uuid4().hex[:12])
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        lock = Lock(self.path.with_suffix(".lock"))
        lock.acquire(math.inf)
        self._endings = [
            Participant(Stage.UNWIND, partial(self.finish, SIGTERM_PATIENCE)),
            Participant(Stage.EXIT, partial(self.finish, EXIT_PATIENCE)),
        ]
        BackgroundThread("outbox", partial(self._send, lock)).start()
        BackgroundThread("outbox-check", partial(self._count_answers, lock)).start()
        self._is_sending = True
        self.path.mkdir(exist_ok=True)

    def _send(self, lock: Lock) -> None:
        while True:
            orders = self.orders.copy()
            if orders and time.monotonic() > self._failed_at + RETRY_PAUSE:
                self._try(min(orders, key=_turn))
            elif not orders and self._stop(lock):
                return
            else:
                time.sleep(POLL)

    def _try(self, order: Order) -> None:
        try:
            order.carry_out(order.content_in(self.path))
        except Exception as error:
            if order in self.orders:  # Or it was cancelled meanwhile, and its content is gone.
                self._note_failure(error)
        else:
            self.cancel([order])
            self._failure = None

    def _count_answers(self, lock: Lock) -> None:
        """A long upload and one that hangs look alike, so keep asking whether the bucket still answers."""
        time.sleep(CHECK_PAUSE)
        while lock.is_held:
            with suppress(OSError):
                Bucket(self._url).check()
                self._answers += 1
            time.sleep(CHECK_PAUSE)

    def _note_failure(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            tell(f"checkpoints for {self._url} wait in {self.path}, and training goes on: {error}")
        self._failure, self._failed_at = error, time.monotonic()

    def _stop(self, lock: Lock) -> bool:
        with self._giving:
            if self.orders:
                return False
            _remove(self.path, lock)
            self._leave_endings()
            if self._has_warned:
                tell(f"no more checkpoints wait for {self._url}")
            self._failure, self._has_warned, self._is_sending = None, False, False
            return True

    def _leave_endings(self) -> None:
        for ending in self._endings:
            ending.leave()


def send_left(url: str) -> list[bool]:
    """Carry out the orders that ended processes have left on this machine, for a URL or the folders below it.

    Returns for each process whether all were carried out. Raises `OSError` if the bucket fails.
    """
    outcomes = []
    # A writer's index needs the shards of the other ranks.
    for path in sorted(outboxes_folder().glob("*/"), key=_has_puts):
        lock = Lock(path.with_suffix(".lock"))
        is_for_elsewhere = any(not f"{order.url}/".startswith(f"{url}/") for order in _orders_in(path))
        if is_for_elsewhere or is_locked(lock.path) or not lock.acquire(0):
            continue
        try:
            for order in _orders_in(path):
                order.carry_out(order.content_in(path))
                _discard(path, order)
                if order.action == "put":
                    tell(f"sent {order.name}, which an earlier job had left, to {order.url}")
        except BlockedError as error:
            if any(order.has_content for order in _orders_in(path)):
                tell(f"an earlier job's checkpoints for {url} stay in {path}, since {error}")
                outcomes.append(False)
                continue
        finally:
            lock.release()
        _remove(path, lock)
        outcomes.append(True)
    return outcomes


def _has_puts(outbox: Path) -> bool:
    return any(order.action == "put" for order in _orders_in(outbox))


def _turn(order: Order) -> tuple[bool, int]:
    return order.action == "delete", order.serial


def _orders_in(outbox: Path) -> list[Order]:
    orders = []
    for file in outbox.glob("*.json"):
        with suppress(FileNotFoundError):
            orders.append(Order(**json.loads(file.read_bytes())))
    return sorted(orders, key=_turn)


def _what_is_left(outbox: Path, orders: list[Order], cause: Exception | None) -> str:
    names = ", ".join(dict.fromkeys(order.name for order in orders))
    return (
        f"{names} did not reach {orders[0].url} ({cause or 'the upload takes too long'}). All is kept in {outbox}. "
        f"To send that, on this machine: trackhub sync {shlex.quote(orders[0].url)}"
    )


def _discard(outbox: Path, order: Order) -> None:
    with suppress(OSError):
        (outbox / f"{order.serial}.json").unlink()
    shutil.rmtree(order.content_in(outbox).parent, ignore_errors=True)


def _remove(outbox: Path, lock: Lock) -> None:
    shutil.rmtree(outbox, ignore_errors=True)
    lock.release()
    with suppress(OSError):
        lock.path.unlink()
