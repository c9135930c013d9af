"""Keeping a run's overview up with its journal."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from trackhub.journal.folder import OVERVIEW, GuestLog, RunFolder
from trackhub.journal.labels import read_labels
from trackhub.journal.lineage import END, Lineage
from trackhub.journal.reader import Position, bytes_after, owners_end, read_chunks
from trackhub.journal.records import (
    Axis,
    End,
    Failure,
    Goal,
    Lost,
    Params,
    Parent,
    Place,
    Provenance,
    Resume,
    Start,
    Summary,
)
from trackhub.journal.rows import Rows
from trackhub.runs import cache
from trackhub.runs.batches import Batch, batches_of
from trackhub.runs.bookmark import Bookmark, NumberedFolder
from trackhub.runs.outlines import Outline, Point, first_among, outlines_of
from trackhub.runs.overview import Attempt, Overview


class _Guest(msgspec.Struct):
    """What one guest's log adds. They are kept apart, so that the order in which logs are read changes no result."""

    attempt: int
    curves: dict[str, Outline] = {}
    summary: dict[str, float] = {}
    params: dict[str, Any] = {}
    not_finite: dict[str, Point] = {}
    nans: dict[str, Point] = {}


class _Tally(msgspec.Struct):
    """An overview of the journal up to a bookmark."""

    bookmark: Bookmark = Bookmark()
    overview: Overview = msgspec.field(default_factory=Overview)
    last_result: Place = Place(0, 0)
    """The latest place of a point or a summary."""
    summary_attempts: dict[str, int] = {}
    """The attempt that logged each value of the owner's summary."""
    guests: dict[str, _Guest] = {}


def read_overview(folder: RunFolder) -> Overview:
    """Return a run's overview. Raises `ValueError` or `OSError` if the run cannot be read."""
    return OverviewReader(folder).read()


class OverviewReader:
    """Reads a run's overview again and again, and holds no points in between.

    It starts from the overview that the writer has stored, and takes in the lines after that. Only a resume that
    changes which points are in force, or a fork's start, has them read again. One thread uses it at a time.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = NumberedFolder(folder)
        self._tally: _Tally | None = None
        self._saved = Bookmark()

    def curves_of_guests(self, attempt: int) -> dict[str, Outline]:
        """Return what the guests of one attempt had logged at the last reading."""
        guests = self._tally.guests.values() if self._tally else ()
        return _joined(guest.curves for guest in guests if guest.attempt == attempt)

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
        if not tally.bookmark.is_at_end(folder, manifest.id):
            tally.bookmark = Bookmark.at(folder, manifest.id, _read_on(tally, folder))
        self._tally = tally
        overview = _with_guests(tally)
        is_open = not overview.attempts or overview.attempts[-1].end is None
        # A writer that came or went during the reading must not make the run look killed.
        overview.is_live = is_open and (was_live or folder.has_writer())
        if tally.bookmark != self._saved and (saves or not overview.is_live):
            cache.save(folder, OVERVIEW, tally)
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
        stored = cache.load(self.folder, OVERVIEW, _Tally)
        with suppress(OSError, ValueError):
            if stored is not None and stored.bookmark.holds(self.folder, run_id):
                self._saved = stored.bookmark
                return stored
        return _Tally()


def _has_torn_end(folder: RunFolder) -> bool:
    return bytes_after(folder, owners_end(folder), guests=False) > 0


def _with_guests(tally: _Tally) -> Overview:
    """Return the whole overview, which later readings leave as it is."""
    overview = Overview(**{name: copy.copy(value) for name, value in msgspec.structs.asdict(tally.overview).items()})
    overview.attempts = list(map(copy.copy, overview.attempts))
    guests = [guest for _, guest in sorted(tally.guests.items(), key=lambda item: (item[1].attempt, item[0]))]
    overview.logged = _joined([overview.own_curves, *(guest.curves for guest in guests)])
    attempts = {attempt.number: attempt for attempt in overview.attempts}
    for guest in guests:
        if attempt := attempts.get(guest.attempt):
            attempt.not_finite, attempt.nans = guest.not_finite | attempt.not_finite, guest.nans | attempt.nans
        overview.params |= {key: value for key, value in guest.params.items() if key not in overview.params}
        for key, value in guest.summary.items():
            if guest.attempt >= tally.summary_attempts.get(key, 0):
                overview.summary[key] = value
    return overview


def _joined(parts: Iterable[dict[str, Outline]]) -> dict[str, Outline]:
    curves: dict[str, Outline] = {}
    for part in parts:
        shared = {key: part[key]._replace(may_go_back=True) for key in part.keys() & curves.keys()}
        _lengthen(curves, (part | shared).items())  # Nobody knows in which order several writers' points came.
    return curves


def _read_on(tally: _Tally, folder: NumberedFolder) -> Position:
    """Take in the lines after the bookmark, and return where they end."""
    overview, end = tally.overview, tally.bookmark.position
    lineage = overview.lineage()
    is_outdated = False
    for batch in batches_of(read_chunks(folder, end)):
        end = batch.end
        if isinstance(batch.log, GuestLog):
            if batch.log.attempt not in lineage.numbers:
                lineage = overview.lineage()
            _add_guests_facts(tally, batch, batch.log.name, lineage.attempt_of(batch.log))
        else:
            _add_owners_facts(overview, batch, batch.log)
            is_outdated = is_outdated or any(type(record) is Parent for record in batch.others)
            if any(type(record) is Resume for record in batch.others):
                before, lineage = lineage, overview.lineage()
                is_outdated = is_outdated or _changes_results(
                    before, lineage, END if tally.guests else tally.last_result
                )
        _add_facts(overview, batch)
        if not is_outdated:
            _add_results(tally, batch, lineage)
    if is_outdated:
        _add_results_again(tally, folder, end)
    return end


def _changes_results(before: Lineage, after: Lineage, last_result: Place) -> bool:
    known = len(before.ancestry)
    return any(new.to <= last_result for new in after.ancestry[known:]) or after.ancestry[:known] != before.ancestry


def _add_results_again(tally: _Tally, folder: NumberedFolder, end: Position) -> None:
    overview, lineage = tally.overview, tally.overview.lineage()
    start = _still_true(folder, lineage, overview.parent)
    overview.own_curves, overview.summary = start.overview.own_curves, start.overview.summary
    tally.summary_attempts = start.summary_attempts
    for guest in tally.guests.values():
        guest.curves, guest.summary = {}, {}
    for batch in batches_of(read_chunks(folder, msgspec.structs.replace(start.bookmark.position, guests={}), end)):
        _add_results(tally, batch, lineage)


def _still_true(folder: NumberedFolder, lineage: Lineage, parent: Parent | None) -> _Tally:
    """Return the latest tally in the run's bucket that no resume has changed. Its points need not be fetched."""
    run_id = folder.read_manifest().id
    for stored in folder.mirror.overviews_of(run_id) if folder.mirror else ():
        tally = cache.parse(stored, _Tally)
        if tally is None or tally.overview.parent != parent:
            continue
        is_true = not _changes_results(tally.overview.lineage(), lineage, tally.last_result)
        if is_true and tally.bookmark.holds(folder, run_id):
            return tally
    return _Tally()


def _add_facts(overview: Overview, batch: Batch) -> None:
    """Take in what no resume supersedes, whoever has logged it."""
    for record in batch.others:
        if type(record) is Lost:
            overview.lost_points += record.count
        elif type(record) is Axis:
            overview.axes.pop(record.pattern, None)
            overview.axes[record.pattern] = record.axis
        elif record._collection:
            overview.media += 1
    for layout in batch.rows.layouts:
        overview.keys_ever_logged.update(dict.fromkeys(layout))
    _lengthen(overview.readings, outlines_of(batch.readings, batch.readings.points(), 0))
    overview.other_records += len(batch.others) - len(batch.readings.step)
    overview.damaged_lines += batch.damaged
    overview.unknown_lines += batch.unknown


def _add_guests_facts(tally: _Tally, batch: Batch, name: str, attempt: int) -> None:
    guest = tally.guests.setdefault(name, _Guest(attempt))
    tally.overview.guests[name] = any(type(record) is End for record in batch.others)
    for record in batch.others:
        if type(record) is Params:
            guest.params.update(record.values)
    _note_broken_values(guest, batch.rows)


def _add_owners_facts(overview: Overview, batch: Batch, number: int) -> None:
    if not overview.attempts or overview.attempts[-1].number != number:
        overview.attempts.append(Attempt(number, trains=not overview.attempts))
    attempt = overview.attempts[-1]
    for record in batch.others:
        _add_fact(overview, attempt, record)
    if batch.last_time is not None:
        attempt.last_time = batch.last_time
    if len(batch.rows.time):
        attempt.point_time, attempt.step = float(batch.rows.time[-1]), int(batch.rows.step[-1])
    _note_broken_values(attempt, batch.rows)


def _note_broken_values(writer: Attempt | _Guest, rows: Rows) -> None:
    if not np.isfinite(rows.values).all():
        points = rows.points()
        writer.not_finite = dict(first_among(rows, points, ~np.isfinite(points.values))) | writer.not_finite
        writer.nans = dict(first_among(rows, points, np.isnan(points.values))) | writer.nans


def _add_fact(overview: Overview, attempt: Attempt, record: Any) -> None:
    match record:
        case Start():
            attempt.id, attempt.script, attempt.start_time = record.id, record.script, record.time
        case Resume() if record.to <= record.start and record.start.attempt == attempt.number:
            attempt.trains = True
            overview.resumes.append(record)
        case Goal() if not record.source or overview.goal is None or overview.goal.source:
            overview.goal = record
        case Provenance():
            attempt.has_provenance = True
        case Parent():
            overview.parent = record
        case End():
            attempt.end = record
        case Failure():
            attempt.failure = record
        case Params():
            overview.params.update(record.values)


def _add_results(tally: _Tally, batch: Batch, lineage: Lineage) -> None:
    """Take in the points and the summaries that are in force."""
    overview, rows, number = tally.overview, batch.rows, lineage.attempt_of(batch.log)
    outlines = outlines_of(rows, rows.points(lineage.keeps(batch.log, rows)), number, overview.branched)
    summaries = [record for record in batch.others if type(record) is Summary]
    summary = {key: value for kept in lineage.kept(batch.log, summaries) for key, value in kept.values.items()}
    if isinstance(batch.log, GuestLog):
        guest = tally.guests[batch.log.name]
        _lengthen(guest.curves, outlines)
        guest.summary |= summary
        return
    _lengthen(overview.own_curves, outlines)
    overview.summary |= summary
    tally.summary_attempts |= dict.fromkeys(summary, number)
    last_seq = max([int(rows.seq.max(initial=-1)), *(summary.seq for summary in summaries)])
    if last_seq >= 0:
        tally.last_result = max(tally.last_result, Place(number, last_seq))


def _lengthen(curves: dict[str, Outline], later: Iterable[tuple[str, Outline]]) -> None:
    for key, outline in later:
        curves[key] = curves[key].followed_by(outline) if key in curves else outline
