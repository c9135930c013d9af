"""A whole run, read into memory."""

from __future__ import annotations

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.folder import RunFolder, StrPath
from trackhub.journal.reader import Position, read_chunks, read_status
from trackhub.journal.records import Artifact, Histogram, Image, Lost, Params, Record, Scalars, Start, Status, Text
from trackhub.notices import warn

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
    run.scalars = curves.build()
    run.texts, run.histograms, run.images = _current(media, Text), _current(media, Histogram), _current(media, Image)
    if run.damaged_lines:
        warn(f"{run.path}: skipped {run.damaged_lines} damaged journal line(s)")
    return run


class _Curves:
    """Gathers scalars in one table per set of keys, so that no Python code runs per point."""

    def __init__(self) -> None:
        self._tables: dict[tuple[str, ...], tuple[array[int], array[float], array[float]]] = defaultdict(
            lambda: (array("q"), array("d"), array("d"))
        )
        self._rows = 0

    def take_scalars(self, records: list[Record], segment: int) -> list[Record]:
        """Keep the scalars, and return the other records."""
        others = []
        for row, record in enumerate(records, self._rows):
            if type(record) is Scalars:
                labels, times, values = self._tables[tuple(record.values)]
                labels.extend((row, segment, record.step))
                times.append(record.time)
                values.extend(record.values.values())
            else:
                others.append(record)
        self._rows += len(records)
        return others

    def build(self) -> dict[str, Series]:
        parts: dict[str, list[tuple[NDArray[Any], ...]]] = defaultdict(list)
        for keys, (labels, times, values) in self._tables.items():
            for column, key in enumerate(keys):
                columns = (*np.asarray(labels).reshape(-1, 3).T, np.asarray(values)[column :: len(keys)])
                parts[key].append((*columns, np.asarray(times)))
        return {key: self._join(pieces) for key, pieces in parts.items()}

    @staticmethod
    def _join(pieces: list[tuple[NDArray[Any], ...]]) -> Series:
        rows, segments, steps, values, times = map(np.concatenate, zip(*pieces, strict=True))
        order = np.argsort(rows, kind="stable")
        kept = order[_surviving(segments[order], steps[order])]
        return Series(steps[kept], values[kept], times[kept])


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
