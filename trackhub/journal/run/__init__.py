"""A whole run, as users read it. The modules beside this one load it, and work out what is superseded."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.records import Artifact, Audio, Failure, Histogram, Image, Params, Status, Table, Text, Video
from trackhub.journal.run import sketch
from trackhub.support.keys import diverged_keys, matches

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False)
class Series:
    """One curve: a step, a value and a wall time for each point, by step."""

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
    """When each attempt began."""
    params: dict[str, Any] = field(default_factory=dict)
    param_history: list[Params] = field(default_factory=list)
    scalars: dict[str, Series] = field(default_factory=dict)
    texts: dict[str, list[Text]] = field(default_factory=dict)
    histograms: dict[str, list[Histogram]] = field(default_factory=dict)
    images: dict[str, list[Image]] = field(default_factory=dict)
    artifacts: dict[str, list[Artifact]] = field(default_factory=dict)
    lost_points: int = 0
    """Points that the logger had to drop."""
    damaged_lines: int = 0
    unknown_lines: int = 0
    """Records of kinds that a later trackhub wrote."""
    project: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    notes: str | None = None
    summary: dict[str, float] = field(default_factory=dict)
    provenance: list[dict[str, Any]] = field(default_factory=list)
    """What made each attempt that recorded it, the latest last."""
    error: Failure | None = None
    """The exception that ended the last attempt, if one did."""
    status_is_guess: bool = False
    tables: dict[str, list[Table]] = field(default_factory=dict)
    audio: dict[str, list[Audio]] = field(default_factory=dict)
    videos: dict[str, list[Video]] = field(default_factory=dict)
    axes: dict[str, str] = field(default_factory=dict)
    """What `set_axis` was told: for each pattern of keys, the key to plot them against."""

    def __repr__(self) -> str:
        return f"<Run {self.name!r}, {self.status}: {len(self.scalars)} curves, {len(self.params)} params>"

    def _repr_html_(self) -> str:
        has_diverged = diverged_keys({key: series.values[-1] for key, series in self.scalars.items()})
        title = f"{self.name}: {self.status}{', diverged' if has_diverged else ''}"
        panels = {key: [(0, sketch.thinned(self.scalars[key]))] for key in sketch.leading_keys(self.scalars)}
        return sketch.figure(title, panels, [], len(self.scalars))

    def axis_of(self, key: str) -> str | None:
        """Return the key that this one is to be plotted against, or None for the step. The latest pattern wins."""
        return axis_among(self.axes, key)

    def to_pandas(self) -> pandas.DataFrame:
        """Return the scalars as a table with a row per point: `key`, `step`, `value`, `time`. Needs pandas."""
        import pandas

        tables = [
            pandas.DataFrame({"key": key, "step": series.steps, "value": series.values, "time": series.times})
            for key, series in self.scalars.items()
        ]
        empty = pandas.DataFrame(columns=["key", "step", "value", "time"])
        return pandas.concat(tables or [empty], ignore_index=True)


def axis_among(axes: dict[str, str], key: str) -> str | None:
    """Return the axis of the latest pattern that a key matches."""
    for pattern, axis in reversed(axes.items()):
        if key != axis and matches(key, [pattern]):
            return axis
    return None
