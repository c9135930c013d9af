"""Feeding a run's journal to one target: claim, open, send, move the cursor, close."""

import copy
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple, get_args

from msgspec.structs import replace

from trackhub.backends.base import RunInfo
from trackhub.backends.errors import UnavailableError
from trackhub.backends.identity import give_back
from trackhub.backends.private_names import check_private_names
from trackhub.delivery.call_queue import CallQueue
from trackhub.delivery.caller import BackendCaller
from trackhub.delivery.cursor import Cursor, CursorStore
from trackhub.delivery.shown import shown_records
from trackhub.delivery.sweep_names import sweep_folders
from trackhub.delivery.target import Target
from trackhub.journal.folder import GuestLog, Manifest, RunFolder
from trackhub.journal.labels import first_labels, read_labels
from trackhub.journal.lock import Lock
from trackhub.journal.reader import Chunk, Position, chunk_of, end_position, read_chunks
from trackhub.journal.records import Failure, Labels, Lane, Status
from trackhub.runs.overview_reader import OverviewReader
from trackhub.support.notices import WarnOnce, warn

SAVE_INTERVAL = 1.0  # Each save syncs the disk.
LONGEST_MEDIA_TURN = 2.0
"""After uploading for this long, newer curves get a turn."""


class SyncOptions(NamedTuple):
    """How a run is delivered from outside its logger: all again, or after asking whether the tracker still has it."""

    restart: bool = False
    verify: bool = False


class JournalFeed:
    """Reads a journal from one target's cursor on, queues the records for its backend, and moves the cursor.

    It knows no thread and no pause: a method that fails may simply be called again.

    One thread calls the methods, except for `let_go`. Others may read its public attributes.
    """

    def __init__(self, folder: RunFolder, run_id: str, target: Target, sync: SyncOptions | None = None) -> None:
        self.folder = folder
        self.target = target
        self.backend = target.build()
        self.cursor = Cursor()
        self.is_open = False
        self.values_tried = Position()
        """While it is open: how far each value was sent, skipped, or set aside after failing."""
        self._run_id = run_id
        self._sync = sync
        self._must_verify = self.backend._always_verify or (sync is not None and sync.verify)
        self._lock: Lock | None = None
        self._has_let_go = False
        self._has_own_files = False
        self._is_sent_again = False
        self._queues: dict[Lane, CallQueue] = {}
        self._overviews = OverviewReader(folder)
        self._warn = WarnOnce()

    def claim(self) -> bool:
        """Become the one who delivers to this target. While another does, `cursor` follows that one's."""
        self._read_manifest()
        if self._lock is not None and self._lock.is_held:
            return self._lock.is_in_place() or self._claim_rebuilt_folder()
        is_ours = self._try_lock()
        self.cursor = self._store.read(self._cursor_id)
        if is_ours:
            if self.cursor == Cursor():
                self.cursor.folders = sweep_folders(self.folder.path)
            if self._sync is not None and self._sync.restart:
                self.cursor = self.cursor.restarted()
            self.cursor.target = str(self.target)
        return is_ours

    def let_go(self) -> None:
        """Release the target for good, even while a call on the backend hangs. The cursor is not saved again."""
        self._has_let_go = True
        if self._lock is not None:
            self._lock.release()

    @property
    def is_unconfirmed(self) -> bool:
        """Whether the user wanted the tracker asked for the run, and it has given no answer."""
        return self._must_verify and self._sync is not None and self._sync.verify

    def verify(self) -> None:
        """Ask the tracker whether it still has the run, if that is wanted and not yet done. If not, start over."""
        if self._must_verify and not self._is_at_start:
            check_private_names(self.backend._private_names)
            try:
                with self.backend._around_call(opening=True):
                    has_run = self.backend.has_run(self._run_info())
                if not has_run:
                    self._start_over()
            except NotImplementedError:
                warn(
                    f"{self.target} cannot be asked whether it still has the run, so only the run folder's notes say so"
                )
        self._must_verify = False

    def open(self) -> RunInfo:
        """Open the backend, and return the run as the backend has left it."""
        self._before_open = copy.deepcopy(self.cursor)
        self._run = self._run_info()
        directory = self._run.directory
        check_private_names(self.backend._private_names)
        with self.backend._around_call(opening=True):
            self.backend.open(self._run)
        if self._run.from_start and not self._is_at_start:
            self._start_over()
        cursor = self.cursor
        if self._store.home is not self.folder and directory.exists():
            warn(f"{self.folder.path} is read-only, so the files of {self.target.name} go to {directory}")
        cursor.status = "running"
        self._start_queues()
        self._at_open = replace(cursor)
        self._unsettled: deque[tuple[float, Cursor]] = deque()
        self._has_own_files = directory.exists()
        self.is_open = True
        self._save(cursor)
        return self._run

    def owes_labels(self) -> bool:
        manifest = self._read_manifest()
        return self.cursor.owes_labels(read_labels(self.folder, manifest), manifest)

    def deliver(self, until: Position) -> Generator[bool, None, None]:
        """Send the journal as far as `until`. After each call, yields whether it was a step forward."""
        if self._is_sent_again:
            self._is_sent_again = False
            warn(f"{self.target} no longer has this run where it was, so all of it is sent again")
        try:
            self._queues["values"].begin_round()
            yield from self._deliver("values", until)
            self._queues["media"].begin_round()
            values_due = time.monotonic() + LONGEST_MEDIA_TURN
            for has_moved in self._deliver("media", until):
                yield has_moved
                if time.monotonic() > values_due:
                    yield from self._deliver("values", end_position(self.folder, until))
                    values_due = time.monotonic() + LONGEST_MEDIA_TURN
        finally:
            self._save_settled()
        for queue in self._queues.values():
            if queue.first_set_aside is not None and queue.error:
                raise queue.error

    @property
    def confirmed(self) -> Cursor:
        """What the tracker is known to have, should delivery stop now."""
        return self._at_open if self.is_open and self.backend.settle_time else self.cursor

    def close(self, status: Status, end_time: float | None, failure: Failure | None = None) -> None:
        self._run.end_time = end_time
        self._run.failure = failure and failure._shared()
        self._save(self.confirmed)
        try:
            with self.backend._around_call():
                self.backend.close(status)
        except Exception:
            if self.backend.settle_time:  # Nobody knows what arrived, so open it again and send it again.
                self.cursor, self.is_open = self._at_open, False
            raise
        self.cursor.status = status
        self.is_open = False
        self._save(self.cursor)

    @property
    def is_borrowed(self) -> bool:
        """Whether the tracker's run is one that the user has provided, and has nothing of this run yet."""
        return self.backend._has_users_run and self._is_at_start

    def withdraw(self) -> None:
        """Close the backend, and leave the cursor as it was before `open`."""
        with self.backend._around_call():
            self.backend.close("running")
        self.is_open = False
        give_back(self._run_id, self.backend._id_variable)
        self.cursor = self._before_open
        self._save(self.cursor)
        if self._is_at_start:
            self._store.delete(self._cursor_id)

    def _read_manifest(self) -> Manifest:
        manifest = self.folder.read_manifest() if self.folder.is_run() else None
        if manifest is None or manifest.id != self._run_id:
            raise FolderGoneError(f"the run is no longer in {self.folder.path}")
        return manifest

    def _run_info(self) -> RunInfo:
        manifest = self._read_manifest()
        labels = self._as_shown(read_labels(self.folder, manifest))
        directory = self._store.home.inside(self.target.name)
        run = RunInfo(manifest.id, labels.name, manifest.created, directory, self.cursor.state, self._is_at_start)
        run.labels = labels
        run.path = self.folder.path
        run.is_replay = self._sync is not None
        run._repeats_from = self.cursor.values if self.cursor.status == "running" else None
        run._guests_sent = lambda: self.cursor.values.guests
        return run

    @property
    def _is_at_start(self) -> bool:
        return self.cursor.values == self.cursor.media == Position()

    def _as_shown(self, labels: Labels) -> Labels:
        """Return the labels with a name that tells apart the runs of a nested sweep."""
        is_folders_name = labels.name == self.folder.path.name
        return replace(labels, name=self.cursor.folders + labels.name) if is_folders_name else labels

    def _start_over(self) -> None:
        self._is_sent_again = True
        self.cursor = self.cursor.restarted()

    def _try_lock(self) -> bool:
        self._store = CursorStore(self.folder, self._run_id)
        self._cursor_id = self.target.id_among(self._store.read_all())
        path = self._store.home.inside("delivery", f"{self._cursor_id}.lock")
        path.parent.mkdir(parents=True, exist_ok=True)
        if self._lock is None or self._lock.path != path:
            self._lock = Lock(path)
        return not self._has_let_go and self._lock.try_acquire()

    def _claim_rebuilt_folder(self) -> bool:
        """The lock went with the folder, and so did the cursor's file and whatever the backend kept there."""
        assert self._lock is not None
        self._lock.release()
        is_ours = self._try_lock()
        if self.is_open and (self._has_own_files or not is_ours):
            with suppress(Exception), self.backend._around_call():
                self.backend.close("running")
            self.is_open = False
            self.cursor = self.cursor.restarted()
        if is_ours:
            self._save(self.confirmed)
        return is_ours

    def _start_queues(self) -> None:
        caller = BackendCaller(self.target.name, self.backend, self.folder)
        self._queues = {}
        self._loaded: dict[Lane, Position] = {}
        self._loaded_labels: Labels | None = self.cursor.labels
        for lane in get_args(Lane):
            self._queues[lane] = CallQueue(caller, self.cursor)
            self._loaded[lane] = getattr(self.cursor, lane)
            held = chunk_of(line.encode() for line in self.cursor.held.get(lane, []))
            held.end = self._loaded[lane]
            self._load(lane, held)
        self.values_tried = self.cursor.values

    def _deliver(self, lane: Lane, until: Position) -> Iterator[bool]:
        queue = self._queues[lane]
        chunks = read_chunks(self.folder, self._loaded[lane], until, scalars=lane == "values")
        read_overview = cache(self._overviews.read)
        if lane == Labels._lane and not queue.has_calls:
            self._load_labels(lane)
        while True:
            while queue.has_calls:
                yield queue.send_next()
            self._move_cursor(lane)
            chunk = next(chunks, None)
            if chunk is None:
                return
            if isinstance(chunk.log, GuestLog):
                chunk.lines = shown_records(chunk, read_overview())
            self._load(lane, chunk)

    def _load_labels(self, lane: Lane) -> None:
        manifest = self._read_manifest()
        labels = read_labels(self.folder, manifest)
        if labels != (self._loaded_labels or first_labels(manifest)):
            self._loaded_labels = labels
            self._queues[lane].load([self._as_shown(labels)], self._loaded[lane])

    def _load(self, lane: Lane, chunk: Chunk) -> None:
        self._queues[lane].load([record for record in chunk.records if record._lane == lane], self._loaded[lane])
        self._loaded[lane] = chunk.end
        if lane != "values":
            return
        if chunk.damaged:
            self.cursor.rejected += chunk.damaged
            self._warn(f"{self.folder.path} has damaged lines, which cannot be sent to {self.target.name}")
        if chunk.unknown:
            self.cursor.rejected += len(chunk.unknown)
            self._warn(f"{self.folder.path} has lines that only a later trackhub can send: upgrade first")

    def _move_cursor(self, lane: Lane) -> None:
        """Note that the lane's queue has tried all that it was given."""
        cursor, before = self.cursor, replace(self.cursor)
        position = self._queues[lane].first_set_aside
        if position is None:
            position = self._loaded[lane]
            cursor.held = {other: lines for other, lines in cursor.held.items() if other != lane}
            if lane == Labels._lane:
                cursor.labels = self._loaded_labels
        if lane == "values":
            self.values_tried = self._loaded[lane]
        setattr(cursor, lane, position)  # Last, since other threads take it for the sign that all is done.
        if cursor != before:
            self._unsettled.append((time.monotonic() + self.backend.settle_time, replace(cursor)))
            if time.monotonic() > self._saved_at + SAVE_INTERVAL:
                self._save_settled()

    def _save_settled(self) -> None:
        settled = None
        while self._unsettled and self._unsettled[0][0] <= time.monotonic():
            _, settled = self._unsettled.popleft()
        if settled is not None:
            self._save(settled)

    def _save(self, cursor: Cursor) -> None:
        self._saved_at = time.monotonic()
        if self._has_let_go or self._lock is None or not self._lock.is_in_place():
            return
        with suppress(OSError):  # A full disk must not stop delivery, and an old cursor only repeats points.
            self._store.write(self._cursor_id, cursor)


class FolderGoneError(UnavailableError):
    """The run folder was deleted or moved. A live logger makes it again."""
