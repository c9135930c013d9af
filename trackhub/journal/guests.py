"""A guest's side of the journal: where the owner stands, and a log of its own.

Every guest's log belongs to one of the owner's attempts, and each of its records bears the number that the owner had
reached. So a resume needs to know nothing of guests.
"""

import os
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import FORMAT, PLACE_NOTE, GuestLog, Manifest, OwnersPlace, Role, RunFolder, attempt_key
from trackhub.journal.lineage import LAST_SEQ
from trackhub.journal.lock import TAKEOVER_SECONDS, Lock
from trackhub.journal.log import LogWriter, put_back
from trackhub.journal.moving import runs_set_aside
from trackhub.journal.reader import chunk_of
from trackhub.journal.records import Entry, Start
from trackhub.support.waiting import wait_until

OWNERS_TURN = 2.0
"""A live owner makes a deleted folder again within this time."""
_LONGEST_START = 1000


def owners_place(folder: RunFolder) -> OwnersPlace:
    """Return the latest attempt, and where it last went back."""
    with suppress(FileNotFoundError, *UNREADABLE):
        return msgspec.json.decode(folder.inside(PLACE_NOTE).read_bytes(), type=OwnersPlace)
    return OwnersPlace([attempt_key("", 0), *_attempt_keys(folder)][-1], LAST_SEQ - 1)


def _attempt_keys(folder: RunFolder) -> list[str]:
    keys: list[str] = []
    for number in folder.segments():
        with folder.open_segment(number) as file:
            first = chunk_of([file.readline(_LONGEST_START)]).lines
        keys += [attempt_key(record.id, number) for record in first if type(record) is Start]
    return keys


class GuestLogWriter(LogWriter):
    """Appends to a guest's log. It takes no lock, and touches no file before it is used.

    With `attempt`, the log belongs to that one, wherever its run was set aside to. Without, it follows the folder's
    latest attempt, with a new log for each. If the folder holds no run, one is made with `run_id` and `name`.
    """

    def __init__(self, folder: RunFolder, role: Role, run_id: str, name: str, attempt: str | None = None) -> None:
        super().__init__(folder)
        self.log: GuestLog | None = None
        self._role = role
        self._manifest = Manifest(FORMAT, run_id, name, time.time(), [])
        self._attempt = attempt
        self._path = folder.path

    @property
    def ends(self) -> dict[str, int]:
        """The end of the last whole record, by the name of the log."""
        return {self.log.name: self._size} if self.log and self._size else {}

    @property
    def attempt_key(self) -> str:
        if self._attempt is None:
            return owners_place(self.folder).attempt
        if owners_place(self.folder).attempt != self._attempt:
            homes = [RunFolder(self._path), *runs_set_aside(RunFolder(self._path))]
            self.folder.path = next((home.path for home in homes if self._attempt in _attempt_keys(home)), self._path)
        return self._attempt

    def follow(self, attempt: str) -> None:
        """Have the next records go to a log of this attempt."""
        if self.log is not None:
            self.append([])
            if self.log.attempt == attempt:
                return
            self.sync()
        self._make_run()
        home = self.folder.inside("journal", attempt)
        home.mkdir(exist_ok=True)
        log = GuestLog(attempt, f"{len(os.listdir(home)) + 1:06d}-{uuid.uuid4().hex[:8]}", self._role)
        file = self.folder.inside(log.name).open("x+b", buffering=0)
        self.close()
        self._file, self._size, self.log = file, 0, log

    def append(self, records: Sequence[Entry]) -> None:
        if self.log is not None:
            super().append(records)

    def sync(self) -> None:
        if self.log is not None:
            super().sync()

    def check_folder(self) -> bool:
        return self.log is None or os.fstat(self._file.fileno()).st_nlink > 0

    def rebuild(self) -> int:
        assert self.log is not None
        wait_until(self.folder.is_run, OWNERS_TURN)
        self._make_run()
        self.folder.inside("journal", self.log.attempt).mkdir(exist_ok=True)
        self._file = put_back(self._file, self.folder.inside(self.log.name))
        return self._forget_lost_blobs()

    def close(self) -> None:
        if self.log is not None:
            with suppress(OSError):
                self._file.close()

    def _make_run(self) -> None:
        """Make the run if its owner has yet to come. The owner's lock is held for a moment, so that only one does."""
        self.folder.inside("journal").mkdir(parents=True, exist_ok=True)
        lock = Lock(self.folder.inside("writer.lock"))
        if not wait_until(lambda: self.folder.is_run() or lock.try_acquire(), TAKEOVER_SECONDS + 1):
            raise TimeoutError(f"another logger holds {self.folder.path}, and has made no run there")
        try:
            if not self.folder.is_run():
                self.folder.create(self._manifest)
        finally:
            lock.release()
        self.folder.read_manifest()  # One of a later format is refused.
