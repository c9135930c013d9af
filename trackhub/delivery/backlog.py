"""What each of a run's targets has yet to get, read from the folder alone."""

from typing import NamedTuple

from trackhub.delivery.configured import configured_stored_target
from trackhub.delivery.cursor import Cursor, CursorStore
from trackhub.delivery.target import Target
from trackhub.journal.folder import Manifest, RunFolder
from trackhub.journal.records import Labels, Status


class Backlog(NamedTuple):
    """One target's state. `complete` says that it has everything: nothing is left to send, and nothing was skipped."""

    target: str
    points: int
    complete: bool
    rejected: int
    unsupported: int
    owes_status: bool
    owes_labels: bool


def read_backlogs(folder: RunFolder, manifest: Manifest, labels: Labels, status: Status) -> list[Backlog]:
    """Return the backlogs of the targets that delivery has begun with, and of those that the run names."""
    backlogs = []
    for target_id, cursor in cursors_of(folder, manifest).items():
        points = cursor.points_left(folder)
        owes_status = status not in (cursor.status, "running")
        owes_labels = cursor.owes_labels(labels, manifest)
        complete = not any((points, owes_status, owes_labels, cursor.rejected, cursor.unsupported))
        name = cursor.target or target_id
        backlogs.append(Backlog(name, points, complete, cursor.rejected, cursor.unsupported, owes_status, owes_labels))
    return backlogs


def cursors_of(folder: RunFolder, manifest: Manifest) -> dict[str, Cursor]:
    """Return the stored cursors, and a new one for each target that the run names and delivery has not begun with."""
    cursors = CursorStore(folder, manifest.id).read_all()
    begun = {target_id.rpartition("-")[0] for target_id in cursors}
    for stored in manifest.backends:
        try:
            target = Target.from_stored(stored, {})
            if target.id not in cursors:  # Settings move no target that has begun, and are slow to read.
                target = configured_stored_target(stored, {}, cursors)
        except (ValueError, TypeError, ImportError):  # The backend is not installed here.
            if stored.backend not in begun:
                cursors[stored.backend] = Cursor(stored.backend)
        else:
            cursors.setdefault(target.id_among(cursors), Cursor(str(target)))
    return cursors
