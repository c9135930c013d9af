"""A set of runs, for scripts and notebooks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, overload

from trackhub.analysis.export import chosen_keys
from trackhub.analysis.goals import best, guess_goals, keys_of, meaning
from trackhub.analysis.runs import folders_at, read_overviews, short_names, warn_of_damage
from trackhub.analysis.selection import Selection, Texts
from trackhub.journal.run import Run, sketch
from trackhub.journal.run.loading import read_curves, read_run
from trackhub.journal.run.overview import Overview
from trackhub.settings import read_settings
from trackhub.support.keys import goal_direction
from trackhub.support.notices import WarnOnce
from trackhub.support.paths import StrPath
from trackhub.support.suggestions import hint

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
    """What `read_runs` returns. Iterating, or indexing by number or by name, reads a whole `Run` each time."""

    def __init__(self, overviews: Mapping[str, Overview]) -> None:
        self._overviews = dict(overviews)

    def __len__(self) -> int:
        return len(self._overviews)

    def __iter__(self) -> Iterator[Run]:
        return (read_run(run.folder) for run in self._overviews.values())

    @overload
    def __getitem__(self, which: int | str) -> Run: ...
    @overload
    def __getitem__(self, which: slice) -> Runs: ...
    def __getitem__(self, which: int | str | slice) -> Run | Runs:
        if isinstance(which, slice):
            return Runs(dict(list(self._overviews.items())[which]))
        label = which if isinstance(which, str) else list(self._overviews)[which]
        if label not in self._overviews:
            raise KeyError(f"there is no run {label!r}{hint(label, self._overviews)}")
        return read_run(self._overviews[label].folder)

    def __repr__(self) -> str:
        return f"<Runs: {len(self)}>"

    def to_pandas(self) -> pandas.DataFrame:
        """Return a row per run: its labels, `params.NAME`, `summary.KEY`, and `KEY:last`, `:best`, `:min` and `:max`.

        A key has `:best` if its name says which way is better. Needs pandas.
        """
        import pandas

        rows = [_row(label, run) for label, run in self._overviews.items()]
        names = dict.fromkeys(name for row in rows for name in row if name not in _FIRST_COLUMNS)
        in_order = sorted(names, key=lambda name: (not name.startswith("params."), not name.startswith("summary.")))
        table = pandas.DataFrame(rows, columns=[*_FIRST_COLUMNS, *in_order])
        return table.assign(started=pandas.to_datetime(table["started"], unit="s", utc=True))

    def curves(self, keys: str | Iterable[str] | None = None) -> pandas.DataFrame:
        """Return a row per point: `run`, `key`, `step`, `value`, `time`. `keys` are names or patterns. Needs pandas."""
        import pandas

        known = {key for run in self._overviews.values() for key in run.curves}
        wanted = chosen_keys(known, [keys] if isinstance(keys, str) else keys) if known else known
        tables = [
            pandas.DataFrame({"run": label, "key": key, "step": one.steps, "value": one.values, "time": one.times})
            for label, run in self._overviews.items()
            for key, one in read_curves(run.folder, wanted).items()
        ]
        empty = pandas.DataFrame(columns=["run", "key", "step", "value", "time"])
        return pandas.concat(tables or [empty], ignore_index=True)

    def _repr_html_(self) -> str:
        runs, title = self._overviews, f"{len(self):,} run(s)"
        labels = list(runs)
        for goal in guess_goals(keys_of(runs.values()))[:1]:
            labels = sorted(labels, key=lambda label: goal.cost(best(runs[label], goal)["value"]))
            title += f", best first by {goal}"
        shown = [runs[label] for label in labels[: len(sketch.COLORS)]]
        if len(shown) < len(runs):
            title += f"; the first {len(shown)} are drawn"
        spellings = {meaning(key): key for run in reversed(shown) for key in run.curves}
        panels: dict[str, sketch.Lines] = {key: [] for key in sketch.leading_keys(spellings.values())}
        for number, run in enumerate(shown):
            wanted = {key for key in run.curves if spellings[meaning(key)] in panels}
            for key, series in read_curves(run.folder, wanted).items():
                panels[spellings[meaning(key)]].append((number, sketch.thinned(series)))
        names = short_names(labels[: len(shown)], sketch.NAME_WIDTH)
        legend = [name + " (diverged)" * bool(run.diverged) for name, run in zip(names, shown, strict=True)]
        return sketch.figure(title, panels, legend, len(spellings))


def _row(label: str, run: Overview) -> dict[str, Any]:
    started = run.start_times[0] if run.start_times else None
    first = (label, run.folder, run.status, bool(run.diverged), run.project, run.group, run.tags, run.notes)
    row: dict[str, Any] = dict(zip(_FIRST_COLUMNS, (*first, started, run.step), strict=True))
    row |= {f"params.{name}": value for name, value in run.params.items()}
    row |= {f"summary.{key}": value for key, value in run.summary.items()}
    for key, curve in run.curves.items():
        extremes = {"min": curve.lowest, "max": curve.highest}
        direction = goal_direction(key)
        points = {"last": curve.last, **({"best": extremes[direction]} if direction else {}), **extremes}
        row |= {f"{key}:{mode}": point.value if point else float("nan") for mode, point in points.items()}
    return row
