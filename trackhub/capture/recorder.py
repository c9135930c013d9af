"""The queue between the training thread and the journal, and the thread that empties it."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from trackhub.journal.log import LogWriter
from trackhub.journal.reader import chunk_of
from trackhub.journal.records import End, Entry, Lost, Scalars
from trackhub.journal.writer import FolderInUseError
from trackhub.support.notices import BackgroundThread, WarnOnce, tell
from trackhub.support.waiting import Flag, wait_until

WRITE_INTERVAL = 0.1
SYNC_INTERVAL = 5.0
FOLDER_CHECK_INTERVAL = 1.0
DELETION_WAIT = 0.5  # A new file would make an `rm -r` that is still at work fail.
RECORDS_PER_WRITE = 2_000
CAPACITY = 64_000_000
"""Bytes, roughly, that may wait in the queue; as many again may be in the recorder's hands."""
BACKLOG = 20_000
"""Records that may wait while the disk is writing. More would only fill memory and widen the loss window."""
STALL_WAIT = 2.0
"""A recorder that has not moved for this long is stalled, and nobody waits for it any more."""
RECORD_BYTES = 300
POINT_BYTES = 60


class Deferred(NamedTuple):
    """Records that wait for a device or take a little work, which are left to the recorder's thread."""

    resolve: Callable[[], Sequence[Entry]]
    points: int
    size: int
    """About how many bytes it keeps alive."""
    is_ready: Callable[[], bool] = lambda: True


class Writer(Protocol):
    """What takes the records to the journal."""

    waiting: deque[Entry]

    @property
    def journal(self) -> LogWriter: ...
    @property
    def has_work(self) -> bool: ...
    def write(self, records: Iterable[Entry]) -> None: ...


class Recorder:
    """Writes queued records to the journal, in order, every `WRITE_INTERVAL` seconds.

    Any thread may call the public methods, and none of them touches the disk. Only the recorder's thread uses the
    writer. There is no lock, since a signal may interrupt `put`: the queue is a deque, and a request is a number or an
    object that one side sets and the other reads.
    """

    def __init__(self, writer: Writer, on_rebuilt: Callable[[], None]) -> None:
        self.lost_points = 0
        self.trouble: str | None = None
        """Why the journal cannot be written now, if it cannot."""
        self._writer = writer
        self._journal = writer.journal
        self._on_rebuilt = on_rebuilt

        self._queue: deque[Entry | Deferred] = deque()
        self._queued_bytes = 0
        self._syncs_asked = 0
        self._end: End | None = None
        self._stop_requested = False
        self._wake = Flag()
        self._is_in_exit_hook = not threading.main_thread().is_alive()
        """If so, nothing may come later that would wait for the queue."""

        # Written by the recorder's thread alone.
        self._in_hand: deque[Entry | Deferred] = deque()
        self._resolved: list[Entry] = []
        self._losses_written = 0
        self._syncs_done = self._rounds_done = 0
        self._has_written_end = False
        self._is_dirty = False
        self._moved_at = self._synced_at = self._checked_at = time.monotonic()
        self._warn = WarnOnce()

        self._thread = BackgroundThread("recorder", self._run)
        self._thread.start()

    @property
    def stalled_for(self) -> float:
        """The seconds since the recorder last got anything done, or found nothing to do."""
        return time.monotonic() - self._last_move()

    def put(self, item: Entry | Deferred) -> None:
        """Queue an item. This waits only when logging outruns a disk that is writing."""
        is_crowded = self._queued_bytes > CAPACITY or len(self._queue) > BACKLOG
        if is_crowded and _points_in(item) and not self._make_room():
            self.lost_points += _points_in(item)
            return
        # The recorder resets this sum, so a lost update between threads cannot add up.
        if type(item) is Scalars:
            self._queued_bytes += RECORD_BYTES + POINT_BYTES * len(item.values)
        else:
            self._queued_bytes += _size_of(item)
        self._queue.append(item)
        if self._is_in_exit_hook and threading.current_thread() is threading.main_thread():
            self.flush(STALL_WAIT)

    def hurry(self) -> None:
        """Have what is queued written now, and do not wait for that."""
        self._wake.set()

    def flush(self, timeout: float) -> bool:
        """Write and sync what is queued, and return whether that worked."""
        self._syncs_asked += 1
        ticket = self._syncs_asked
        self._wait_until(lambda: self._syncs_done >= ticket or not self._thread.is_alive(), timeout)
        return self._syncs_done >= ticket and self.trouble is None

    def settle(self, timeout: float) -> None:
        """Wait until what is queued has been written, though not synced, unless the disk is known to be in trouble."""
        goal = self._rounds_done + 2  # The round under way may have taken the queue before the last item.

        def is_done() -> bool:
            self._wake.set()
            return self._rounds_done >= goal or self.trouble is not None or not self._thread.is_alive()

        wait_until(is_done, timeout - self.stalled_for, self._last_move)

    def close(self, end: End, timeout: float) -> bool:
        """Write the rest and `end`, trying for `timeout` seconds after the last progress. Prints what is lost."""
        self._end = end
        try:
            self._wait_until(lambda: not self._thread.is_alive(), timeout)
        finally:
            self._stop_requested = True
            self._wake.set()
            is_whole = self._report_losses()
        if self.trouble is not None:  # A full disk still answers, so the lock is let go in a moment.
            self._thread.join(WRITE_INTERVAL)
        return is_whole

    def _make_room(self) -> bool:
        def has_room() -> bool:
            return self._queued_bytes <= CAPACITY and len(self._queue) <= BACKLOG

        def is_hopeless() -> bool:
            return self.trouble is not None or self.stalled_for > STALL_WAIT

        if not is_hopeless():
            self._wait_until(lambda: has_room() or is_hopeless(), STALL_WAIT)
        if self._queued_bytes > CAPACITY and is_hopeless():
            self._note_trouble(f"nothing could be written for {STALL_WAIT:g} s")
            return False
        return True

    def _wait_until(self, is_done: Callable[[], bool], timeout: float) -> None:
        self._wake.set()
        wait_until(is_done, timeout, self._last_move)

    def _last_move(self) -> float:
        return max(self._moved_at, self._journal.written_at)

    def _report_losses(self) -> bool:
        unwritten = self._journal.unwritten
        decoded = chunk_of((self._journal.begun + unwritten).splitlines())
        waiting: list[Entry | Deferred] = [*self._queue.copy(), *self._in_hand.copy(), *self._resolved]
        waiting += self._writer.waiting.copy()
        lost = self.lost_points + sum(map(_points_in, [*waiting, *decoded.records]))
        has_status = self._has_written_end and not unwritten and not waiting
        missing = [] if has_status else ["the run's status"]
        if lost:
            missing.append(f"{lost:,} points")
        if missing:
            cause = self.trouble or ("" if has_status else "interrupted, or the disk does not answer")
            reason = f" ({cause})" if cause else ""
            tell(f"{' and '.join(missing)} could not be kept in {self._journal.folder.path}{reason}.")
        return not missing

    def _run(self) -> None:
        while not self._stop_requested:
            self._wake.wait(WRITE_INTERVAL)
            self._wake.clear()
            end, ticket = self._end, self._syncs_asked
            try:
                self._write_out(end, is_asked=end is not None or ticket != self._syncs_done)
            except (OSError, ValueError, FolderInUseError) as error:
                self._note_trouble(str(error))
            else:
                self._note_success()
                if end is not None:
                    break
            finally:
                self._syncs_done = ticket
                self._rounds_done += 1
        self._journal.close()

    def _write_out(self, end: End | None, *, is_asked: bool) -> None:
        if is_asked or self.trouble or time.monotonic() > self._checked_at + FOLDER_CHECK_INTERVAL:
            self._check_folder()
        self._resolve_in_hand()  # What a failed write left; until that is out, the queue fills and then drops.
        if not self._has_written_end:
            self._queued_bytes = 0
            self._in_hand.extend([self._queue.popleft() for _ in range(len(self._queue))])
            self._resolve_in_hand()
            self._add_losses_and_end(end)
            self._write()
        if is_asked or (self._is_dirty and time.monotonic() > self._synced_at + SYNC_INTERVAL):
            self._journal.sync()
            self._is_dirty = False
            self._synced_at = time.monotonic()

    def _check_folder(self) -> None:
        self._checked_at = time.monotonic()
        if self._journal.check_folder():
            return
        time.sleep(DELETION_WAIT)
        old_path = self._journal.folder.path
        lost_blobs = self._journal.rebuild()
        self.lost_points += lost_blobs
        self._warn(
            f"{old_path} was deleted or moved while the run was live. The journal is back in "
            f"{self._journal.folder.path}, and the run goes on there; deleted images and files are gone."
        )
        self._on_rebuilt()

    def _add_losses_and_end(self, end: End | None) -> None:
        new_losses = self.lost_points - self._losses_written
        if new_losses:
            self._losses_written += new_losses
            self._resolved.append(Lost(time.time(), new_losses))
        if end is not None:
            self._resolved.append(end)
            self._has_written_end = True

    def _resolve_in_hand(self) -> None:
        self._write()
        while self._in_hand:
            item = self._in_hand[0]
            if isinstance(item, Deferred):
                records = self._resolve(item)  # This may write, and so replace the list below.
                self._resolved += records
            else:
                self._resolved.append(item)
            self._in_hand.popleft()
            if len(self._resolved) >= RECORDS_PER_WRITE:
                self._write()

    def _resolve(self, item: Deferred) -> Sequence[Entry]:
        try:
            is_ready = item.is_ready()
        except RuntimeError:  # A failed device says so again in `resolve`.
            is_ready = False
        if not is_ready:
            self._write()  # A hung device must not hold back the records before it.
        try:
            return item.resolve()
        except Exception as error:
            self.lost_points += item.points
            self._warn(f"a record could not be kept: {error}", type(error).__name__)
            return []
        finally:
            self._moved_at = time.monotonic()

    def _write(self) -> None:
        if not (self._resolved or self._writer.has_work):
            return
        records, self._resolved = self._resolved, []
        self._is_dirty = True
        self._writer.write(records)
        self._moved_at = time.monotonic()

    def _note_success(self) -> None:
        self._moved_at = time.monotonic()
        if self.trouble is not None:
            self.trouble = None
            self._warn(f"{self._journal.folder.path} can be written again; {self.lost_points:,} points were dropped.")

    def _note_trouble(self, cause: str) -> None:
        if self.trouble is None:
            self.trouble = cause
            self._warn(
                f"{self._journal.folder.path} cannot be written ({cause}). Training goes on: points wait in memory, "
                "and those that do not fit are dropped and counted. For another disk, set run_dir."
            )


def _size_of(item: Entry | Deferred) -> int:
    return item.size if isinstance(item, Deferred) else RECORD_BYTES + POINT_BYTES * item._points


def _points_in(item: Entry | Deferred) -> int:
    return item.points if isinstance(item, Deferred) else item._points
