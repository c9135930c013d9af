"""Going on in a new run of a tracker that cannot correct the one it has."""

import hashlib
import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trackhub.backends.base import Predecessor, RunInfo
from trackhub.delivery.cursor import Correction, Cursor
from trackhub.journal.folder import PrunedError, RunFolder
from trackhub.journal.pruning import size_of_blob
from trackhub.journal.reader import Position
from trackhub.journal.records import Labels

LARGE_FILE = 10_000_000
"""A file or folder of more bytes than this stays with the run that it was first sent to."""


def id_on_tracker(run_id: str, generation: int) -> str:
    """Return the id that backends know a run by. Each successor has its own, which no kill can lose."""
    return hashlib.sha256(f"{run_id} {generation}".encode()).hexdigest()[:32] if generation else run_id


def abandoned_labels(labels: Labels, run: RunInfo, number: int, step: int | None) -> Labels:
    """Return what a run is called once its successor of this number has come."""
    since = "" if step is None else f" after step {step}"
    successor = id_on_tracker(run.lasting_id, number)
    note = f"Abandoned{since}. Training goes on in the run {labels.name!r}, whose id in trackhub is {successor}."
    notes = f"{labels.notes}\n\n{note}" if labels.notes else note
    name = f"{labels.name} (abandoned {number})"
    return replace(labels, name=name, tags=[*labels.tags, "abandoned"], notes=notes)


def successors_cursor(cursor: Cursor, run: RunInfo, end: Position, *, keeps_files: bool) -> Cursor:
    """Return the cursor of a new run that is owed all before `end` as its history."""
    return Cursor(
        cursor.target,
        values=end,
        state={"declined_id": run.parent_id} if run.parent_id else {},
        folders=cursor.folders,
        resumes=cursor.resumes,
        correction=Correction(end, is_whole=True, is_taken_back=True),
        generation=cursor.generation + 1,
        predecessors=[*cursor.predecessors, Predecessor(run.id, dict(run.state))],
        passed_over=cursor.passed_over,
        files_sent=cursor.files_sent.joined(cursor.media) if keeps_files else cursor.files_sent,
    )


def move_aside(directory: Path) -> None:
    """Leave the backend's folder to the successor."""
    paths = (directory.with_name(f"{directory.name}~abandoned-{number}") for number in itertools.count(1))
    with suppress(FileNotFoundError):
        directory.rename(next(path for path in paths if not path.exists()))


def stays_behind(folder: RunFolder, record: Any) -> bool:
    """Return whether a record's file is one that is not sent a second time."""
    if not record._has_blob or record.path is None:
        return False
    try:
        return size_of_blob(folder, record.path) > LARGE_FILE
    except ValueError as error:
        return isinstance(error, PrunedError)
