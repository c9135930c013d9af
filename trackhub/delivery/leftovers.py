"""Telling the user what a tracker did not get, and how to send it."""

import shlex

from trackhub.delivery.cursor import Cursor
from trackhub.delivery.target import Target
from trackhub.journal.folder import RunFolder
from trackhub.support.notices import tell
from trackhub.support.urls import named
from trackhub.support.waiting import call_with_timeout

COUNT_TIMEOUT = 2.0


def sync_command(folder: RunFolder, target: Target | None = None) -> str:
    """Return the command that delivers the run."""
    command = f"trackhub sync {shlex.quote(named(folder.path))}"
    return command if target is None or target.registered else f"{command} --to BACKEND"


def report_unsent(folder: RunFolder, target: Target, cursor: Cursor, cause: str) -> None:
    """Print what is still to be sent. `cause` says why it was not."""
    try:
        points = call_with_timeout(lambda: cursor.points_left(folder), COUNT_TIMEOUT)
        unsent = [_points(points)] if points else []
    except (OSError, ValueError):
        unsent = ["some points"]
    if cursor.status == "running":
        unsent.append("the run's status")
    tell(
        f"{' and '.join(unsent) or 'the labels'} did not reach {target} ({cause}). All is kept in the run folder. "
        f"To deliver it: {sync_command(folder, target)}"
    )


def report_skipped(folder: RunFolder, target: Target, cursor: Cursor) -> None:
    """Print what delivery has passed over."""
    if cursor.rejected:
        tell(
            f"{target} has skipped {cursor.rejected:,} rejected or unreadable point(s). "
            f"To send the whole run again: {sync_command(folder, target)} --restart"
        )
    if cursor.unsupported:
        tell(f"{target} has no form for {_points(cursor.unsupported)}, kept only in the run folder")


def _points(count: int) -> str:
    return "1 point" if count == 1 else f"{count:,} points"
