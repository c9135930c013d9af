"""One target's way through the journal: open, write, move the cursor, close."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from filelock import FileLock, Timeout
from msgspec.structs import replace

from trackhub.backends.base import RunInfo
from trackhub.delivery.cursor import Cursor, read_cursor, write_cursor
from trackhub.delivery.sender import Sender
from trackhub.delivery.target import Target
from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import Position, read_chunks
from trackhub.journal.records import Status
from trackhub.notices import warn

SAVE_INTERVAL = 1.0  # Each save syncs the disk.


class Courier:
    """Knows no thread and no retry: whatever method fails may simply be called again."""

    def __init__(self, folder: RunFolder, target: Target, *, restart: bool = False) -> None:
        self.folder, self.target, self.backend = folder, target, target.build()
        self.cursor = read_cursor(folder, target.id)
        self.is_open = False
        self._restart = restart
        folder.inside("delivery").mkdir(exist_ok=True)
        self._lock = FileLock(folder.inside("delivery", f"{target.id}.lock"), thread_local=False)

    def claim(self) -> bool:
        """Become the one who delivers to this target. While another does, `cursor` follows that one's."""
        if self._lock.is_locked:
            return True
        with suppress(Timeout):
            self._lock.acquire(blocking=False)
        self.cursor = read_cursor(self.folder, self.target.id)
        if self._lock.is_locked:
            self.cursor = Cursor(state=self.cursor.state) if self._restart else self.cursor
            self.cursor.target = str(self.target)
        return self._lock.is_locked

    def release(self) -> None:
        self._lock.release()

    def open(self) -> None:
        manifest = self.folder.read_manifest()
        directory = self.folder.inside(self.target.name)
        self._run = RunInfo(manifest.id, manifest.name, manifest.created, directory, self.cursor.state)
        self._sender = Sender(self.target.name, self.backend, self.folder, self.cursor)
        self._opened_at = self._settled = self._loaded = self.cursor.position
        self._unsettled: deque[tuple[float, Position]] = deque()
        try:
            self.backend.open(self._run)
            self.cursor.status = "running"
            self.is_open = True
        finally:
            self._save(self._settled)

    def deliver(self) -> Iterator[None]:
        """Send what the journal has past the cursor, yielding after each step forward."""
        yield from self._send_loaded()
        for records, damaged, end in read_chunks(self.folder, self._loaded):
            self._sender.load(records)
            self._loaded = end
            if damaged:
                self.cursor.rejected += damaged
                warn(f"{self.folder.path}: {damaged} damaged journal line(s) cannot be sent to {self.target.name}")
            yield from self._send_loaded()
            if time.monotonic() > self._saved_at + SAVE_INTERVAL:
                self._save_settled()
            yield
        self._save_settled()

    def _send_loaded(self) -> Iterator[None]:
        while self._sender.calls:
            self._sender.send_next()
            if self._sender.calls:
                yield
        if self._loaded != self.cursor.position:
            self.cursor.position = self._loaded
            self._unsettled.append((time.monotonic() + self.backend.settle_time, self._loaded))

    def _save_settled(self) -> None:
        settled = self._settled
        while self._unsettled and self._unsettled[0][0] <= time.monotonic():
            self._settled = self._unsettled.popleft()[1]
        if self._settled != settled:
            self._save(self._settled)

    @property
    def confirmed(self) -> Position:
        """What the tracker is known to have, should delivery stop now."""
        return self._opened_at if self.is_open and self.backend.settle_time else self.cursor.position

    def close(self, status: Status, end_time: float | None) -> None:
        self._run.end_time = end_time
        self._save(self.confirmed)
        try:
            self.backend.close(status)
        except Exception:
            if self.backend.settle_time:  # Nobody knows what arrived, so open it again and send it again.
                self.cursor.position, self.is_open = self._opened_at, False
            raise
        self.cursor.status, self.is_open = status, False
        self._save(self.cursor.position)

    def _save(self, position: Position) -> None:
        self._saved_at = time.monotonic()
        with suppress(OSError):  # A full disk must not stop delivery, and an old cursor only repeats points.
            write_cursor(self.folder, self.target.id, replace(self.cursor, position=position))
