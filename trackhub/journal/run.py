"""A whole run, read into memory."""

from __future__ import annotations

import struct
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.folder import RunFolder
from trackhub.journal.reader import Position, bytes_after, end_position, read_chunks, read_status
from trackhub.journal.records import Artifact, Histogram, Image, Lost, Params, Record, Scalars, Start, Status, Text
from trackhub.support.notices import warn
from trackhub.support.paths import StrPath

if TYPE_CHECKING:
    import pandas

Stepped = TypeVar("Stepped", Text, Histogram, Image)


@dataclass(frozen=True, eq=False)
class Series:
    """One curve: a value and a wall time for each step, in rising order of step."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    times: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.steps)


@dataclass(eq=False, repr=False)
class Run:
    """What a run folder holds, less the points that a resume or a repeated step has superseded."""

    path: Path
    id: str
    name: str
    status: Status
    end_time: float | None
    start_times: list[float] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    param_history: list[Params] = field(default_factory=list)
    scalars: dict[str, Series] = field(default_factory=dict)
    texts: dict[str, list[Text]] = field(default_factory=dict)
    histograms: dict[str, list[Histogram]] = field(default_factory=dict)
    images: dict[str, list[Image]] = field(default_factory=dict)
    artifacts: dict[str, list[Artifact]] = field(default_factory=dict)
    lost_points: int = 0
    damaged_lines: int = 0

    def __repr__(self) -> str:
        return f"<Run {self.name!r}, {self.status}: {len(self.scalars)} curves, {len(self.params)} params>"

    def to_pandas(self) -> pandas.DataFrame:
        """The scalars as a table with a row per point: `key`, `step`, `value`, `time`. Needs pandas."""
        import pandas

        tables = [
            pandas.DataFrame({"key": key, "step": series.steps, "value": series.values, "time": series.times})
            for key, series in self.scalars.items()
        ]
        empty = pandas.DataFrame(columns=["key", "step", "value", "time"])
        return pandas.concat(tables or [empty], ignore_index=True)


def read_run(path: StrPath) -> Run:
    """Read a run folder, whether the run is live, finished or dead. Damage costs the lines that it hit, and warns."""
    folder = RunFolder(path)
    manifest = folder.read_manifest()
    run = Run(folder.path, manifest.id, manifest.name, *read_status(folder))
    curves = _Curves()
    media: dict[tuple[type, str], list[tuple[int, Any]]] = defaultdict(list)
    for records, damaged, (segment, _) in read_chunks(folder, Position()):
        run.damaged_lines += damaged
        for record in curves.take_scalars(records, segment):
            if isinstance(record, Image | Artifact):
                try:
                    record.path = str(folder.blob(record.path))
                except (ValueError, OSError):
                    run.damaged_lines += 1
                    continue
            if isinstance(record, Start):
                run.start_times.append(record.time)
            elif isinstance(record, Lost):
                run.lost_points += record.count
            elif isinstance(record, Params):
                run.params.update(record.values)
                run.param_history.append(record)
            elif isinstance(record, Artifact):
                run.artifacts.setdefault(record.key, []).append(record)
            elif isinstance(record, Text | Histogram | Image):
                media[type(record), record.key].append((segment, record))
    run.damaged_lines += run.status == "killed" and bytes_after(folder, end_position(folder)) > 0  # A torn end.
    run.scalars = curves.build()
    run.texts, run.histograms, run.images = _current(media, Text), _current(media, Histogram), _current(media, Image)
    if run.damaged_lines:
        warn(f"{run.path}: skipped {run.damaged_lines} damaged journal line(s)")
    return run


class _Curves:
    """Gathers scalars in columns, a chunk at a time: a statement per record would cost more than decoding it."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = defaultdict(count().__next__)
        self._segments, self._steps, self._times, self._widths = array("q"), array("q"), array("d"), array("q")
        self._keys, self._values = array("I"), array("d")

    def take_scalars(self, records: list[Record], segment: int) -> list[Record]:
        """Keep the scalars, and return the other records."""
        scalars = [record for record in records if type(record) is Scalars]
        rows = [record.values for record in scalars]
        self._segments += array("q", [segment]) * len(scalars)
        _extend(self._steps, [record.step for record in scalars])
        _extend(self._times, [record.time for record in scalars])
        _extend(self._widths, list(map(len, rows)))
        _extend(self._keys, list(map(self._numbers.__getitem__, chain.from_iterable(rows))))
        _extend(self._values, list(chain.from_iterable(map(dict.values, rows))))
        return [record for record in records if type(record) is not Scalars] if len(scalars) < len(records) else []

    def build(self) -> dict[str, Series]:
        segments, steps, times, values = map(np.asarray, (self._segments, self._steps, self._times, self._values))
        keys = np.asarray(self._keys).astype(np.min_scalar_type(len(self._numbers)))  # Narrow keys sort in linear time.
        by_key = np.split(keys.argsort(kind="stable"), np.bincount(keys).cumsum())
        row_of_point = np.repeat(np.arange(len(steps)), self._widths)
        curves = {}
        for key, points in zip(self._numbers, by_key, strict=False):
            rows = row_of_point[points]
            series = Series(steps[rows], values[points], times[rows])
            if (series.steps[1:] <= series.steps[:-1]).any():  # Where steps only rise, nothing is superseded.
                kept = _surviving(segments[rows], series.steps)
                series = Series(series.steps[kept], series.values[kept], series.times[kept])
            curves[key] = series
        return curves


def _extend(column: array[Any], numbers: list[Any]) -> None:
    """As `column.extend`, which converts numbers several times more slowly."""
    column.frombytes(struct.pack(f"{len(numbers)}{column.typecode}", *numbers))


def _current(media: dict[tuple[type, str], list[tuple[int, Any]]], kind: type[Stepped]) -> dict[str, list[Stepped]]:
    result = {}
    for (found, key), entries in media.items():
        if found is kind:
            segments, steps = np.array([(segment, record.step) for segment, record in entries]).T
            result[key] = [entries[index][1] for index in _surviving(segments, steps)]
    return result


def _surviving(segments: NDArray[np.int64], steps: NDArray[np.int64]) -> NDArray[np.intp]:
    """Of one series' points in journal order, the indices of those still in force, by step.

    A segment's first point supersedes earlier points from its step on; at a repeated step the last point wins.
    """
    ceiling = np.full(len(steps), np.iinfo(np.int64).max)
    firsts = np.flatnonzero(np.diff(segments)) + 1
    ceiling[firsts - 1] = steps[firsts]
    kept = np.flatnonzero(steps < np.minimum.accumulate(ceiling[::-1])[::-1])
    kept = kept[np.argsort(steps[kept], kind="stable")]
    return np.delete(kept, np.flatnonzero(steps[kept][1:] == steps[kept][:-1]))
