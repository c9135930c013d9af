"""Feeding a run's journal to one target: claim, open, send, move the cursor, close."""

import copy
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from trackhub.backends.base import RunInfo
from trackhub.backends.errors import MediaLostError, RejectedError, UnavailableError
from trackhub.backends.identity import decide_users_run, give_back, is_users, recall_users_run
from trackhub.backends.private_names import check_private_names
from trackhub.delivery import successors
from trackhub.delivery.caller import BackendCaller
from trackhub.delivery.cursor import Cursor, CursorStore
from trackhub.delivery.shown import RunView
from trackhub.delivery.sweep_names import sweep_folders
from trackhub.delivery.target import Target
from trackhub.delivery.transfer import CannotCorrectError, Transfer
from trackhub.journal.folder import Manifest, RunFolder
from trackhub.journal.labels import first_labels, read_labels
from trackhub.journal.lock import Lock
from trackhub.journal.reader import Position, end_position
from trackhub.journal.records import Failure, Labels, Status
from trackhub.mirror.files import LOCAL_SUFFIX
from trackhub.support.notices import WarnOnce, warn

SAVE_INTERVAL = 1.0  # Each save syncs the disk.
UNKNOWN_LABELS = Labels(0, "")


class SyncOptions(NamedTuple):
    """How a run is delivered from outside its logger: all again, or after asking whether the tracker still has it."""

    restart: bool = False
    verify: bool = False


class JournalFeed:
    """Holds a target's lock and cursor, and opens, replaces and closes the tracker's run that a `Transfer` sends to.

    It knows no thread and no pause: a method that fails may simply be called again.

    One thread calls the methods, except for `let_go`. Others may read its public attributes.
    """

    def __init__(
        self,
        folder: RunFolder,
        run_id: str,
        target: Target,
        sync: SyncOptions | None = None,
        on_open: Callable[[RunInfo], None] = lambda run: None,
    ) -> None:
        self.folder = folder
        self.target = target
        self.backend = target.build()
        self.cursor = Cursor()
        self.is_open = False
        self._run_id = run_id
        self._sync = sync
        self._must_verify = self.backend._always_verify or (sync is not None and sync.verify)
        self._lock: Lock | None = None
        self._has_let_go = False
        self._has_own_files = False
        self._is_sent_again = False
        self._is_closing = False
        self._status: Status | None = None
        self._warn_of_names = WarnOnce(repeat=False)  # A successor renames the same keys.
        self._view = RunView(folder)
        self._on_open = on_open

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
        if not self._has_let_go and self.is_open and self._caller.upload:
            with suppress(Exception):
                self.backend._give_up()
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

    def open(self) -> None:
        """Open the backend."""
        self._before_open = copy.deepcopy(self.cursor)
        self._run = self._run_info()
        directory = self._run.directory
        check_private_names(self.backend._private_names)
        with self.backend._around_call(opening=True):
            decide_users_run(self.backend, self._run)
            if self.cursor.state.get("declined_id") != self._before_open.state.get("declined_id"):
                self._save(self.cursor)  # Should the tracker be down, `sync` must know this.
            self.backend.open(self._run)
        if self._run.from_start and not self._is_at_start:
            self._start_over()
        cursor = self.cursor
        if self._store.home is not self.folder and directory.exists():
            warn(f"{self.folder.path} is read-only, so the files of {self.target.name} go to {directory}")
        if cursor.is_sending or (cursor.is_sending is None and cursor.status == "running" and not self._is_at_start):
            cursor.unsure_to = end_position(self.folder)
        was_cut_in_history = bool(cursor.is_sending) and cursor.correction is not None
        self._run.may_repeat = was_cut_in_history or not cursor.values.reaches(cursor.unsure_to)
        cursor.status = "running"
        if cursor.correction is not None and not cursor.correction.is_whole:  # Nobody knows how far it got.
            cursor.correction = replace(cursor.correction, end=cursor.values, is_taken_back=False)
            cursor.history = Position()
        cursor.is_sending, cursor.keeps_files = True, self.backend.keeps_files
        cursor.confirms_late = bool(self.backend.settle_time)
        self._caller = BackendCaller(self.target.name, self.backend, self.folder, self._warn_of_names)
        self._transfer = Transfer(self, self._view, self._caller, cursor, self._run)
        self._at_open = self._settled = replace(cursor)
        self._unsettled: deque[tuple[float, Cursor]] = deque()
        self._has_own_files = directory.exists()
        self.is_open = True
        self._save(cursor, is_urgent=True)
        self._on_open(self._run)

    def owes_labels(self) -> bool:
        manifest = self._read_manifest()
        return self.cursor.owes_labels(read_labels(self.folder, manifest), manifest)

    def deliver(self, until: Position, status: Status | None = None) -> Generator[bool, None, None]:
        """Send the journal as far as `until`. After each call, yields whether it was a step forward.

        `status` is the run's, if delivery is about to end.
        """
        if self._is_sent_again:
            self._is_sent_again = False
            warn(f"{self.target} no longer has this run where it was, so all of it is sent again")
        self._status = status
        try:
            while True:
                with suppress(CannotCorrectError):
                    yield from self._transfer.deliver(until, status)
                    return
                step = self.cursor.correction.step if self.cursor.correction else None
                (self._tag_as_mixed if is_users(self._run) else self._replace_run)(step)
                yield True
        finally:
            self._save_settled()

    @property
    def upload_progress(self) -> object:
        """Changes while a file is on its way."""
        if not self.is_open:
            return None
        upload, counter = self._caller.upload, self._caller.counter
        return upload and upload.progress(), counter and (upload or self._is_closing) and counter.progress()

    @property
    def values_tried(self) -> Position:
        """How far each value was sent, skipped, or set aside after failing. Nothing counts during a correction."""
        return self._transfer.values_tried if self.is_open and self.cursor.correction is None else Position()

    @property
    def confirmed(self) -> Cursor:
        """What the tracker is known to have, should delivery stop now."""
        if not (self.is_open and self.cursor.confirms_late):
            return self.cursor
        return self._at_open if self.backend.settle_time else self._settled

    def close(self, status: Status, end_time: float | None, failure: Failure | None = None) -> None:
        self._run.end_time = end_time
        self._run.failure = failure and failure._shared()
        self._save(self.confirmed)
        self._is_closing = True
        try:
            with self.backend._around_call():
                self.backend.close(status)
        except MediaLostError:
            self.cursor.media, self.cursor.labels, self.is_open = self._at_open.media, self._at_open.labels, False
            self._save(self.cursor)
            raise
        except Exception:
            if self.backend.settle_time:  # Nobody knows what arrived, so open it again and send it again.
                self.cursor, self.is_open = self._at_open, False
            raise
        finally:
            self._is_closing = False
        self.cursor.status = status
        self.cursor.is_sending = self._transfer.has_calls
        self.is_open = False
        self._save(self.cursor)

    @property
    def is_borrowed(self) -> bool:
        """Whether the tracker's run is one that the user has provided, and has nothing of this run yet."""
        return self._run.users_id is not None and self._is_at_start

    def withdraw(self) -> None:
        """Close the backend, and leave the cursor as it was before `open`."""
        with self.backend._around_call():
            give_back(self.backend, self._run)
            self.backend.close("running")
        self.is_open = False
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
        run_id = successors.id_on_tracker(manifest.id, self.cursor.generation)
        run = RunInfo(run_id, labels.name, manifest.created, directory, self.cursor.state, self._is_at_start)
        run.lasting_id = manifest.id
        run.labels = labels
        run.path = self.folder.path
        run.is_replay = self._sync is not None
        recall_users_run(self.backend, run)
        return run

    @property
    def _is_at_start(self) -> bool:
        cursor, correction = self.cursor, self.cursor.correction
        has_only_history = correction is not None and correction.is_whole and cursor.values == correction.end
        return (cursor.history if has_only_history else cursor.values) == cursor.media == Position()

    def _as_shown(self, labels: Labels) -> Labels:
        """Return the labels with a name that tells apart the runs of a nested sweep, and with our own tags."""
        labels = replace(labels, tags=list(dict.fromkeys([*labels.tags, *self.cursor.health_tags])))
        if self.cursor.mixed_from is not None:
            labels = replace(labels, tags=[*labels.tags, f"mixed-after-step={self.cursor.mixed_from}"])
        is_folders_name = labels.name == self.folder.path.name
        return replace(labels, name=self.cursor.folders + labels.name) if is_folders_name else labels

    def _start_over(self) -> None:
        self._is_sent_again = True
        self.cursor = self.cursor.emptied()

    def _try_lock(self) -> bool:
        self._store = CursorStore(self.folder, self._run_id)
        self._cursor_id = self.target.id_among(self._store.read_all())
        path = self._store.home.inside("delivery", f"{self._cursor_id}.lock")
        path.parent.mkdir(parents=True, exist_ok=True)
        if self._lock is None or self._lock.path != path:
            self._lock = Lock(path)
        if (mirror := self.folder.mirror) is not None:
            if self.backend._always_verify:  # Its files are in the run folder, so each machine has its own.
                path.with_suffix(LOCAL_SUFFIX).touch()
            if mirror.is_held_elsewhere(self.folder, f"delivery/{path.name}"):
                return False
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
            self.cursor = self.cursor.emptied()
        if is_ours:
            self._save(self.confirmed)
        return is_ours

    def _tag_as_mixed(self, step: int | None) -> None:
        cursor = self.cursor
        if cursor.correction is not None and cursor.correction.sorts:  # Or that would be planned again at once.
            cursor.sorted_points = cursor.sorted_points | dict.fromkeys(cursor.correction.first_steps, sys.maxsize)
        cursor.correction = None
        if step is not None and (cursor.mixed_from is None or step < cursor.mixed_from):
            cursor.mixed_from = step
            cursor.labels = self._transfer.labels = UNKNOWN_LABELS
        self.note_moved()

    def _replace_run(self, step: int | None) -> None:
        """Each step bears repeating, so a kill at any moment leaves one current run after the next delivery."""
        earlier, labels = self._run, self._as_shown(read_labels(self.folder, self._read_manifest()))
        abandoned = successors.abandoned_labels(labels, earlier, self.cursor.generation + 1, step)
        for call in self._caller.calls_for([abandoned]):
            with suppress(NotImplementedError, RejectedError):
                self._caller.send(call)
        end = self._transfer.loaded["values"]
        earlier.successor_id = successors.id_on_tracker(earlier.lasting_id, self.cursor.generation + 1)
        self.close("killed", time.time())
        is_only_user = sum(name.rpartition("-")[0] == self.target.name for name in self._store.read_all()) == 1
        if is_only_user and not self.backend._shares_directory:
            successors.move_aside(earlier.directory)
        self.cursor = successors.successors_cursor(self.cursor, earlier, end, keeps_files=self.backend.keeps_files)
        self._save(self.cursor)
        self.open()

    def labels_to_send(self, sent: Labels | None) -> tuple[Labels, Labels] | None:
        """Return the run's labels, and the same as the tracker is to show them, unless those were `sent`."""
        manifest = self._read_manifest()
        labels, tags = read_labels(self.folder, manifest), self._health_tags()
        if tags != self.cursor.health_tags:
            self.cursor.health_tags = tags
            sent = self.cursor.labels = UNKNOWN_LABELS
        return None if labels == (sent or first_labels(manifest)) else (labels, self._as_shown(labels))

    def _health_tags(self) -> list[str]:
        """Return the tags without which a diverged or dead run would look healthy on the tracker."""
        if not hasattr(self.backend, "write_labels"):
            return []
        self._view.look()
        tags = ["diverged"] if self._view.run.diverged else []
        is_shown = self._status in self.backend.statuses and not self._run.is_adopted
        return [*tags, self._status] if self._status in ("failed", "killed") and not is_shown else tags

    def note_moved(self) -> None:
        """Have the cursor stored as it is now, once the tracker can be trusted to have what it says."""
        self.cursor.confirms_late = bool(self.backend.settle_time) or self.backend._sure_until() < math.inf
        self._unsettled.append((time.monotonic() + self.backend.settle_time, replace(self.cursor)))
        if time.monotonic() > self._saved_at + SAVE_INTERVAL:
            self._save_settled()

    def save_now(self) -> None:
        """Store what must be known before the tracker is changed. What it has not confirmed stays unsent."""
        confirmed = self.confirmed
        self._unsettled.clear()
        self._at_open = replace(self.cursor, values=confirmed.values, media=confirmed.media, labels=confirmed.labels)
        self._at_open.media_resumes = confirmed.media_resumes
        self._settled = self._at_open
        self._save(self._at_open, is_urgent=True)

    def _save_settled(self) -> None:
        if not (self.is_open and self._unsettled):
            return
        settled, sure_until = self._settled, min(self.backend._sure_until(), time.monotonic())
        while self._unsettled and self._unsettled[0][0] <= sure_until:
            _, settled = self._unsettled.popleft()
        if settled is not self._settled or settled.confirms_late != self.cursor.confirms_late:
            self._settled = replace(settled, confirms_late=self.cursor.confirms_late)
            self._save(self._at_open if self.backend._has_lost_records else self._settled)

    def _save(self, cursor: Cursor, *, is_urgent: bool = False) -> None:
        """A job that goes on from the bucket must know of a cursor that `is_urgent`."""
        self._saved_at = time.monotonic()
        if self._has_let_go or self._lock is None or not self._lock.is_in_place():
            return
        with suppress(OSError):  # A full disk must not stop delivery, and an old cursor only repeats points.
            self._store.write(self._cursor_id, cursor)
        if is_urgent and (mirror := self.folder.mirror) is not None:
            mirror.hurry()


class FolderGoneError(UnavailableError):
    """The run folder was deleted or moved. A live logger makes it again."""
