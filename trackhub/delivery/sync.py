"""Delivering a run from outside its logger, as `trackhub sync` and a logger's child process do."""

import math
from collections.abc import Sequence
from enum import IntEnum

from msgspec.structs import replace

from trackhub.delivery.feed import SyncOptions
from trackhub.delivery.modes import ThreadDelivery
from trackhub.delivery.target import Target
from trackhub.delivery.worker import AttemptEnd
from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import bytes_after, guests_ends, owners_end
from trackhub.mirror.bucket import TIMEOUT
from trackhub.mirror.worker import Mirror
from trackhub.runs.overview_reader import read_overview

FOLLOW_POLL = 0.2


class ExitCode(IntEnum):
    """How a sync went. Of several failures, the lowest is the one to act on first."""

    ARRIVED = 0
    LEFT = 1
    MISTAKE = 2
    SKIPPED = 3


class Sync:
    """Sends one run folder to some targets, from where each has got to, or with `restart` from the start.

    With `verify`, a tracker that no longer has the run gets it from the start too.
    """

    def __init__(
        self, folder: RunFolder, targets: Sequence[Target], *, restart: bool = False, verify: bool = False
    ) -> None:
        self.folder = folder
        self._delivery = ThreadDelivery(targets)
        self._delivery.create_workers(folder, folder.read_manifest().id, SyncOptions(restart, verify))
        self._mirror: Mirror | None = None

    def follow(self) -> None:
        """Start keeping up with a live run."""
        self._start_mirror()
        for worker in self._delivery.workers:
            worker.start()

    def stop(self) -> None:
        """Have delivery end after the calls in hand. Any thread may call this."""
        for worker in self._delivery.workers:
            worker.stop()
        if self._mirror is not None:
            self._mirror.stop()

    def bytes_left(self) -> int:
        """Return how much of the journal is unread, added up over the targets and their lanes."""
        cursors = [worker.feed.cursor for worker in self._delivery.workers]
        positions = [position for cursor in cursors for position in (cursor.values, cursor.media)]
        return sum(bytes_after(self.folder, position) for position in positions)

    def finish(self, timeout: float, *, before: float = math.inf, report: bool = True) -> ExitCode:
        """Send what the folder holds, of the attempts `before` a number, and its status.

        `report` prints what did not arrive.
        """
        mirror = self._start_mirror()
        if mirror is None:
            return self._deliver(timeout, before, report)
        try:
            mirror.send_lines(max(timeout, TIMEOUT), is_last=True)
            code = self._deliver(timeout, before, report)
        finally:
            has_all = mirror.close(max(timeout, TIMEOUT), report=report)
        return code if has_all else ExitCode.LEFT

    def _start_mirror(self) -> Mirror | None:
        if self._mirror is None and self.folder.mirror is not None:
            self._mirror = Mirror(self.folder.mirror)
        return self._mirror

    def _deliver(self, timeout: float, before: float, report: bool) -> ExitCode:
        run = read_overview(self.folder)
        position = replace(owners_end(self.folder, before), guests=guests_ends(self.folder, {}))
        end = AttemptEnd(position, run.status, run.end_time, run.error)
        if self._delivery.close(end, timeout, report=report):
            return ExitCode.ARRIVED
        return ExitCode.LEFT if self._delivery.has_unsent else ExitCode.SKIPPED
