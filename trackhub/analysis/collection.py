"""A set of runs, for scripts and notebooks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, overload

from trackhub.analysis.export import chosen_keys, run_row
from trackhub.analysis.goals import direction_of
from trackhub.analysis.runs import folders_at, read_overviews, warn_of_damage
from trackhub.analysis.selection import Selection, Texts
from trackhub.runs import Run
from trackhub.runs.loading import read_curves, read_run
from trackhub.runs.outlines import Point
from trackhub.runs.overview import Overview
from trackhub.settings import read_settings
from trackhub.support.notices import WarnOnce
from trackhub.support.paths import StrPath
from trackhub.support.requirements import check_installed
from trackhub.support.suggestions import hint
from trackhub.support.urls import named

if TYPE_CHECKING:
    import pandas

_FIRST_COLUMNS = ("run", "path", "status", "diverged", "project", "group", "tags", "notes", "started", "step")


def read_runs(
    paths: StrPath | Iterable[StrPath] | None = None, *, where: Texts = None, tags: Texts = None, status: Texts = None
) -> Runs:
    """Read the runs at or below some paths, by default in the root folder, without holding their points.

    `where`, `tags` and `status` choose runs as the commands' flags do. A run that cannot be read is left out with a
    warning.
    """
    selection = Selection(where, tags, status)
    folders = folders_at(read_settings().root.value if paths is None else paths)
    runs = selection.apply(read_overviews(folders, complain=WarnOnce()))
    warn_of_damage(runs.values())
    return Runs(runs)


class Runs:
    """A set of runs. Get one from `read_runs`, not from the constructor.

    Iterating, or indexing by number or by name, reads a whole `Run` each time. A slice gives a smaller `Runs`, and
    `name in runs` says whether a run is among them.
    """

    def __init__(self, overviews: Mapping[str, Overview], /) -> None:
        self._overviews = dict(overviews)

    def __len__(self) -> int:
        return len(self._overviews)

    def __iter__(self) -> Iterator[Run]:
        return (read_run(run.folder) for run in self._overviews.values())

    def __contains__(self, name: object) -> bool:
        return name in self._overviews

    @overload
    def __getitem__(self, which: int | str) -> Run: ...
    @overload
    def __getitem__(self, which: slice) -> Runs: ...
    def __getitem__(self, which: int | str | slice) -> Run | Runs:
        if isinstance(which, slice):
            return Runs(dict(list(self._overviews.items())[which]))
        if isinstance(which, Integral):
            if not -len(self) <= which < len(self):
                raise IndexError(f"there is no run number {which} among {len(self):,}; a name is given as text")
            which = list(self._overviews)[which]
        if not isinstance(which, str):
            kind = type(which).__name__
            raise TypeError(f"runs take a number, a name or a slice, not a {kind}; to filter, use read_runs(where=...)")
        if which not in self._overviews:
            raise KeyError(f"there is no run {which!r}{hint(which, self._overviews)}")
        return read_run(self._overviews[which].folder)

    def __repr__(self) -> str:
        return f"<Runs: {len(self)}>"

    def to_pandas(self) -> pandas.DataFrame:
        """Return a row per run: its labels, `params.NAME`, `summary.KEY`, and `KEY:last`, `:best`, `:min` and `:max`.

        A key has `:best` if the run's goal or its name says which way is better. Needs pandas.
        """
        check_installed("a data frame", {"pandas": "pandas"})
        import pandas

        rows = [_row(label, run) for label, run in self._overviews.items()]
        names = dict.fromkeys(name for row in rows for name in row if name not in _FIRST_COLUMNS)
        table = pandas.DataFrame(rows, columns=[*_FIRST_COLUMNS, *sorted(names, key=_column_group)])
        return table.assign(started=pandas.to_datetime(table["started"], unit="s", utc=True))

    def curves(self, keys: str | Iterable[str] | None = None) -> pandas.DataFrame:
        """Return a row per point: `run`, `key`, `step`, `value`, `time`. `keys` are names or patterns. Needs pandas."""
        check_installed("a data frame", {"pandas": "pandas"})
        import pandas

        known = {key for run in self._overviews.values() for key in run.curves}
        patterns = [keys] if isinstance(keys, str) else keys
        wanted = chosen_keys(known, patterns) if known else set()
        tables = []
        for label, run in self._overviews.items():
            for key, series in read_curves(run.folder, wanted).items():
                points = {"step": series.steps, "value": series.values, "time": series.times}
                tables.append(pandas.DataFrame({"run": label, "key": key, **points}))
        if not tables:
            return pandas.DataFrame(columns=["run", "key", "step", "value", "time"])
        return pandas.concat(tables, ignore_index=True)

    def _repr_html_(self) -> str:
        from trackhub.report.notebook import runs_figure

        return runs_figure(self._overviews)


def _row(label: str, run: Overview) -> dict[str, Any]:
    row = run_row(label, run) | {"path": named(run.folder)}
    for key, curve in run.curves.items():
        row[f"{key}:last"] = curve.last.value
        direction = direction_of(run, key)
        if direction:
            row[f"{key}:best"] = _value_at(curve.best(direction))
        row |= {f"{key}:{mode}": _value_at(curve.best(mode)) for mode in ("min", "max")}
    return row


def _value_at(point: Point | None) -> float:
    return math.nan if point is None else point.value


def _column_group(name: str) -> int:
    """Return a sort key that puts params first, then the summary, then the curves."""
    if name.startswith("params."):
        return 0
    return 1 if name.startswith("summary.") else 2
