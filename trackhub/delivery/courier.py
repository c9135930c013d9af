"""One target's way through the journal: open, write, move the cursor, close."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress

from filelock import FileLock, Timeout
from msgspec.structs import replace

from trackhub.backends.base import RunInfo
from trackhub.delivery.cursor import Cursor, read_cursor, write_cursor
from trackhub.delivery.sender import Sender
from trackhub.delivery.target import Target
from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import Position, read_chunks
from trackhub.journal.records import Media, Status, Values
from trackhub.support.notices import warn

LANES = {"values": Values, "media": Media}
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
        manifest, cursor = self.folder.read_manifest(), self.cursor
        directory, from_start = self.folder.inside(self.target.name), max(cursor.values, cursor.media) == Position()
        self._run = RunInfo(manifest.id, manifest.name, manifest.created, directory, cursor.state, from_start)
        self.backend.open(self._run)
        if self._run.from_start and not from_start:
            warn(f"{self.target} no longer has this run where it was, so all of it is sent again")
            cursor.values = cursor.media = Position()
        cursor.status, self.is_open = "running", True
        sender = Sender(self.target.name, self.backend, self.folder, cursor)
        self._senders = {"values": sender, "media": sender.second_line()}
        self._loaded = {lane: getattr(cursor, lane) for lane in LANES}
        self._at_open = replace(cursor)
        self._unsettled: deque[tuple[float, Cursor]] = deque()
        self._save(cursor)

    def deliver(self, until: Position) -> Generator[None, None, None]:
        """Send the journal at least as far as `until`, yielding after each step forward."""
        try:
            for lane in LANES:
                yield from self._deliver(lane, until)
        finally:
            self._save_settled()

    def _deliver(self, lane: str, until: Position) -> Iterator[None]:
        sender, is_first = self._senders[lane], lane == "values"
        chunks = read_chunks(self.folder, self._loaded[lane], scalars=is_first)
        while True:
            while sender.calls:
                sender.send_next()
                yield
            if getattr(self.cursor, lane) != self._loaded[lane]:
                setattr(self.cursor, lane, self._loaded[lane])
                self._unsettled.append((time.monotonic() + self.backend.settle_time, replace(self.cursor)))
                if time.monotonic() > self._saved_at + SAVE_INTERVAL:
                    self._save_settled()
            if self._loaded[lane] >= until or not (chunk := next(chunks, None)):
                return
            sender.load([record for record in chunk.records if isinstance(record, LANES[lane])])
            self._loaded[lane] = chunk.end
            if chunk.damaged and is_first:
                self.cursor.rejected += chunk.damaged
                warn(f"{self.folder.path}: {chunk.damaged} damaged line(s) cannot be sent to {self.target.name}")

    @property
    def confirmed(self) -> Cursor:
        """What the tracker is known to have, should delivery stop now."""
        return self._at_open if self.is_open and self.backend.settle_time else self.cursor

    def close(self, status: Status, end_time: float | None) -> None:
        self._run.end_time = end_time
        self._save(self.confirmed)
        try:
            self.backend.close(status)
        except Exception:
            if self.backend.settle_time:  # Nobody knows what arrived, so open it again and send it again.
                self.cursor, self.is_open = self._at_open, False
            raise
        self.cursor.status, self.is_open = status, False
        self._save(self.cursor)

    def _save_settled(self) -> None:
        settled = None
        while self._unsettled and self._unsettled[0][0] <= time.monotonic():
            settled = self._unsettled.popleft()[1]
        if settled:
            self._save(settled)

    def _save(self, cursor: Cursor) -> None:
        self._saved_at = time.monotonic()
        with suppress(OSError):  # A full disk must not stop delivery, and an old cursor only repeats points.
            write_cursor(self.folder, self.target.id, cursor)
