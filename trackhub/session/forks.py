"""Making a run that branches from another: what it takes over from its parent, and telling a copy from its original."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from trackhub.journal.folder import RunFolder, fetched
from trackhub.journal.guests import owners_place
from trackhub.journal.lineage import LAST_SEQ
from trackhub.journal.reader import Position, read_chunks
from trackhub.journal.records import Axis, Entry, Parent, Place, Resume
from trackhub.journal.rows import Rows
from trackhub.journal.whereabouts import folders_of_run, place_of
from trackhub.journal.writer import JournalWriter
from trackhub.mirror.trees import fetch_runs
from trackhub.runs.overview_reader import OverviewReader
from trackhub.session.origins import end_of_branch, place_of_mark
from trackhub.session.past import Past
from trackhub.session.requests import ROOM_FOR_PARENT, GoBack
from trackhub.session.search import search_for
from trackhub.support.notices import tell, warn
from trackhub.support.urls import named


def find_parent(request: GoBack, own: RunFolder, root: Path) -> RunFolder | None:
    """Return the other run that training is to go on from, if one is named or has made the checkpoint."""
    if request.parent is not None:
        return None if request.parent.path == own.path else request.parent
    if request.by_trainer and request.step <= 0:
        return None
    homes = (own.path.parent, root)
    found = (folder for mark in request.marks for folder in _folders_of(mark.run, mark.attempt, homes))
    parent = next(found, None)
    if parent is None:
        tell("the run that made the checkpoint cannot be found, so this one begins without its curves")
    return parent


def _folders_of(run_id: str, attempt_id: str, homes: Sequence[Path]) -> Iterator[RunFolder]:
    """Yield the folders that hold a run. Buckets are searched only if this machine knows of none."""
    for searches in (False, True):
        with suppress(OSError, ValueError):
            for home in dict.fromkeys(homes) if searches else ():
                fetch_runs(home)
            for folder in folders_of_run(run_id, attempt_id, homes):
                if fetched(folder.path).read_manifest().id == run_id:
                    yield folder


def inheritance(folder: RunFolder, request: GoBack) -> Iterator[Entry | Rows]:
    """Yield what a resume would keep of a run's curves, and then the record that names the run as the parent."""
    try:
        yield from _inheritance(folder, request)
    except (OSError, ValueError) as error:
        warn(f"this run lacks its parent's curves, since {named(folder.path)} cannot be read: {error}")


def _inheritance(folder: RunFolder, request: GoBack) -> Iterator[Entry | Rows]:
    reader = OverviewReader(folder)
    run = reader.read()
    now = Place(max((attempt.number for attempt in run.attempts), default=0) + 1, LAST_SEQ)
    past = Past(folder, run, end_of_branch(run, request, now), 0)
    search = search_for(request, past, now, place_of_mark(run, request))
    cut = search.find()
    step = request.step if cut is None else search.resumed_step(cut)
    to = Place(0, 0) if cut is None else cut.place or past.end
    run.resumes.append(Resume(request.time, now, to, step, cut and search.gap(cut)))
    lineage = run.lineage()
    seq = request.seq - ROOM_FOR_PARENT
    for chunk in read_chunks(reader.folder, Position(), reader.bookmark.position, media=False):
        for rows in chunk.rows:
            kept = rows.only(lineage.keeps(chunk.log, rows))
            kept.seq = seq + np.arange(len(kept.seq))
            seq += len(kept.seq)
            if len(kept.values):
                yield kept
    yield from (Axis(request.time, pattern, axis) for pattern, axis in run.axes.items())
    yield Parent(request.time, run.id, run.name, step)


def separate_from_original(journal: JournalWriter, root: Path) -> Parent | None:
    """If the folder is a copy whose original is still there, make it a run of its own, and return its parent."""
    folder, manifest = journal.folder, journal.manifest
    if manifest.place == place_of(folder):
        return None
    parent = None
    others = _folders_of(manifest.id, manifest.id, (folder.path.parent, root)) if manifest.place else ()
    if any(not _is_written_by(journal, other) for other in others):
        parent = Parent(journal.start.time, manifest.id, journal.labels.name, 0)
        journal.become_another_run()
    with suppress(OSError):
        journal.note_place()
    return parent


def _is_written_by(journal: JournalWriter, folder: RunFolder) -> bool:
    """One folder may have several paths, through links and mounts."""
    with suppress(OSError, ValueError):
        return owners_place(folder).attempt == journal.attempt_key
    return False
