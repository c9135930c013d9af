"""The queue between the training thread and the journal, and the thread that empties it."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from trackhub.journal.records import End, Lost, Record, Scalars, count_points, decode
from trackhub.journal.writer import JournalWriter
from trackhub.support.notices import WarnOnce, tell, warn

WRITE_INTERVAL = 0.1
SYNC_INTERVAL = 5.0
CAPACITY = 64_000_000
"""Bytes, roughly, that may wait in the queue; as many again may be in the recorder's hands."""
BACKLOG = 20_000
"""Records that may wait for a recorder that is moving. More would only fill memory and widen the loss window."""
STALL_WAIT = 2.0
RECORDS_PER_WRITE = 2_000


class Later(NamedTuple):
    """Records that take waiting or work, which are left to the recorder's thread."""

    resolve: Callable[[], list[Record]]
    points: int = 1
    is_ready: Callable[[], bool] = lambda: True


class Recorder:
    def __init__(self, writer: JournalWriter) -> None:
        self._writer = writer
        self._queue: deque[Record | Later] = deque()
        self._in_hand: deque[Record | Later] = deque()
        self._resolved: list[Record] = []
        self._load = 0
        self._dropped = self._failed = self._losses_noted = 0
        self._trouble: str | None = None
        self._syncs_asked = self._syncs_done = 0
        self._moved_at = self._synced_at = time.monotonic()
        self._dirty = False
        self._end: End | None = None
        self._stopped = False
        self._warn = WarnOnce()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trackhub-recorder", daemon=True)
        self._thread.start()

    def put(self, item: Record | Later, size: int) -> None:
        """Queue an item of about `size` bytes. This waits only when logging outruns a working disk."""
        if (self._load > CAPACITY or len(self._queue) > BACKLOG) and not self._make_room():
            self._dropped += _points(item)
            return
        # The recorder resets the load, so a lost update between threads cannot add up.
        self._load += size
        self._queue.append(item)

    def _make_room(self) -> bool:
        def may_go_on() -> bool:
            is_stalled = time.monotonic() > self._moved_at + STALL_WAIT
            return bool(self._trouble) or (self._load <= CAPACITY and (len(self._queue) <= BACKLOG or is_stalled))

        if not may_go_on() and not self._wait_until(may_go_on, STALL_WAIT):
            self._note_trouble(f"nothing could be written for {STALL_WAIT:g} s")
        return self._load <= CAPACITY

    def flush(self, timeout: float) -> bool:
        """Write and sync what is queued, and say whether that worked."""
        ticket = self._syncs_asked = self._syncs_asked + 1
        self._wait_until(lambda: self._syncs_done >= ticket or not self._thread.is_alive(), timeout)
        return self._syncs_done >= ticket and not self._trouble

    def close(self, end: End, timeout: float) -> None:
        self._end = end
        try:
            self._wait_until(lambda: not self._thread.is_alive(), timeout)
        finally:
            self._stopped = True
        unwritten, cut = decode(self._writer.unwritten)
        cut += self._writer.unwritten.startswith(b"\n")  # A line counts only with its end.
        waiting = [*self._queue.copy(), *self._in_hand.copy(), *self._resolved, *unwritten]
        if lost := self._dropped + self._failed + cut + sum(map(_points, waiting)):
            cause = f" ({self._trouble})" if self._trouble else ""
            tell(f"{lost:,} points could not be kept in {self._writer.folder.path}{cause}.")

    def _wait_until(self, condition: Callable[[], bool], patience: float) -> bool:
        self._wake.set()
        started = time.monotonic()
        while not condition():
            if time.monotonic() > max(started, self._moved_at) + patience:
                return False
            time.sleep(0.001)
        return True

    def _run(self) -> None:
        while not self._stopped:
            self._wake.wait(WRITE_INTERVAL)
            self._wake.clear()
            end, ticket = self._end, self._syncs_asked
            try:
                self._write_out(end, sync=bool(end) or ticket != self._syncs_done)
            except OSError as error:
                self._note_trouble(str(error))
            else:
                if self._trouble:
                    self._trouble = None
                    warn(f"{self._writer.folder.path} can be written again; {self._dropped:,} points were dropped.")
            self._syncs_done = ticket
            if end:
                break
        with suppress(OSError):
            self._writer.close()

    def _write_out(self, end: End | None, *, sync: bool) -> None:
        self._resolve_in_hand()  # What a failed write left; until that is out, the queue fills and then drops.
        self._load = 0
        self._in_hand.extend([self._queue.popleft() for _ in range(len(self._queue))])
        self._resolve_in_hand()
        if new_losses := self._dropped + self._failed - self._losses_noted:
            self._losses_noted += new_losses
            self._resolved.append(Lost(time.time(), new_losses))
        self._resolved += [end] if end else []
        self._write()
        if sync or (self._dirty and time.monotonic() > self._synced_at + SYNC_INTERVAL):
            self._writer.sync()
            self._dirty, self._synced_at = False, time.monotonic()

    def _resolve_in_hand(self) -> None:
        self._write()
        while self._in_hand:
            item = self._in_hand[0]
            if type(item) is not Scalars and isinstance(item, Later):
                records = self._resolve(item)  # This may write, and so replace the list below.
                self._resolved += records
            else:
                self._resolved.append(item)
            self._in_hand.popleft()
            if len(self._resolved) >= RECORDS_PER_WRITE:
                self._write()

    def _resolve(self, item: Later) -> list[Record]:
        ready = False
        with suppress(RuntimeError):  # A failed device says so again in `resolve`.
            ready = item.is_ready()
        if not ready:
            self._write()  # A hung device must not hold back the records before it.
        try:
            return item.resolve()
        except Exception as error:
            self._failed += item.points
            self._warn(f"a record could not be kept: {error}", type(error).__name__)
            return []
        finally:
            self._moved_at = time.monotonic()

    def _write(self) -> None:
        if self._resolved or self._writer.unwritten:
            records, self._resolved, self._dirty = self._resolved, [], True
            self._writer.append(records)
            self._moved_at = time.monotonic()

    def _note_trouble(self, cause: str) -> None:
        if not self._trouble:
            self._trouble = cause
            warn(
                f"{self._writer.folder.path} cannot be written ({cause}). Training goes on: points wait in memory, "
                "and those that do not fit are dropped and counted."
            )


def _points(item: Record | Later) -> int:
    return item.points if isinstance(item, Later) else count_points(item)
