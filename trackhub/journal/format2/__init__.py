"""Journals of formats 1 and 2, rewritten as format 3. This is frozen: stored runs depend on every rule in it.

Those formats stored a resume as a bare step, and left it to readers to work out what it superseded. Here that is done
once. A record that stays in force gets its number, and one that is superseded gets none.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from trackhub.journal.encoding import encode
from trackhub.journal.folder import RunFolder
from trackhub.journal.format2.progress import Progress
from trackhub.journal.format2.superseding import Marker, Track, in_force, supersede
from trackhub.journal.reader import Position, read_chunks
from trackhub.journal.records import End, Logged, Merge, Place, Restart, Resume, Rewind, Scalars, Start, Summary
from trackhub.journal.rows import NO_ITERATION, Rows

_JUST_BEFORE = 0.5
_DAMAGED_LINE = b"?\n"


class _Placed(NamedTuple):
    """A record, its number in the journal, and its place: that number, or less if it was logged earlier."""

    place: float
    number: int
    record: Any


def rewritten(folder: RunFolder, end: Position) -> dict[int, bytes]:
    """Return the lines of each segment up to `end`, as format 3 would have them."""
    journal = _Journal(folder, end)
    superseded = journal.superseded()
    # Twice the place leaves a whole number for a record that was logged just before another.
    seqs = {placed.number: int(2 * placed.place) + 1 for placed in journal.keyed_as_logged}
    lines: dict[int, list[bytes]] = defaultdict(list)
    number = 0
    for chunk in read_chunks(folder, Position(), end):
        segment = chunk.end.segment
        start = Place(segment, 0)
        records: list[Any] = [] if segment in lines else [Resume(0.0, start, start, 0)]  # Every attempt trained.
        for record in chunk.records:
            if isinstance(record, Logged):
                records += _numbered(record, seqs.get(number, 2 * number + 1), superseded.get(number))
            else:
                records.append(record)
            number += 1
        lines[segment] += [encode(records[:-1]), encode(records[-1:])]  # The last one says when a killed run ended.
        lines[segment] += [_DAMAGED_LINE * chunk.damaged, *(line + b"\n" for line in chunk.unknown)]
    return {segment: b"".join(parts) for segment, parts in lines.items()}


def _numbered(record: Any, seq: int, superseded_keys: set[str] | None) -> list[Any]:
    if superseded_keys is None:
        record.seq = seq
        return [record]
    if type(record) is not Scalars:
        return [record]
    kept = {key: value for key, value in record.values.items() if key not in superseded_keys}
    gone = {key: value for key, value in record.values.items() if key in superseded_keys}
    return [replace(record, values=values, seq=number) for values, number in ((kept, seq), (gone, -1)) if values]


class _Journal:
    """All that the old rules look at."""

    def __init__(self, folder: RunFolder, end: Position) -> None:
        self._markers: list[Marker] = []
        self._summaries: list[_Placed] = []
        self._ends: list[_Placed] = []
        self._keyed: list[_Placed] = []
        self._count = 0
        rows, segment = [Rows.of([])], None
        for chunk in read_chunks(folder, Position(), end):
            if chunk.end.segment != segment:  # An attempt begins here even if its first line is damaged.
                segment = chunk.end.segment
                self._markers.append(Marker(self._count - _JUST_BEFORE, Start(0.0)))
            for record in chunk.lines:
                self._add(record)
            rows += chunk.rows
        self._rows = Rows.joined(rows)
        self._places = self._rows.seq.astype(np.float64)
        self.keyed_as_logged = self._in_logged_order()

    def _add(self, record: Any) -> None:
        number = self._count
        self._count += 1
        if type(record) is Scalars:
            record.seq = number
        elif isinstance(record, Rewind | Restart):
            self._markers.append(Marker(number, record))
        elif isinstance(record, Summary | End):
            (self._ends if isinstance(record, End) else self._summaries).append(_Placed(number, number, record))
        elif getattr(record, "_collection", None):
            self._keyed.append(_Placed(number, number, record))

    def superseded(self) -> dict[int, set[str]]:
        """Return, by the record's number, the keys that are superseded in each record that has any."""
        markers = self._markers
        has_rewound = any(not isinstance(marker.record, Start) for marker in markers)
        keyed = self.keyed_as_logged if has_rewound else self._keyed
        lists: dict[tuple[str, str], list[_Placed]] = defaultdict(list)
        for placed in keyed:
            lists[placed.record._collection, placed.record.key].append(placed)
        lists["", ""] = self._summaries
        series = [*self._curves(), *(_track_of(key, placed) for (_, key), placed in lists.items())]
        if any(not isinstance(marker.record, Rewind) or marker.record.step is not None for marker in markers[1:]):
            iterations = self._iterations([*self._ends, *self._summaries, *keyed])
            supersede([track for track, _ in series], iterations, markers)
        superseded = defaultdict(set)
        for track, numbers in series:
            for number in np.delete(numbers, in_force(track, markers)).tolist():
                superseded[number].add(track.key)
        return dict(superseded)

    def _curves(self) -> Iterator[tuple[Track, NDArray[np.int64]]]:
        points = self._rows.points()
        for key, span in points.by_key():
            rows = points.rows[span]
            yield Track(key, self._places[rows], self._rows.step[rows]), self._rows.seq[rows]

    def _iterations(self, others: list[_Placed]) -> Progress:
        """Return the trainer's iteration at each record that notes it."""
        noted = [placed for placed in others if placed.record.at is not None]
        places = np.concatenate([self._places, np.array([placed.place for placed in noted], np.float64)])
        iterations = np.concatenate([self._rows.at, np.array([placed.record.at for placed in noted], np.int64)])
        order = np.lexsort([iterations, places])
        order = order[iterations[order] != NO_ITERATION]
        return Progress(places[order], iterations[order])

    def _in_logged_order(self) -> list[_Placed]:
        """Move each record back to where it was logged: one that had to be encoded reached the journal late."""
        by_time = sorted(self._keyed, key=lambda placed: placed.record.time)
        moved = []
        for rank, (next_place, placed) in enumerate(zip(self._next_places(by_time), by_time, strict=True)):
            # Each gets a place of its own, in the half step before the record that was logged next.
            moved.append(placed._replace(place=next_place - _JUST_BEFORE * (1 - (rank + 1) / (len(by_time) + 1))))
        return sorted(moved, key=lambda placed: placed.place)

    def _next_places(self, keyed: list[_Placed]) -> Iterator[float]:
        """For each record, yield the place of the next one of its attempt among those that are never late."""
        others: list[_Placed | Marker] = [*self._markers, *self._summaries, *self._ends]
        places = np.concatenate([self._places, [other.place for other in others], [self._count]])
        times = np.concatenate([self._rows.time, [other.record.time for other in others], [np.inf]])
        order = places.argsort(kind="stable")
        places, times = places[order], times[order]
        starts = [marker.place for marker in self._markers if isinstance(marker.record, Start)]
        borders = [*places.searchsorted(starts), len(places)]
        for first, last in pairwise(borders):
            times[first:last] = np.maximum.accumulate(times[first:last])  # Each attempt has its own clock.
        for place, _, record in keyed:
            first = borders[bisect(starts, place) - 1]
            in_journal = places.searchsorted(place)
            yield places[first + times[first:in_journal].searchsorted(record.time, side="right")]


def _track_of(key: str, series: Sequence[_Placed]) -> tuple[Track, NDArray[np.int64]]:
    records = [placed.record for placed in series]
    by_step = all(record._collection and record._merge is Merge.BY_STEP for record in records)
    places = np.array([placed.place for placed in series], np.float64)
    steps = np.array([record.step if by_step else 0 for record in records], np.int64)
    return Track(key, places, steps, by_step), np.array([placed.number for placed in series], np.int64)
