"""What each of a run's targets is still owed, read from the folder alone."""

from typing import NamedTuple

from trackhub.delivery.cursor import Cursor, read_cursors
from trackhub.delivery.target import Target
from trackhub.journal.folder import Manifest, RunFolder
from trackhub.journal.records import Status


class Backlog(NamedTuple):
    target: str
    points: int
    complete: bool
    rejected: int
    unsupported: int


def read_backlogs(folder: RunFolder, manifest: Manifest, status: Status) -> list[Backlog]:
    """For the targets that delivery has begun with, and those that the run names and it has not."""
    cursors = read_cursors(folder)
    for stored in manifest.backends:
        try:
            target = Target.from_stored(stored, {})
        except (ValueError, TypeError, ImportError):
            if not any(name.rpartition("-")[0] == stored.backend for name in cursors):
                cursors[stored.backend] = Cursor(stored.backend)
        else:
            cursors.setdefault(target.id, Cursor(str(target)))
    backlogs = []
    for name, cursor in cursors.items():
        points = cursor.points_left(folder)
        complete = not points and status in (cursor.status, "running")
        backlogs.append(Backlog(cursor.target or name, points, complete, cursor.rejected, cursor.unsupported))
    return backlogs
