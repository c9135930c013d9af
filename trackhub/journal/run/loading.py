"""Reading a whole run into memory."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import read_labels
from trackhub.journal.reader import Chunk, Position, bytes_after, end_position, read_chunks, read_status
from trackhub.journal.records import (
    KINDS,
    Axis,
    End,
    Entry,
    Failure,
    Lost,
    Merge,
    Params,
    Provenance,
    Restart,
    Rewind,
    Scalars,
    Start,
    Summary,
    SystemMetrics,
)
from trackhub.journal.run import Run, Series
from trackhub.journal.run.columns import NO_ITERATION, Columns, Curve
from trackhub.journal.run.progress import Progress
from trackhub.journal.run.superseding import Mark, Track, in_force, supersede
from trackhub.support.notices import warn
from trackhub.support.paths import StrPath

_JUST_BEFORE = 0.5


def read_run(path: StrPath, superseded: bool = False) -> Run:
    """Read a run folder, whether the run is live, finished or dead. Damage costs the lines that it hit, and warns.

    With `superseded`, each series has every point ever logged, in journal order.
    """
    folder = RunFolder(path)
    manifest = folder.read_manifest()
    labels = read_labels(folder, manifest)
    run = Run(folder.path, manifest.id, labels.name, *read_status(folder))
    run.project, run.group, run.tags, run.notes = labels.project, labels.group, labels.tags, labels.notes
    loader = _Loader(folder, run)
    for chunk in read_chunks(folder, Position()):
        loader.add(chunk)
    loader.finish(superseded)
    has_torn_end = run.status == "killed" and bytes_after(folder, end_position(folder)) > 0
    if has_torn_end:
        run.damaged_lines += 1
    if run.damaged_lines:
        warn(f"{run.path}: skipped {run.damaged_lines} damaged journal line(s)")
    if run.unknown_lines:
        warn(f"{run.path}: skipped {run.unknown_lines} record(s) that a later trackhub wrote; upgrade to read them")
    return run


class _Placed(NamedTuple):
    place: float
    record: Any


class _Loader:
    """Fills a `Run` from the journal's chunks. A record's place starts as its number in the journal."""

    def __init__(self, folder: RunFolder, run: Run) -> None:
        self._folder = folder
        self._run = run
        self._count = 0
        self._segment: int | None = None
        self._marks: list[Mark] = []
        self._scalars = Columns()
        self._system_metrics = Columns()
        self._summaries: list[_Placed] = []
        self._ends: list[_Placed] = []
        self._keyed: list[_Placed] = []

    def add(self, chunk: Chunk) -> None:
        self._run.damaged_lines += chunk.damaged
        self._run.unknown_lines += len(chunk.unknown)
        if chunk.end.segment != self._segment:  # The attempt begins here even if its first line is damaged.
            self._segment = chunk.end.segment
            self._marks.append(Mark(self._count - _JUST_BEFORE, Start(0.0)))
            self._run.error, self._run.status_is_guess = None, False
        places = range(self._count, self._count + len(chunk.records))
        self._count += len(chunk.records)
        scalars = [record for record in chunk.records if type(record) is Scalars]
        if len(scalars) == len(chunk.records):
            self._scalars.add(scalars, places)
            return
        scalar_places = []
        for place, record in zip(places, chunk.records, strict=True):
            if type(record) is Scalars:
                scalar_places.append(place)
            else:
                self._add_record(place, record)
        self._scalars.add(scalars, scalar_places)

    def _add_record(self, place: int, record: Entry) -> None:
        run = self._run
        match record:
            case Start():
                run.start_times.append(record.time)
            case End():
                run.status_is_guess = record.guessed
                self._ends.append(_Placed(place, record))
            case Lost():
                run.lost_points += record.count
            case Rewind() | Restart():
                self._marks.append(Mark(place, record))
            case Params():
                run.params.update(record.values)
                run.param_history.append(record)
            case SystemMetrics():
                self._system_metrics.add([record], [place])
            case Summary():
                self._summaries.append(_Placed(place, record))
            case Axis():
                run.axes.pop(record.pattern, None)
                run.axes[record.pattern] = record.axis
            case Provenance():
                run.provenance.append(record.values | record.private)
            case Failure():
                run.error = record
            case _ if record.collection:
                self._add_keyed(place, record)

    def _add_keyed(self, place: int, record: Any) -> None:
        if record.has_blob:
            try:
                record.path = str(self._folder.blob(record.path))
            except (ValueError, OSError):
                self._run.damaged_lines += 1
                return
        self._keyed.append(_Placed(place, record))

    def finish(self, superseded: bool) -> None:
        """Work out what is in force, and put the series into the run."""
        lists: dict[tuple[str, str], list[_Placed]] = defaultdict(list)
        for placed in self._keyed if superseded else self._in_logged_order(self._keyed):
            lists[placed.record.collection, placed.record.key].append(placed)
        list_tracks = {name: _track_of(name[1], placed) for name, placed in lists.items()}
        summary_track = _track_of("", self._summaries)

        has_resumed = any(_may_supersede(mark) for mark in self._marks[1:])
        if has_resumed and not superseded:
            curves = list(self._scalars.curves())
            curve_tracks = [self._track_of_curve(curve) for curve in curves]
            iterations = self._iterations([*self._ends, *self._summaries, *chain.from_iterable(lists.values())])
            supersede([*curve_tracks, *list_tracks.values(), summary_track], iterations, self._marks)
            for curve, track in zip(curves, curve_tracks, strict=True):
                self._add_curve(self._scalars, curve, in_force(track, self._marks))
        else:
            for curve in self._scalars.curves():
                self._add_curve(self._scalars, curve, slice(None) if superseded else self._without_repeats(curve))
        self._add_system_metrics()

        for record_class in KINDS.values():
            if record_class.collection:
                setattr(self._run, record_class.collection, {})
        for (collection, key), placed_records in lists.items():
            kept = range(len(placed_records)) if superseded else in_force(list_tracks[collection, key], self._marks)
            if len(kept):
                getattr(self._run, collection)[key] = [placed_records[index].record for index in kept]
        for index in in_force(summary_track, self._marks):
            self._run.summary.update(self._summaries[index].record.values)

    def _iterations(self, others: list[_Placed]) -> Progress:
        """Return the trainer's iteration at each record that notes it."""
        noted = [(place, record.at) for place, record in others if record.at is not None]
        places = np.concatenate([self._scalars.places, np.array([place for place, _ in noted], np.float64)])
        iterations = np.concatenate([self._scalars.iterations, np.array([at for _, at in noted], np.int64)])
        order = np.lexsort([iterations, places])
        order = order[iterations[order] != NO_ITERATION]
        return Progress(places[order], iterations[order])

    def _track_of_curve(self, curve: Curve) -> Track:
        columns, rows = self._scalars, curve.rows
        return Track(curve.key, columns.places[rows], columns.steps[rows])

    def _without_repeats(self, curve: Curve) -> Any:
        steps = self._scalars.steps[curve.rows]
        only_rises = (steps[1:] > steps[:-1]).all()
        return slice(None) if only_rises else in_force(self._track_of_curve(curve), self._marks)

    def _add_curve(self, columns: Columns, curve: Curve, kept: Any) -> None:
        rows = curve.rows[kept]
        if len(rows):
            self._run.scalars[curve.key] = Series(columns.steps[rows], curve.values[kept], columns.times[rows])

    def _add_system_metrics(self) -> None:
        for curve in self._system_metrics.curves():
            while curve.key in self._run.scalars:  # The user has logged a curve of that name.
                curve = curve._replace(key=f"{curve.key} (sampled)")
            by_step = np.argsort(self._system_metrics.steps[curve.rows], kind="stable")
            self._add_curve(self._system_metrics, curve, by_step)

    def _in_logged_order(self, keyed: list[_Placed]) -> list[_Placed]:
        """Move each record back to where it was logged: one that had to be encoded reaches the journal late."""
        if not any(isinstance(mark.record, Rewind | Restart) for mark in self._marks):
            return keyed
        by_time = sorted(keyed, key=lambda placed: placed.record.time)
        moved = []
        for rank, (next_place, placed) in enumerate(zip(self._next_places(by_time), by_time, strict=True)):
            # Each gets a place of its own, in the half step before the record that was logged next.
            moved.append(_Placed(next_place - _JUST_BEFORE * (1 - (rank + 1) / (len(keyed) + 1)), placed.record))
        return sorted(moved, key=lambda placed: placed.place)

    def _next_places(self, keyed: list[_Placed]) -> Iterator[float]:
        """For each record, yield the place of the next one of its attempt among those that are never late."""
        others: list[_Placed | Mark] = [*self._marks, *self._summaries, *self._ends]
        places = np.concatenate([self._scalars.places, [other.place for other in others], [self._count]])
        times = np.concatenate([self._scalars.times, [other.record.time for other in others], [np.inf]])
        order = places.argsort(kind="stable")
        places, times = places[order], times[order]
        starts = [mark.place for mark in self._marks if isinstance(mark.record, Start)]
        borders = [*places.searchsorted(starts), len(places)]
        for first, last in pairwise(borders):
            times[first:last] = np.maximum.accumulate(times[first:last])  # Each attempt has its own clock.
        for place, record in keyed:
            first = borders[bisect(starts, place) - 1]
            in_journal = places.searchsorted(place)
            yield places[first + times[first:in_journal].searchsorted(record.time, side="right")]


def _may_supersede(mark: Mark) -> bool:
    return not isinstance(mark.record, Rewind) or mark.record.step is not None


def _track_of(key: str, placed_records: list[_Placed]) -> Track:
    records = [placed.record for placed in placed_records]
    by_step = all(record.collection and record.merge is Merge.BY_STEP for record in records)
    return Track(
        key,
        np.array([placed.place for placed in placed_records], np.float64),
        np.array([record.step if by_step else 0 for record in records], np.int64),
        by_step,
    )
