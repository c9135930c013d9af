"""A run's copy on this machine: what is known of the bucket, and fetching what the copy lacks."""

import hashlib
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import RunFolder
from trackhub.journal.lock import Lock, is_locked
from trackhub.journal.reader import Position
from trackhub.mirror.blobs import Blobs
from trackhub.mirror.bucket import Bucket
from trackhub.mirror.files import LONGEST_FIRST_LINE, Files, key_of
from trackhub.mirror.holes import open_filling
from trackhub.mirror.pieces import WRITER_LOCK, Extent, Head, inflated
from trackhub.mirror.pulling import write_file
from trackhub.mirror.remote import Remote, look
from trackhub.support.urls import copies_folder, named

INTERVAL = 9.0
"""The seconds between a writer's pieces. With a listing after each, that is under 15 requests a minute."""
LEASE = 20.0
"""An owner that has been silent for this long may be replaced."""
TURN_WAIT = 60.0
STATES = ".states"


class State(msgspec.Struct):
    """What a machine knows of one run in a bucket. It lies outside the run folder, so that it outlives that."""

    url: str
    id: str
    remote: Remote = msgspec.field(default_factory=Remote)
    own: Head | None = None
    """The head of this copy's own chain, which the owner deletes once it has taken it over."""
    base: tuple[str, int] = ("", 0)
    """The writer and the number of the owner's head that the folders are in line with."""
    is_applied: bool = False
    """Whether the folders have all that the heads say."""
    notes: dict[tuple[str, str], int] = {}
    """The checksum that each small file had when the folder and the bucket last agreed on it."""
    overviews: dict[str, Extent] = {}
    """The one that each run's folder was last given."""

    @property
    def owns(self) -> bool:
        """Whether the run's last owner was on this machine."""
        return self.remote.owner.index.writer == self.id


class Copy:
    """A run in a bucket and those set aside from it, in the folder `home` and beside it.

    Any thread of any process may call the methods. Only one that has its `turn` may `store`.
    """

    def __init__(self, home: Path) -> None:
        self.home = home
        self.bucket = Bucket(named(home))
        self.state_folder = copies_folder() / STATES / hashlib.sha256(os.fsencode(self.bucket.url)).hexdigest()[:24]
        self.blobs = Blobs(self.bucket, home, self.state_folder, lambda: (self.state.remote, self.state.id))
        self._cached: tuple[object, State] = None, State(self.bucket.url, uuid.uuid4().hex[:16])

    @property
    def state(self) -> State:
        """The latest that any process has stored."""
        with suppress(OSError, *UNREADABLE), (self.state_folder / "state").open("rb") as file:
            status = os.fstat(file.fileno())
            stamp = status.st_ino, status.st_mtime_ns, status.st_size
            if stamp != self._cached[0]:
                self._cached = stamp, msgspec.msgpack.decode(file.read(), type=State)
        return self._cached[1]

    def store(self, **changes: object) -> None:
        """Change some fields of the state."""
        state = msgspec.structs.replace(self.state, **changes)
        write_file(self.state_folder / "state", msgspec.msgpack.encode(state))
        self._cached = None, state

    @contextmanager
    def turn(self, wait: float = TURN_WAIT) -> Iterator[None]:
        """Keep every other thread and process of this machine from writing pieces, and from changing the state."""
        copies_folder().mkdir(0o700, parents=True, exist_ok=True)
        self.state_folder.mkdir(parents=True, exist_ok=True)
        lock = Lock(self.state_folder / "state.lock")
        if not lock.acquire(wait):
            raise ConnectionError(f"{self.bucket.url} has kept another process waiting for {wait:g} s")
        try:
            yield
        finally:
            lock.release()

    @property
    def has_local_owner(self) -> bool:
        return is_locked(self.home / "writer.lock")

    def is_held_elsewhere(self, folder: RunFolder, lock: str) -> bool:
        """Return whether a live process on another machine held one of a folder's locks at the last look."""
        state, name = self.state, f"{folder.path.name.removeprefix(self.home.name)}/{lock}"
        indexes = [state.remote.owner.index] if name == WRITER_LOCK else state.remote.indexes
        return any(
            name in index.locks and index.writer != state.id and state.remote.is_live(index) for index in indexes
        )

    @property
    def is_due(self) -> bool:
        """Whether it is time for the next exchange."""
        try:
            waited = abs(time.time() - (self.state_folder / "tried").stat().st_mtime)
        except FileNotFoundError:
            return True
        return waited >= (INTERVAL / 10 if self.is_hurried else INTERVAL)

    @property
    def is_hurried(self) -> bool:
        return (self.state_folder / "hurry").exists()

    def hurry(self) -> None:
        """Have the next exchange made soon, by whichever process makes them."""
        with suppress(OSError):
            (self.state_folder / "hurry").touch()

    def note_try(self) -> None:
        """Say that an exchange begins."""
        (self.state_folder / "hurry").unlink(missing_ok=True)
        (self.state_folder / "tried").touch()
        os.utime(self.state_folder / "tried", (time.time(), time.time()))  # A file server has a clock of its own.

    def unsent_bytes(self, files: Files) -> dict[str, int]:
        """Return how much the bucket lacks of each log that it does not have whole, by the log's key."""
        sent = self.state.remote.logs()
        lacking = {key: log.size - (sent[key].size if key in sent else 0) for key, log in files.logs.items()}
        return {key: size for key, size in lacking.items() if size > 0}

    def sent_part(self, folder: RunFolder, end: Position) -> Position:
        """Return how far the bucket has a journal, up to `end`. An owner that may have been replaced gets nothing."""
        state = self.state
        is_out_of_touch = time.time() > state.remote.seen_at + max(LEASE, 2 * INTERVAL)
        if is_out_of_touch or (self.has_local_owner and not state.owns):
            return Position()

        def size_of(key: str) -> int:
            return max((extent.end for extent in state.remote.extents_of(key)), default=0)

        offset = 0
        if end.offset:
            with folder.open_segment(end.segment) as file:
                offset = min(end.offset, size_of(key_of("journal/", file.readline(LONGEST_FIRST_LINE))))
        guests = {name: min(size, size_of(name)) for name, size in end.guests.items()}
        return Position(end.segment, offset, {name: size for name, size in guests.items() if size})

    def open_log(self, path: Path, name: str) -> BinaryIO:
        """Open a log, so that reading fetches the parts that this machine lacks."""
        return open_filling(path, name, self._fetch)

    def overviews_of(self, run: str) -> Iterator[bytes]:
        """Yield the overviews that the bucket has of a run, the latest first."""
        for extent in reversed(self.state.remote.owner.index.overviews.get(run, [])):
            with suppress(FileNotFoundError):
                yield inflated(self.bucket.get(extent.piece, extent.start, extent.start + extent.size))

    def _fetch(self, key: str, start: int, end: int) -> bytes:
        def fetch_from(remote: Remote) -> bytes:
            for extent in remote.extents_of(key):
                if extent.offset <= start < extent.end:
                    first, size = extent.start + start - extent.offset, min(end, extent.end) - start
                    return self.bucket.get(extent.piece, first, first + size)[:size]
            return b""

        try:
            return fetch_from(self.state.remote)
        except FileNotFoundError:  # A later piece may have replaced that one.
            return fetch_from(look(self.bucket, self.state.remote)[0])


@cache
def copy_at(home: Path) -> Copy:
    """Return this process's one object for a copy."""
    return Copy(home)
