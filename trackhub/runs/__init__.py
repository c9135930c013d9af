"""A whole run, as users read it. The modules beside this one load it, and keep up its overview."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.console import console_of
from trackhub.journal.folder import RunFolder
from trackhub.journal.records import (
    KINDS,
    Artifact,
    Audio,
    Failure,
    Histogram,
    Image,
    Params,
    Parent,
    Status,
    Table,
    Text,
    Video,
)
from trackhub.support.keys import matches
from trackhub.support.requirements import check_installed
from trackhub.support.urls import url_of

if TYPE_CHECKING:
    import pandas

LISTED: dict[str, Callable[[], object]] = {
    "param_history": list,
    "provenance": list,
    **{kind._collection: dict for kind in KINDS.values() if kind._collection},
}
"""The fields of `Run` that list records, each with what makes an empty one."""


@dataclass(frozen=True, eq=False)
class Series:
    """One curve, as three arrays with an element for each point. They are ordered by step, which may repeat."""

    steps: NDArray[np.int64]
    """The step of each point."""
    values: NDArray[np.float64]
    """Its value, which may be NaN or infinite."""
    times: NDArray[np.float64]
    """When it was logged, in seconds since the epoch."""
    _ranks: NDArray[np.intp] | None = field(default=None, repr=False)
    """If the steps ever went back: for each point, how many of the others were logged before it."""

    def __len__(self) -> int:
        return len(self.steps)


@dataclass(eq=False, repr=False)
class Run:
    """What a run folder holds, less what a resume has superseded."""

    path: Path
    """The run folder."""
    id: str
    """The identifier that the run keeps for life, also in a copy of its folder."""
    name: str
    """Its name on the trackers, which by default is that of its folder."""
    status: Status
    """Whether it is running, or how its training ended."""
    end_time: float | None
    """When it ended, in seconds since the epoch; None while it is running."""
    start_times: list[float] = field(default_factory=list)
    """When each attempt began, in seconds since the epoch."""
    params: dict[str, Any] = field(default_factory=dict)
    """The latest value of each param, by dotted key."""
    param_history: list[Params] = field(default_factory=list)
    """Every record of params, the oldest first."""
    scalars: dict[str, Series] = field(default_factory=dict)
    """The curve of each metric, by key."""
    texts: dict[str, list[Text]] = field(default_factory=dict)
    """The texts under each key, by step."""
    histograms: dict[str, list[Histogram]] = field(default_factory=dict)
    """The histograms under each key, by step."""
    images: dict[str, list[Image]] = field(default_factory=dict)
    """The images under each key, by step."""
    artifacts: dict[str, list[Artifact]] = field(default_factory=dict)
    """The files and folders under each name, the oldest first."""
    lost_points: int = 0
    """How many points the logger had to drop, as on a full disk."""
    damaged_lines: int = 0
    """How many lines of the journal could not be read, or name a file that is missing."""
    unknown_lines: int = 0
    """How many records were left out because only a later trackhub can read them."""
    project: str | None = None
    """The project that it belongs to, if any."""
    group: str | None = None
    """The group of runs that it belongs to, if any."""
    tags: list[str] = field(default_factory=list)
    """Words to find it by."""
    notes: str | None = None
    """Free text about the run, if any."""
    summary: dict[str, float] = field(default_factory=dict)
    """The final numbers that `log_summary` was given, by key."""
    provenance: list[dict[str, Any]] = field(default_factory=list)
    """What made each attempt that recorded it, the latest last."""
    error: Failure | None = None
    """The exception that ended the training, if one did: its `type`, `message` and `traceback`, as text."""
    status_is_guess: bool = False
    """Whether `status` is a guess, as it is for a logger that was left open without a trainer."""
    tables: dict[str, list[Table]] = field(default_factory=dict)
    """The tables under each key, by step."""
    audio: dict[str, list[Audio]] = field(default_factory=dict)
    """The sounds under each key, by step."""
    videos: dict[str, list[Video]] = field(default_factory=dict)
    """The videos under each key, by step."""
    axes: dict[str, str] = field(default_factory=dict)
    """What `set_axis` was told: for each pattern of keys, the key to plot them against. The last match counts."""
    parent: Parent | None = None
    """For a fork, the run that it branches from: its `id` and `name`, and the last `step` that they have in common."""
    goal: tuple[str, str] | None = None
    """The key that the run is judged by, and "min" or "max", if it has recorded that."""
    _has_diverged: bool = field(default=False, init=False)

    @cached_property
    def console(self) -> str:
        """What the attempts printed, as far as this user may read it. It is read at its first use."""
        return console_of(RunFolder(self.path))

    def _read_lists_later(self, read: Callable[[Run, Collection[str]], None]) -> None:
        """Have `read` fill the fields that list records, when they are first used."""
        for name in LISTED:
            vars(self).pop(name, None)
        self._read = read

    def _read_lists(self, wanted: str | None = None) -> None:
        """Read all the lists that are left. Of a run in a bucket only the `wanted` one, since its files are fetched."""
        names = LISTED.keys() - vars(self).keys()
        if url_of(self.path):
            names &= {wanted}
        if names:
            self._read(self, names)

    if not TYPE_CHECKING:  # Or a type checker would take any name for a field.

        def __getattr__(self, name):
            if name in LISTED:
                self._read_lists(name)
            return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return f"<Run {self.name!r}, {self.status}: {len(self.scalars)} curves, {len(self.params)} params>"

    def _repr_html_(self) -> str:
        from trackhub.report.notebook import run_figure

        return run_figure(self)

    def to_pandas(self) -> pandas.DataFrame:
        """Return the scalars as a table with a row per point: `key`, `step`, `value`, `time`. Needs pandas."""
        check_installed("a data frame", {"pandas": "pandas"})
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
