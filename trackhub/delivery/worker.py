"""The thread that keeps one courier going through failures."""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from trackhub.delivery.courier import Courier
from trackhub.delivery.sender import describe, is_rejection
from trackhub.journal.reader import Position, end_position, read_status
from trackhub.journal.records import Status
from trackhub.support.notices import warn

INTERVAL = 2.0  # Each round syncs the disk, and takes the GIL from training for milliseconds however little is new.
FIRST_RETRY = 0.25
LONGEST_RETRY = 15.0
HURRIED_RETRY = 1.0
PARKED_RETRY = 300.0
QUIET_AFTER_RECOVERY = 300.0


class _Goal(NamedTuple):
    position: Position
    status: Status
    end_time: float | None


class Worker:
    def __init__(self, courier: Courier) -> None:
        self.courier = courier
        self.error: BaseException | None = None
        self.parked = False
        self.complete = False
        self._calls = 0
        self._aim = Position()
        self._goal: _Goal | None = None
        self._abandoned = False
        self._warned = False
        self._quiet_until = 0.0
        self._attended = False
        self._tried = threading.Event()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"trackhub-{courier.target.name}", daemon=True)

    def start(self, on_open: Callable[[], None] = lambda: None, *, attended: bool = False) -> None:
        """`attended`: the caller will `check_settings`, so a wrong setting needs no warning."""
        self._on_open, self._attended, self._started = on_open, attended, time.monotonic()
        self._thread.start()

    def check_settings(self) -> None:
        """Wait briefly for the first `open`, and raise if it met a wrong setting."""
        answered = self._tried.wait(self._started + self.courier.backend.open_wait - time.monotonic())
        self._attended = False
        if self.error and is_rejection(self.error):
            self.abandon()
            raise self.error
        if not answered:
            warn(f"{self.courier.target} has not answered yet. Training goes on, and delivery will catch up.")

    @property
    def progress(self) -> object:
        """Changes whenever delivery moves, here or in the process that holds this target."""
        return self._calls, self.courier.cursor.values, self.courier.cursor.media

    @property
    def done(self) -> bool:
        return not self._thread.is_alive()

    def hurry(self) -> None:
        if not self.error:
            self._wake.set()

    def finish(self) -> None:
        """Deliver what the journal holds now, pass on the run's status, and end. Starts the worker if need be."""
        folder = self.courier.folder
        status, end_time = read_status(folder)
        self._goal = _Goal(end_position(folder), status, end_time)
        self._wake.set()
        if self._thread.ident is None:
            self.start()

    def abandon(self) -> None:
        """End after the call in hand, if that ever returns."""
        self._abandoned = True
        self._wake.set()

    @property
    def owes_only_media(self) -> bool:
        return self.courier.is_open and self.courier.cursor.values >= self._aim > self.courier.cursor.media

    def _run(self) -> None:
        pause = INTERVAL
        while not (self.complete or self._abandoned):
            self._wake.clear()
            before, finishing = self.progress, self._goal is not None
            try:
                self._attempt()
                self._note_success()
                pause = FIRST_RETRY if finishing else INTERVAL
            except BaseException as error:
                # The pauses have no jitter, which would draw on the user's random state.
                stuck = self.error and (before == self.progress or self.owes_only_media)
                pause = min(pause * 2 if stuck else FIRST_RETRY, HURRIED_RETRY if finishing else LONGEST_RETRY)
                self._note_failure(error)
            self._tried.set()
            if self.complete or self._abandoned or (self.parked and finishing):
                break
            self._wake.wait(PARKED_RETRY if self.parked and not self.owes_only_media else pause)
        if self.courier.is_open:
            with suppress(Exception):
                self._close()
        self.courier.release()

    def _attempt(self) -> None:
        courier, goal = self.courier, self._goal
        claimed = courier.claim()
        if goal and not courier.is_open:
            # Past the goal lies a later segment, whose status is not ours to give.
            told = goal.status in (courier.cursor.status, "running") or courier.cursor.position > goal.position
            self.complete = courier.cursor.position >= goal.position and told
        if self.complete or not claimed:
            return
        if not courier.is_open:
            courier.open()
            self._on_open()
            self._tried.set()
        self._aim = goal.position if goal else end_position(courier.folder)
        with closing(courier.deliver(self._aim)) as steps:
            for _ in steps:
                self._calls += 1
                if self._abandoned:
                    return
        if goal:
            self._close()
            self.complete = True

    def _close(self) -> None:
        """The status goes with the curves, whatever has become of the media."""
        if self._goal and self.courier.cursor.values == self._goal.position:
            self.courier.close(self._goal.status, self._goal.end_time)
        else:
            self.courier.close("running", None)

    def _note_success(self) -> None:
        if self._warned and not self._abandoned:
            warn(f"{self.courier.target} has recovered and caught up.")
            self._warned, self._quiet_until = False, time.monotonic() + QUIET_AFTER_RECOVERY
        self.error, self.parked = None, False

    def _note_failure(self, error: BaseException) -> None:
        wrong_setting = is_rejection(error)
        newly_parked = not self.parked
        self.parked = wrong_setting or isinstance(error, PermissionError)
        self.error = error
        if self._abandoned or (wrong_setting and self._attended):
            return
        if (self.parked and newly_parked) or (not self._warned and time.monotonic() >= self._quiet_until):
            self._warned = True
            trouble = "refuses delivery" if self.parked else "cannot be reached, and will be retried"
            trouble = "takes curves, but no text, histogram or file for now" if self.owes_only_media else trouble
            warn(f"{self.courier.target} {trouble} ({describe(error)}). All is kept in {self.courier.folder.path}.")
