"""The thread that keeps one feed going through failures."""

import time
from contextlib import closing, suppress
from enum import Enum, auto
from typing import NamedTuple

from trackhub.delivery.failures import Cause, cause_of, describe, requested_pause
from trackhub.delivery.feed import FolderGoneError, JournalFeed
from trackhub.delivery.shown import deliverable_end
from trackhub.journal.reader import Position
from trackhub.journal.records import Failure, Status
from trackhub.support.notices import BackgroundThread, warn
from trackhub.support.waiting import Flag

INTERVAL = 2.0  # Each round syncs the disk, and takes the GIL from training for milliseconds however little is new.
FIRST_RETRY = 0.25
LONGEST_RETRY = 15.0
LONGEST_RETRY_AT_THE_END = 1.0
PAUSED_RETRY = 300.0
QUIET_AFTER_RECOVERY = 300.0
BUG_ROUNDS_AT_THE_END = 5


class WorkerState(Enum):
    """Where a worker stands. The last two are final."""

    STARTING = auto()
    """The backend has not answered yet."""
    DELIVERING = auto()
    """The last round worked, or another process has the target."""
    RETRYING = auto()
    """The last round failed in a way that may pass. The pauses grow."""
    PAUSED = auto()
    """Access or a setting was refused, so the next try is minutes away."""
    COMPLETE = auto()
    """The whole journal was dealt with, and the tracker has the status."""
    STOPPED = auto()
    """It gave up, or was told to."""


class AttemptEnd(NamedTuple):
    """Where an attempt ended, and how."""

    position: Position
    status: Status
    end_time: float | None
    failure: Failure | None


class Worker:
    """Runs rounds of delivery on its own thread, which alone calls the feed and sets `state` and `error`.

    Other threads read those, and make requests through `hurry`, `finish` and `stop`, none of which blocks.
    """

    def __init__(self, feed: JournalFeed) -> None:
        self.feed = feed
        self.state = WorkerState.STARTING
        self.error: BaseException | None = None
        self.cause: Cause | None = None
        self._rounds_asked = self._rounds_done = 0
        self.raises_at_start = False
        """While set, someone waits to raise a wrong setting, so it needs no warning."""
        self.has_answered_late = False
        """Whether that wait has ended before the first answer."""
        self.is_held = False
        """While set, the backend is opened and sent nothing. If it is still set at the end, the run is being left."""
        self.predecessor: Worker | None = None
        """A worker that may still be in a call on the same backend."""
        self._end: AttemptEnd | None = None
        self._stop_requested = False
        self._wake = Flag()
        self._steps = 0
        self._aim = Position()
        self._failed_rounds = 0
        self._has_warned = False
        self._quiet_until = 0.0
        self._thread = BackgroundThread(feed.target.name, self._run)

    @property
    def progress(self) -> object:
        """Changes whenever delivery moves, here or in the process that holds this target."""
        cursor = self.feed.cursor
        upload = None if self._is_failing else self.feed.upload_progress  # Or each retry would count.
        return self._steps, cursor.values, cursor.media, cursor.history, upload

    @property
    def is_done(self) -> bool:
        return self.state in (WorkerState.COMPLETE, WorkerState.STOPPED)

    @property
    def has_sent_curves(self) -> bool:
        """Whether the tracker is open, and was offered every value of the last round."""
        return self.feed.is_open and self.feed.values_tried.reaches(self._aim)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def hurry(self) -> None:
        """Start another round now, unless the tracker is failing."""
        self._rounds_asked += 1
        if not self._is_failing:
            self._wake.set()

    def has_answered(self, end: Position) -> bool:
        """Return whether a round since `hurry` has got to `end`, or there is no use in waiting for that."""
        has_arrived = self._rounds_done >= self._rounds_asked and self.feed.cursor.reaches(end)
        return has_arrived or self.is_done or self._is_failing

    @property
    def _is_failing(self) -> bool:
        return self.error is not None and not isinstance(self.error, FolderGoneError)

    def finish(self, end: AttemptEnd) -> None:
        """Deliver as far as the end, pass on its status, and end. Starts the worker if need be."""
        self._end = end
        self._wake.set()
        self.start()

    def stop(self) -> None:
        """End after the call in hand, if that ever returns."""
        self._stop_requested = True
        self._wake.set()

    def _run(self) -> None:
        if self.predecessor is not None:
            self.predecessor._thread.join()
        is_complete = False
        while not self._stop_requested:
            self._wake.clear()
            end, asked, before = self._end, self._rounds_asked, self.progress
            try:
                is_complete = self._round(end)
            except BaseException as error:
                self._note_failure(error, has_moved=before != self.progress and not self._fails_only_media)
            else:
                self._note_success()
            self._rounds_done = asked
            if is_complete or (end is not None and self._is_hopeless):
                break
            self._pause(is_finishing=end is not None)
        if self.feed.is_open:
            with suppress(Exception):
                self._close()
        self.feed.let_go()
        self.state = WorkerState.COMPLETE if is_complete else WorkerState.STOPPED

    def _round(self, end: AttemptEnd | None) -> bool:
        """Deliver what the journal holds, and return whether that has reached the end."""
        feed = self.feed
        is_ours = feed.claim()
        if is_ours:
            feed.verify()
        if end is not None and not feed.is_open and self._was_reached(end):
            return True
        if not is_ours:
            return False
        if not feed.is_open:
            feed.open()
            self.state = WorkerState.DELIVERING
        if self.is_held and end is None:
            return False
        if self.is_held and feed.is_borrowed:  # The user meant it for the training that is starting.
            feed.withdraw()
            return True
        self._aim = deliverable_end(feed.folder, self._aim) if end is None else end.position
        with closing(feed.deliver(self._aim, None if end is None else end.status)) as calls:
            for has_moved in calls:
                self._steps += has_moved
                if self._stop_requested:
                    return False
        if end is None:
            return False
        if not feed.cursor.reaches(end.position):
            raise FolderGoneError(f"the journal in {feed.folder.path} is shorter than it was")
        self._close()
        return True

    def _was_reached(self, end: AttemptEnd) -> bool:
        """Return whether an earlier delivery, or another process, has left nothing for this one to do."""
        cursor = self.feed.cursor
        if not cursor.reaches(end.position):
            return False
        if cursor.held_points or self.feed.owes_labels():
            return False
        if cursor.compared_from is not None and end.status != "running":
            return False
        is_continued = cursor.media.segment > end.position.segment  # That attempt's status is not ours to give.
        return is_continued or end.status in (cursor.status, "running")

    def _close(self) -> None:
        """The status goes with the curves, whatever has become of the media."""
        end, reached = self._end, self.feed.values_tried
        if end is not None and reached.reaches(end.position) and reached.segment == end.position.segment:
            self.feed.close(end.status, end.end_time, end.failure)
        else:
            self.feed.close("running", None)

    @property
    def _fails_only_media(self) -> bool:
        cursor = self.feed.cursor
        return self.has_sent_curves and cursor.values.reaches(self._aim) and not cursor.media.reaches(self._aim)

    @property
    def _is_hopeless(self) -> bool:
        """Whether more rounds at the end would only use up the timeout."""
        if self.cause is Cause.BUG:
            return self._failed_rounds >= BUG_ROUNDS_AT_THE_END
        return self.state is WorkerState.PAUSED

    def _pause(self, *, is_finishing: bool) -> None:
        # There is no jitter, which would draw on the user's random state.
        if self.state is WorkerState.DELIVERING:
            seconds = FIRST_RETRY if is_finishing else INTERVAL
        elif self.state is WorkerState.PAUSED and not self._fails_only_media:
            seconds = PAUSED_RETRY
        else:
            longest = LONGEST_RETRY_AT_THE_END if is_finishing else LONGEST_RETRY
            seconds = min(FIRST_RETRY * 2 ** min(self._failed_rounds - 1, 10), longest)
        error = self.error
        not_before = time.monotonic() + (requested_pause(error) if error else 0)
        self._wake.wait(seconds)
        while time.monotonic() < not_before and not self._stop_requested:
            time.sleep(FIRST_RETRY)

    def _note_success(self) -> None:
        if self._has_warned and not self._stop_requested:
            warn(f"{self.feed.target} has recovered and caught up.")
            self._has_warned = False
            self._quiet_until = time.monotonic() + QUIET_AFTER_RECOVERY
        self.error = self.cause = None
        self._failed_rounds = 0
        self.state = WorkerState.DELIVERING

    def _note_failure(self, error: BaseException, *, has_moved: bool) -> None:
        was_paused = self.state is WorkerState.PAUSED
        self._failed_rounds = 1 if has_moved else self._failed_rounds + 1
        cause = cause_of(error)
        if cause is Cause.INVALID:  # What `open` cannot take is a wrong setting. A write that takes nothing has a bug.
            cause = Cause.BUG if self.feed.is_open else Cause.REJECTED
        self.cause = cause
        self.error = error
        is_left_to_caller = self.cause is Cause.REJECTED and self.raises_at_start
        is_refused = self.cause in (Cause.REJECTED, Cause.REFUSED)
        is_news = not self._has_warned and time.monotonic() >= self._quiet_until
        is_quiet = self._stop_requested or is_left_to_caller or isinstance(error, FolderGoneError)
        if not is_quiet and (is_news or (is_refused and not was_paused)):
            self._has_warned = True
            feed = self.feed
            warn(f"{feed.target} {self._trouble()} ({describe(error)}). All is kept in {feed.folder.path}.")
        self.state = WorkerState.PAUSED if is_refused else WorkerState.RETRYING

    def _trouble(self) -> str:
        if self.cause is Cause.BUG:
            return "cannot be written to, by a bug in its adapter or an SDK version that it does not know"
        if self._fails_only_media:
            return "takes curves, but no text, histogram or file for now"
        if self.cause in (Cause.REJECTED, Cause.REFUSED):
            return "refuses delivery"
        return "cannot be reached, and will be retried"
