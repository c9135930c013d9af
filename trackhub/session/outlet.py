"""A session's way to its trackers, and to the user's terminal."""

import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from trackhub.backends.identity import keep_for
from trackhub.capture.recorder import STALL_WAIT, WRITE_INTERVAL
from trackhub.delivery.cursor import CursorStore
from trackhub.delivery.modes import Mode, choose_delivery
from trackhub.delivery.target import Target
from trackhub.delivery.worker import AttemptEnd
from trackhub.journal.reader import Position, guests_ends
from trackhub.journal.records import End, Failure
from trackhub.mirror.worker import Mirror
from trackhub.session.writer import Listener, RunWriter
from trackhub.support.notices import tell
from trackhub.support.shutdown import CLOSE_SECONDS
from trackhub.support.waiting import call_with_timeout

LEAVING_TIMEOUT = 5.0
WAIT_WHEN_KILLED = CLOSE_SECONDS / 2
"""A bucket that hangs must leave the trackers some of the time that there is after SIGTERM."""


class Outlet(Listener):
    """Runs the delivery of whichever run the attempt turns out to belong to.

    The recorder's thread calls the methods of `Listener`, and the user's threads the others.
    """

    writer: RunWriter
    mirror: Mirror | None = None

    def __init__(self, targets: Sequence[Target], mode: Mode, timeout: float, *, announces: bool) -> None:
        self.failure: Failure | None = None
        """The exception that ends the attempt."""
        self._delivery = choose_delivery(mode, targets)
        self._timeout = timeout
        self._announces = announces
        self._is_started = False
        self._has_wrong_setting = False

    def start(self, *, uses_sdk: bool) -> None:
        """Open the trackers if they are needed now, and raise for a wrong setting."""
        is_held = self.writer.may_set_aside
        if not is_held or (uses_sdk and self._delivery.can_hold):
            self._start(is_held=is_held, checks=True)
            try:
                self._delivery.check_settings()
            except Exception:
                self._has_wrong_setting = True
                raise

    def wrong_setting(self) -> BaseException | None:
        """Return what `start` would have raised, had the tracker answered in time."""
        return self._delivery.wrong_setting()

    def wait_until_open(self) -> None:
        """Wait for each tracker's first answer, as a new logger does."""
        if self._is_started:
            self._delivery.wait_until_open()

    def publish(self) -> None:
        if self._has_wrong_setting:
            return
        with suppress(OSError):
            self.writer.journal.name_targets()
        if self._is_started:
            self._delivery.release()
        else:
            self._start()

    def leave(self) -> None:
        self._take_up_earlier_delivery()
        if self._is_started:
            self._is_started = False
            position = self.writer.journal.position if self.writer.is_published else self.writer.end_of_earlier
            guests = guests_ends(self.writer.journal.folder, {})
            own_logs = f"journal/{self.writer.journal.attempt_key}/"
            position = replace(position, guests={name: end for name, end in guests.items() if own_logs not in name})
            self._delivery.leave(self._earlier_end(position), LEAVING_TIMEOUT)

    def _take_up_earlier_delivery(self) -> None:
        """The trackers that have the earlier run get what a kill has kept from them, and it keeps their ids."""
        run_id, targets = self.writer.earlier.id, self._delivery.targets
        cursors = CursorStore(self.writer.journal.folder, run_id).read_all()
        begun = [target for target in targets if target.id_among(cursors) in cursors]
        for target in begun:
            keep_for(target.kind, target.location, run_id)
        if not self._is_started and self._delivery.can_hold and len(begun) == len(targets):
            self._start(is_held=True)

    def announce(self, news: str, *, hides: bool) -> None:
        if self._announces or hides:
            tell(news)

    def follow_rebuilt_folder(self) -> None:
        """Go on after the writer has made the run folder again."""
        if self._is_started:
            self._delivery.follow_rebuilt_folder()

    def flush(self, timeout: float) -> bool:
        """Wait for delivery, and return whether every tracker has all that the journal has."""
        position = self._with_guests(self.writer.journal.position, timeout)
        is_mirrored = self.mirror is None or self.mirror.flush(max(timeout, STALL_WAIT))
        return is_mirrored and self._is_started and self._delivery.flush(position, timeout)

    def close(self, end: End, timeout: float, *, report: bool) -> bool:
        """Deliver the rest, and the run's status: that of this attempt only if it has trained."""
        position = self._with_guests(self.writer.journal.position, timeout)
        if self.mirror is None:
            return self._close_delivery(position, end, timeout, report=report)
        timeout_for_bucket, is_delivered = max(timeout, STALL_WAIT), False
        is_killed = end.status == "killed"
        first_wait = min(timeout_for_bucket, WAIT_WHEN_KILLED) if is_killed else timeout_for_bucket
        try:
            self.mirror.is_open = False
            is_sent = self.mirror.send_lines(first_wait, is_last=True)
            if report and is_killed and not is_sent and isinstance(self.mirror.error, ConnectionError | None):
                self.mirror.report()  # A signal may end the process before the last try does.
            if not self.mirror.is_taken_over:  # In an outage the trackers go on, since they may be all that is left.
                is_delivered = self._close_delivery(position, end, timeout, report=report)
            elif self._is_started:
                self._delivery.stop()
        finally:
            is_mirrored = self.mirror.close(timeout_for_bucket, report=report)
        return is_delivered and is_mirrored

    def _close_delivery(self, position: Position, end: End, timeout: float, *, report: bool) -> bool:
        if not self._is_started:
            self._start()
        ending = self._earlier_end(position)
        if self.writer.trains:
            ending = AttemptEnd(position, end.status, end.time, self.failure)
        return self._delivery.close(ending, timeout, report=report)

    def _with_guests(self, own: Position, timeout: float) -> Position:
        """Return where all the logs end, once this attempt's guests have had time to write what they were given."""
        folder, attempt = self.writer.journal.folder, self.writer.journal.attempt_key

        def look() -> Position:
            if any(log.attempt == attempt for log in folder.guest_logs()):
                time.sleep(2 * WRITE_INTERVAL)
            return Position(own.segment, own.offset, guests_ends(folder, {}))

        with suppress(OSError, ValueError):
            return call_with_timeout(look, max(timeout, STALL_WAIT)) if self._delivery.targets or self.mirror else own
        return own

    def _start(self, *, is_held: bool = False, checks: bool = False) -> None:
        journal = self.writer.journal
        self._delivery.attempt = journal.start.id
        self._delivery.start(journal.folder, journal.manifest.id, self._timeout, is_held=is_held, checks=checks)
        self._is_started = True

    def _earlier_end(self, position: Position) -> AttemptEnd:
        run = self.writer.earlier
        return AttemptEnd(position, run.status, run.end_time, run.error)
