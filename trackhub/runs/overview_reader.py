"""Keeping a run's overview up with its journal."""

import copy
from contextlib import suppress
from typing import Any

import msgspec

from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import read_labels
from trackhub.journal.lineage import Lineage
from trackhub.journal.reader import Position, bytes_after, end_position, read_chunks
from trackhub.journal.records import Axis, End, Failure, Lost, Params, Place, Resume, Start, Summary
from trackhub.journal.rows import Points, Rows
from trackhub.runs import cache
from trackhub.runs.batches import Batch, batches_of
from trackhub.runs.bookmark import Bookmark, NumberedFolder
from trackhub.runs.outlines import Outline, first_not_finite, outlines_of
from trackhub.runs.overview import Attempt, Overview

_CACHED = "overview"


class _Tally(msgspec.Struct):
    """An overview of the journal up to a bookmark."""

    bookmark: Bookmark = Bookmark()
    overview: Overview = msgspec.field(default_factory=Overview)
    last_result: Place = Place(0, 0)
    """The latest place of a point or a summary."""


def read_overview(folder: RunFolder) -> Overview:
    """Return a run's overview. Raises `ValueError` or `OSError` if the run cannot be read."""
    return OverviewReader(folder).read()


class OverviewReader:
    """Reads a run's overview again and again, and holds no points in between.

    It starts from the overview that the writer has stored, and takes in the lines after that. Only a resume that
    changes which points are in force has them read again. One thread uses it at a time.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = NumberedFolder(folder)
        self._tally: _Tally | None = None
        self._saved = Bookmark()

    @property
    def bookmark(self) -> Bookmark:
        """Where the last reading ended."""
        return self._tally.bookmark if self._tally else Bookmark()

    def read(self, *, saves: bool = False) -> Overview:
        """Return the overview as it is now. It is stored if `saves`, or if there is no writer to do that."""
        folder = self.folder
        manifest = folder.read_manifest()
        labels = read_labels(folder, manifest)
        was_live = folder.has_writer()
        folder.look(manifest)
        tally, self._tally = self._tally, None  # After an error it would be ahead of its bookmark.
        if tally is None or not tally.bookmark.holds(folder, manifest.id):
            tally = self._stored(manifest.id)
        if tally.bookmark.files != folder.files or tally.bookmark.run_id != manifest.id:
            tally.bookmark = Bookmark.at(folder, manifest.id, _read_on(tally, folder))
        self._tally = tally
        overview = _copied(tally.overview)
        is_open = not overview.attempts or overview.attempts[-1].end is None
        # A writer that came or went during the reading must not make the run look killed.
        overview.is_live = is_open and (was_live or folder.has_writer())
        if tally.bookmark != self._saved and (saves or not overview.is_live):
            cache.save(folder, _CACHED, tally)
            self._saved = tally.bookmark
        if is_open and not overview.is_live:
            overview.damaged_lines += _has_torn_end(RunFolder(folder.path))
        overview.folder, overview.id = str(folder.path), manifest.id
        for label in ("name", "project", "group", "tags", "notes"):
            setattr(overview, label, getattr(labels, label))
        readings = {overview.key_of_reading(key): curve for key, curve in overview.readings.items()}
        overview.curves = overview.logged | readings
        return overview

    def _stored(self, run_id: str) -> _Tally:
        stored = cache.load(self.folder, _CACHED, _Tally)
        with suppress(OSError, ValueError):
            if stored is not None and stored.bookmark.holds(self.folder, run_id):
                self._saved = stored.bookmark
                return stored
        return _Tally()


def _has_torn_end(folder: RunFolder) -> bool:
    return bytes_after(folder, end_position(folder)) > 0


def _copied(overview: Overview) -> Overview:
    """Return an overview that later readings leave as it is."""
    copied = Overview(**{name: copy.copy(value) for name, value in msgspec.structs.asdict(overview).items()})
    copied.attempts = [msgspec.structs.replace(item, not_finite=dict(item.not_finite)) for item in overview.attempts]
    return copied


def _read_on(tally: _Tally, folder: NumberedFolder) -> Position:
    """Take in the lines after the bookmark, and return where they end."""
    overview, end = tally.overview, tally.bookmark.position
    lineage = overview.lineage()
    is_outdated = False
    for batch in batches_of(read_chunks(folder, end)):
        end = batch.end
        _add_facts(overview, batch)
        if not is_outdated and any(type(record) is Resume for record in batch.others):
            before, lineage = lineage, overview.lineage()
            is_outdated = _changes_results(before, lineage, tally.last_result)
        if not is_outdated:
            _add_results(tally, batch, lineage, overview.attempts[-1])
    if is_outdated:
        _add_all_results_again(tally, folder, end)
    return end


def _changes_results(before: Lineage, after: Lineage, last_result: Place) -> bool:
    known = len(before.ancestry)
    return after.ancestry[:known] != before.ancestry or any(new.to <= last_result for new in after.ancestry[known:])


def _add_all_results_again(tally: _Tally, folder: NumberedFolder, end: Position) -> None:
    overview = tally.overview
    overview.logged, overview.summary = {}, {}
    attempts = {attempt.number: attempt for attempt in overview.attempts}
    for attempt in overview.attempts:
        attempt.not_finite = {}
    lineage = overview.lineage()
    for batch in batches_of(read_chunks(folder, Position(), end)):
        _add_results(tally, batch, lineage, attempts[batch.attempt])


def _add_facts(overview: Overview, batch: Batch) -> None:
    """Take in all that no resume supersedes."""
    if not overview.attempts or overview.attempts[-1].number != batch.attempt:
        overview.attempts.append(Attempt(batch.attempt, trains=not overview.attempts))
    attempt = overview.attempts[-1]
    for record in batch.others:
        _add_fact(overview, attempt, record)
    if batch.last_time is not None:
        attempt.last_time = batch.last_time
    if len(batch.rows.time):
        attempt.point_time = float(batch.rows.time[-1])
    for layout in batch.rows.layouts:
        overview.keys_ever_logged.update(dict.fromkeys(layout))
    _lengthen(overview.readings, batch.readings, batch.readings.points(), batch.attempt)
    overview.other_records += len(batch.others) - len(batch.readings.step)
    overview.damaged_lines += batch.damaged
    overview.unknown_lines += batch.unknown


def _add_fact(overview: Overview, attempt: Attempt, record: Any) -> None:
    match record:
        case Start():
            attempt.id, attempt.script, attempt.start_time = record.id, record.script, record.time
        case Resume() if record.to <= record.start and record.start.attempt == attempt.number:
            attempt.trains = True
            overview.resumes.append(record)
        case End():
            attempt.end = record
        case Failure():
            attempt.failure = record
        case Lost():
            overview.lost_points += record.count
        case Params():
            overview.params.update(record.values)
        case Axis():
            overview.axes.pop(record.pattern, None)
            overview.axes[record.pattern] = record.axis
        case _ if record._collection:
            overview.media += 1


def _add_results(tally: _Tally, batch: Batch, lineage: Lineage, attempt: Attempt) -> None:
    """Take in the points and the summaries that are in force."""
    rows = batch.rows
    points = rows.points(lineage.keeps(batch.attempt, rows.seq, rows.step))
    _lengthen(tally.overview.logged, rows, points, batch.attempt)
    for key, point in first_not_finite(rows, points):
        attempt.not_finite.setdefault(key, point)
    summaries = [record for record in batch.others if type(record) is Summary]
    for summary in lineage.kept(batch.attempt, summaries):
        tally.overview.summary.update(summary.values)
    last_seq = max([int(rows.seq.max(initial=-1)), *(summary.seq for summary in summaries)])
    if last_seq >= 0:
        tally.last_result = max(tally.last_result, Place(batch.attempt, last_seq))


def _lengthen(curves: dict[str, Outline], rows: Rows, points: Points, attempt: int) -> None:
    for key, outline in outlines_of(rows, points, attempt):
        curves[key] = curves[key].followed_by(outline) if key in curves else outline
