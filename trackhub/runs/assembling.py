"""Making a `Run` of a journal's contents."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Any

import msgspec
import numpy as np

from trackhub.journal.folder import PrunedError, RunFolder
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
    Start,
    Summary,
)
from trackhub.runs import Run, Series
from trackhub.runs.columns import NO_ITERATION, Columns
from trackhub.runs.contents import Contents, Placed
from trackhub.runs.progress import Progress
from trackhub.runs.superseding import Mark, Track, in_force, supersede

_JUST_BEFORE = 0.5


class Assembler:
    """Fills a `Run`, and leaves the contents as they are. Without `blobs_in`, records keep their relative paths."""

    def __init__(self, run: Run, contents: Contents, blobs_in: RunFolder | None) -> None:
        self._run = run
        self._folder = blobs_in
        self._count = contents.records
        self._scalars = contents.scalars
        self._system_metrics = contents.system_metrics
        self._marks = [Mark(first - _JUST_BEFORE, Start(0.0)) for first in contents.attempts.values()]
        self._last_attempt = max(contents.attempts.values(), default=0)
        self._summaries: list[Placed] = []
        self._ends: list[Placed] = []
        self._keyed: list[Placed] = []
        run.damaged_lines, run.unknown_lines = contents.damaged, contents.unknown
        for place, record in contents.others:
            self._add_record(place, record)
        self._marks.sort(key=lambda mark: mark.place)

    def _add_record(self, place: float, record: Entry) -> None:
        run = self._run
        match record:
            case Start():
                run.start_times.append(record.time)
            case End():
                run.status_is_guess = record.guessed and place >= self._last_attempt
                self._ends.append(Placed(place, record))
            case Lost():
                run.lost_points += record.count
            case Rewind() | Restart():
                self._marks.append(Mark(place, record))
            case Params():
                run.params.update(record.values)
                run.param_history.append(record)
            case Summary():
                self._summaries.append(Placed(place, record))
            case Axis():
                run.axes.pop(record.pattern, None)
                run.axes[record.pattern] = record.axis
            case Provenance():
                run.provenance.append(record.values | record.private)
            case Failure() if place >= self._last_attempt:
                run.error = record
            case _ if record._collection:
                self._add_keyed(place, record)

    def _add_keyed(self, place: float, record: Any) -> None:
        if record._has_blob and self._folder:
            try:
                record = msgspec.structs.replace(record, path=str(self._folder.blob(record.path)))
            except PrunedError:
                return
            except (ValueError, OSError):
                self._run.damaged_lines += 1
                return
        self._keyed.append(Placed(place, record))

    def finish(self, superseded: bool, is_wanted: Callable[[str], bool]) -> None:
        """Work out what is in force, and put the series into the run. Of the curves, it gets the wanted keys."""
        lists: dict[tuple[str, str], list[Placed]] = defaultdict(list)
        for placed in self._keyed if superseded else self._in_logged_order(self._keyed):
            lists[placed.record._collection, placed.record.key].append(placed)
        list_tracks = {name: _track_of(name[1], placed) for name, placed in lists.items()}
        summary_track = _track_of("", self._summaries)

        keys = list(filter(is_wanted, self._scalars.rows))
        has_resumed = any(_may_supersede(mark) for mark in self._marks[1:])
        if has_resumed and not superseded:
            tracks = {key: self._track_of_curve(key) for key in self._scalars.rows}
            iterations = self._iterations([*self._ends, *self._summaries, *chain.from_iterable(lists.values())])
            supersede([*tracks.values(), *list_tracks.values(), summary_track], iterations, self._marks)
            for key in keys:
                self._add_curve(self._scalars, key, in_force(tracks[key], self._marks))
        else:
            for key in keys:
                self._add_curve(self._scalars, key, slice(None))
                if not superseded and not _only_rises(self._run.scalars[key]):
                    self._add_curve(self._scalars, key, in_force(self._track_of_curve(key), self._marks))
        self._add_system_metrics(is_wanted)

        for record_class in KINDS.values():
            if record_class._collection:
                setattr(self._run, record_class._collection, {})
        for (collection, key), placed_records in lists.items():
            kept = range(len(placed_records)) if superseded else in_force(list_tracks[collection, key], self._marks)
            if len(kept):
                getattr(self._run, collection)[key] = [placed_records[index].record for index in kept]
        for index in in_force(summary_track, self._marks):
            self._run.summary.update(self._summaries[index].record.values)

    def _iterations(self, others: list[Placed]) -> Progress:
        """Return the trainer's iteration at each record that notes it."""
        noted = [(place, record.at) for place, record in others if record.at is not None]
        places = np.concatenate([self._scalars.places.array(), np.array([place for place, _ in noted], np.float64)])
        iterations = np.concatenate([self._scalars.iterations.array(), np.array([at for _, at in noted], np.int64)])
        order = np.lexsort([iterations, places])
        order = order[iterations[order] != NO_ITERATION]
        return Progress(places[order], iterations[order])

    def _track_of_curve(self, key: str) -> Track:
        rows = self._scalars.rows[key].array()
        return Track(key, self._scalars.places.array()[rows], self._scalars.steps.array()[rows])

    def _add_curve(self, columns: Columns, key: str, kept: Any, name: str | None = None) -> None:
        rows = columns.rows[key].array()[kept]
        if len(rows):
            values = columns.values[key].array()[kept]
            self._run.scalars[name or key] = Series(columns.steps.array()[rows], values, columns.times.array()[rows])

    def _add_system_metrics(self, is_wanted: Callable[[str], bool]) -> None:
        columns = self._system_metrics
        for key, rows in columns.rows.items():
            name = key
            while name in self._scalars.rows:  # The user has logged a curve of that name.
                name = f"{name} (sampled)"
            if is_wanted(name):
                self._add_curve(columns, key, np.argsort(columns.steps.array()[rows.array()], kind="stable"), name)

    def _in_logged_order(self, keyed: list[Placed]) -> list[Placed]:
        """Move each record back to where it was logged: one that had to be encoded reaches the journal late."""
        if not any(isinstance(mark.record, Rewind | Restart) for mark in self._marks):
            return keyed
        by_time = sorted(keyed, key=lambda placed: placed.record.time)
        moved = []
        for rank, (next_place, placed) in enumerate(zip(self._next_places(by_time), by_time, strict=True)):
            # Each gets a place of its own, in the half step before the record that was logged next.
            moved.append(Placed(next_place - _JUST_BEFORE * (1 - (rank + 1) / (len(keyed) + 1)), placed.record))
        return sorted(moved, key=lambda placed: placed.place)

    def _next_places(self, keyed: list[Placed]) -> Iterator[float]:
        """For each record, yield the place of the next one of its attempt among those that are never late."""
        others: list[Placed | Mark] = [*self._marks, *self._summaries, *self._ends]
        places = np.concatenate([self._scalars.places.array(), [other.place for other in others], [self._count]])
        times = np.concatenate([self._scalars.times.array(), [other.record.time for other in others], [np.inf]])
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


def _only_rises(series: Series) -> bool:
    return bool((series.steps[1:] > series.steps[:-1]).all())


def _may_supersede(mark: Mark) -> bool:
    return not isinstance(mark.record, Rewind) or mark.record.step is not None


def _track_of(key: str, placed_records: list[Placed]) -> Track:
    records = [placed.record for placed in placed_records]
    by_step = all(record._collection and record._merge is Merge.BY_STEP for record in records)
    return Track(
        key,
        np.array([placed.place for placed in placed_records], np.float64),
        np.array([record.step if by_step else 0 for record in records], np.int64),
        by_step,
    )
