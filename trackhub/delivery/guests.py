"""Seeing a guest's records to the trackers. A live owner sends them; without one, the guest does."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from trackhub.delivery.backlog import cursors_of
from trackhub.delivery.configured import configured_stored_target, default_options
from trackhub.delivery.cursor import Cursor, CursorStore
from trackhub.delivery.leftovers import sync_command
from trackhub.delivery.sync import Sync
from trackhub.delivery.target import Target
from trackhub.delivery.trust import is_trusted
from trackhub.delivery.worker import INTERVAL
from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import Position
from trackhub.mirror.bucket import TIMEOUT
from trackhub.mirror.worker import Mirror
from trackhub.support.notices import BackgroundThread, tell
from trackhub.support.waiting import Flag, wait_until

SENDING_INTERVAL = 10.0


class Courier:
    """Looks after the logs that `ends` names. `targets` are the guest's own, which join those that the run has.

    It holds a target only while it sends, so that a new owner never waits long. Any thread may call the methods.
    """

    def __init__(
        self, folder: RunFolder, ends: Callable[[], dict[str, int]], targets: Sequence[Target], timeout: float
    ) -> None:
        self._folder = folder
        self._ends = ends
        self._own_targets = targets
        self._timeout = timeout
        self._stopped = Flag()
        self.mirror = None if folder.mirror is None else Mirror(folder.mirror)
        BackgroundThread("courier", self._run).start()

    def flush(self, timeout: float) -> bool:
        """Return whether every tracker has the guest's records, after waiting for whoever delivers."""
        with suppress(OSError, ValueError):
            is_mirrored = self.mirror is None or self.mirror.flush(max(timeout, TIMEOUT))
            return is_mirrored and self._see_through(timeout, report=False)
        return False

    def stop(self) -> None:
        self._stopped.set()

    def close(self, timeout: float, *, report: bool) -> bool:
        """Do as `flush` does, but leave it to a live owner, which looks at all logs again once its lock is gone."""
        is_mirrored = self._close_mirror(timeout, report=report)
        if self._ends() and self._folder.has_writer():
            return is_mirrored and not self._lagging()
        return self._see_through(timeout, report=report) and is_mirrored

    def _close_mirror(self, timeout: float, *, report: bool) -> bool:
        """An owner on this machine sends the rest, so a loader's worker never reaches for the bucket."""
        if self.mirror is not None and self.mirror.copy.has_local_owner:
            self.mirror.stop()
        elif self.mirror is not None:
            return self.mirror.close(max(timeout, TIMEOUT), report=report)
        return True

    def _run(self) -> None:
        while not self._stopped.wait(SENDING_INTERVAL):
            with suppress(OSError, ValueError):
                if self._ends() and not self._folder.has_writer():
                    self._see_through(self._timeout, report=False)

    def _see_through(self, timeout: float, *, report: bool) -> bool:
        if not self._ends():
            return True
        if not self._folder.has_had_owner():  # The owner chooses the trackers, and names the run there.
            return not self._own_targets
        started = time.monotonic()

        def is_waiting_in_vain() -> bool:
            locks = [f"delivery/{name}.lock" for name in self._lagging()]
            if locks and self.mirror is not None and not self.mirror.copy.has_local_owner:
                self.mirror.copy.hurry()
            may_begin = time.monotonic() < started + INTERVAL and self._folder.has_writer() and bool(self._lagging())
            return not (may_begin or any(map(self._folder.is_held, locks)))

        if wait_until(is_waiting_in_vain, timeout, self._lagging) and not self._folder.has_writer():
            self._send(timeout)
        if report and self._lagging():
            tell(f"what this process has logged is not yet delivered. To deliver it: {sync_command(self._folder)}")
        return not self._lagging() and not any(cursor.rejected or cursor.unsupported for cursor in self._cursors())

    def _cursors(self) -> list[Cursor]:
        return list(cursors_of(self._folder, self._folder.read_manifest()).values())

    def _lagging(self) -> dict[str, Cursor]:
        """Return the cursors that have yet to pass the guest's records."""
        cursors = cursors_of(self._folder, self._folder.read_manifest())
        if not self._folder.has_writer():
            cursors = {target.id_among(cursors): Cursor() for target in self._own_targets} | cursors
        return {name: cursor for name, cursor in cursors.items() if not cursor.reaches(Position(guests=self._ends()))}

    def _send(self, timeout: float) -> None:
        manifest, lagging = self._folder.read_manifest(), self._lagging()
        begun = CursorStore(self._folder, manifest.id).read_all()
        targets = {target.id_among(begun): target for target in self._own_targets}
        for stored in manifest.backends if lagging.keys() - targets.keys() else ():
            with suppress(ValueError, TypeError, ImportError):  # The backend is not installed here.
                target = configured_stored_target(stored, {}, begun)
                if is_trusted(target, default_options(target.name), {}) and target.id_among(begun) in begun:
                    target.build()
                    targets.setdefault(target.id_among(begun), target)
        due = [target for name, target in targets.items() if name in lagging]
        if due:
            Sync(self._folder, due).finish(timeout, report=False)
