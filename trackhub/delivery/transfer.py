"""Sending a journal to one open run of a tracker."""

import time
from collections.abc import Callable, Iterator
from typing import Literal, Protocol

from msgspec.structs import replace

from trackhub.backends.base import RunInfo
from trackhub.delivery.call_queue import CallQueue
from trackhub.delivery.caller import BackendCaller
from trackhub.delivery.corrections import Corrector
from trackhub.delivery.cursor import Correction, Cursor
from trackhub.delivery.media import MediaCorrector
from trackhub.delivery.shown import RunView, deliverable_end
from trackhub.delivery.successors import stays_behind
from trackhub.journal.reader import Chunk, Position, chunk_of, read_chunks
from trackhub.journal.records import Artifact, Entry, Labels, Restart, Rewind, Start, Status
from trackhub.support.notices import WarnOnce

LONGEST_TURN = 2.0
"""After uploading or sending a history for this long, newer curves get a turn."""

Queue = Literal["values", "media", "history"]
"""Each has a position in the cursor, by this name."""


class CannotCorrectError(Exception):
    """The cursor has a correction that the backend cannot make in place."""


class Keeper(Protocol):
    """Stores the cursor, and knows the labels."""

    def note_moved(self) -> None: ...
    def save_now(self) -> None: ...
    def labels_to_send(self, sent: Labels | None) -> tuple[Labels, Labels] | None: ...


class Transfer:
    """Reads the journal from a cursor on, queues what the run shows, and moves the cursor as calls succeed.

    The generators yield after each call whether it was a step forward. After an error, call them again.
    """

    def __init__(self, keeper: Keeper, view: RunView, caller: BackendCaller, cursor: Cursor, run: RunInfo) -> None:
        self.values_tried = cursor.values
        """How far each value was sent, skipped, or set aside after failing."""
        self.loaded: dict[Queue, Position] = {}
        """How far each queue has been given its records."""
        self.labels = cursor.labels
        """Those that were last queued."""
        self._keeper = keeper
        self._view = view
        self._caller = caller
        self._cursor = cursor
        self._run = run
        self._corrector = Corrector(view, caller.backend, cursor, is_new=run.from_start)
        self._media_corrector = MediaCorrector(view, caller.backend, cursor)
        self._queues: dict[Queue, CallQueue] = {}
        self._warn = WarnOnce()
        self._start_queue("values")
        self._start_queue("media")
        self._start_queue("history")

    @property
    def has_calls(self) -> bool:
        return any(queue.has_calls or queue.first_set_aside for queue in self._queues.values())

    def deliver(self, until: Position, status: Status | None) -> Iterator[bool]:
        """Send the values, and then the media. `status` is the run's, if delivery is about to end."""
        yield from self._deliver_values(until, status)
        self._queues["media"].begin_round()
        yield from self._in_turns(self._deliver_media(until), self._deliver_values, until)
        self._end_successions()
        for name in self._queues:
            self._raise_if_held_up(name)

    def _deliver_values(self, until: Position, status: Status | None = None) -> Iterator[bool]:
        """Send the values, and the corrections that they call for."""
        self._queues["history"].begin_round()
        self._queues["values"].begin_round()
        yield from self._send("values")
        is_idle = self.loaded["values"].reaches(until) and self.loaded["media"].reaches(until)
        if is_idle and status is None and not self._cursor.is_being_corrected:
            return
        self._view.look()
        yield from self._deliver_old_formats()
        corrector = self._corrector
        while True:
            yield from self._correct(until)
            if corrector.has_new_resumes:
                self._load("values", corrector.review(self.loaded["values"]), self.loaded["values"])
                self._keeper.save_now()
                yield from self._send("values")
            if not corrector.plan(self.loaded["values"], has_ended=False):
                yield from self._deliver_new_values(until)
                if not corrector.plan(self.loaded["values"], has_ended=status not in (None, "running")):
                    break
        corrector.plan_sorting(self.loaded["values"], is_last=status is not None)
        yield from self._correct(until)

    def _deliver_old_formats(self) -> Iterator[bool]:
        """Their lines do not show what is in force. A new tracker gets them rewritten, and any other as they are."""
        cursor, end = self._cursor, self._view.old_end
        if end.offset and self.loaded["values"] == Position():
            cursor.correction = Correction(end, is_whole=True, is_taken_back=True)
            cursor.resumes = len(self._view.run.resumes)
            cursor.values = self.loaded["values"] = self.values_tried = end
        elif not self.loaded["values"].reaches(end):
            chunks = read_chunks(self._caller.folder, self.loaded["values"], end, scalars=False, media=False)
            if any(isinstance(line, Start | Rewind | Restart) for chunk in chunks for line in chunk.lines):
                cursor.resumes = 0
            yield from self._deliver_new_values(end)

    def _deliver_new_values(self, until: Position) -> Iterator[bool]:
        """Stops early if the tracker must be corrected first."""
        for chunk in read_chunks(self._caller.folder, self.loaded["values"], until):
            records = self._corrector.sift(self._view.shown(chunk))
            if records is None:
                return
            self._count_unreadable(chunk)
            self._load("values", records, chunk.end)
            yield from self._send("values")

    def _deliver_media(self, until: Position) -> Iterator[bool]:
        folder = self._caller.folder
        yield from self._correct_media()
        labels = None if self._queues["media"].has_calls else self._keeper.labels_to_send(self.labels)
        if labels is not None:
            self.labels, shown = labels
            self._load("media", [shown], self.loaded["media"])
        yield from self._send("media")
        for end, is_repeat in ((self._cursor.files_sent, True), (until, False)):
            for chunk in read_chunks(folder, self.loaded["media"], end, scalars=False):
                records = self._view.shown(chunk)
                if is_repeat:
                    records = [record for record in records if not stays_behind(folder, record)]
                elif files := [line.path for line in chunk.lines if type(line) is Artifact and line not in records]:
                    self._cursor.passed_over = [*self._cursor.passed_over, *files]
                self._load("media", records, chunk.end)
                yield from self._send("media")

    def _correct_media(self) -> Iterator[bool]:
        if self._media_corrector.take_back(self.loaded["media"]):
            self.labels = self._cursor.labels
            self._start_queue("media")
        for records in self._media_corrector.history():
            self._load("media", records, self.loaded["media"])
            yield from self._send("media")

    def _correct(self, until: Position) -> Iterator[bool]:
        """Carry out the cursor's correction, if it has one."""
        cursor = self._cursor
        if cursor.correction is None:
            return
        if cursor.correction.sorts or not cursor.correction.is_taken_back:  # Sorted curves have no position.
            self._start_queue("history")
            self._keeper.save_now()
            if not self._corrector.take_back():
                raise CannotCorrectError
        yield from self._deliver_live_values(until)
        yield from self._in_turns(self._deliver_history(), self._deliver_live_values, until)
        self._raise_if_held_up("history")
        cursor.correction, cursor.history = None, Position()
        self._start_queue("history")
        self._keeper.note_moved()

    def _deliver_live_values(self, until: Position) -> Iterator[bool]:
        if self._caller.backend.takes_any_order:
            self._view.look()
            if not self._corrector.has_new_resumes:
                yield from self._deliver_new_values(until)

    def _deliver_history(self) -> Iterator[bool]:
        yield from self._send("history")
        for records, end in self._corrector.history(self.loaded["history"]):
            self._load("history", records, end)
            yield from self._send("history")
            yield True

    def _in_turns(
        self, calls: Iterator[bool], deliver_values: Callable[[Position], Iterator[bool]], until: Position
    ) -> Iterator[bool]:
        """Make slow calls, and now and then send the values that were logged meanwhile."""
        values_due = time.monotonic() + LONGEST_TURN
        for has_moved in calls:
            yield has_moved
            if time.monotonic() > values_due:
                yield from deliver_values(deliverable_end(self._caller.folder, until))
                values_due = time.monotonic() + LONGEST_TURN

    def _end_successions(self) -> None:
        cursor, backend, run = self._cursor, self._caller.backend, self._view.run
        while cursor.predecessors and not self.has_calls:
            keys = {backend.name_for(key) for key in (*run.keys_ever_logged, *run.curves)}
            with backend._around_call():
                backend.succeed(cursor.predecessors[0], keys)
            cursor.predecessors = cursor.predecessors[1:]
            self._keeper.note_moved()

    def _start_queue(self, name: Queue) -> None:
        self._queues[name] = CallQueue(self._caller, self._cursor)
        self.loaded[name] = getattr(self._cursor, name)
        held = chunk_of(line.encode() for line in self._cursor.held.get(name, []))
        self._count_unreadable(held)
        self._load(name, held.records, self.loaded[name])

    def _load(self, name: Queue, records: list[Entry], end: Position) -> None:
        lane = "values" if name == "history" else name
        self._queues[name].load([record for record in records if record._lane == lane], self.loaded[name])
        self.loaded[name] = end

    def _send(self, name: Queue) -> Iterator[bool]:
        """Make a queue's calls, and then move its position."""
        queue, cursor = self._queues[name], self._cursor
        while queue.has_calls:
            yield queue.send_next()
        before = replace(cursor)
        cursor.has_stale_params |= self._run.has_stale_params
        self._run.has_stale_params = False
        position = queue.first_set_aside
        if position is None:
            position = self.loaded[name]
            cursor.held = {other: lines for other, lines in cursor.held.items() if other != name}
            if name == "media":
                cursor.labels, cursor.media_resumes = self.labels, self._media_corrector.resumes
        if name == "values":
            self._corrector.note_sent()
            self.values_tried = self.loaded[name]
        setattr(cursor, name, position)  # Last, since other threads take it for the sign that all is done.
        if cursor != before:
            self._keeper.note_moved()

    def _raise_if_held_up(self, name: Queue) -> None:
        queue = self._queues[name]
        if queue.first_set_aside is not None and queue.error:
            raise queue.error

    def _count_unreadable(self, chunk: Chunk) -> None:
        path = self._caller.folder.path
        self._cursor.rejected += chunk.damaged + len(chunk.unknown)
        if chunk.damaged:
            self._warn(f"{path} has damaged lines, which cannot be sent to {self._caller.name}")
        if chunk.unknown:
            self._warn(f"{path} has lines that only a later trackhub can send: upgrade first")
