"""Curves as a table with a row per point: run, key, step, value, time."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trackhub.analysis.runs import left_out
from trackhub.runs import Series
from trackhub.runs.loading import curves_in_turn, stream_curves
from trackhub.runs.overview import Overview
from trackhub.support.keys import no_such_key
from trackhub.support.spreadsheets import csv_text

POINTS_PER_BATCH = 2**16
# A spreadsheet would read "-inf" as a formula; this number overflows to the same value.
_CSV_MINUS_INFINITY = "-1e999"


Columns = dict[str, NDArray[Any]]


class LabelledColumns(NamedTuple):
    """The rows of one key in one run, or some of them."""

    run: str
    key: str
    columns: Columns


class Request(NamedTuple):
    """What to export. `patterns` choose keys, and with `bins` each curve has at most so many rows."""

    patterns: Sequence[str] | None = None
    superseded: bool = False
    bins: int | None = None
    in_pieces: bool = False
    """Whether a curve's rows may be scattered, so that no curve need be held whole."""

    def columns_of(self, series: Series) -> Columns:
        """Return the rows for some points."""
        points = {"step": series.steps, "value": series.values, "time": series.times}
        return points if self.bins is None else _binned(series, self.bins)

    @property
    def no_rows(self) -> Columns:
        """The columns, empty."""
        return self.columns_of(Series(np.zeros(0, np.int64), np.zeros(0), np.zeros(0)))


def select(
    runs: Mapping[str, Overview], request: Request, give_up: Callable[[str], object]
) -> Iterator[LabelledColumns]:
    """Return the rows that are asked for, read one run at a time. `give_up` hears of a run that is gone."""
    superseded = request.superseded
    known = {key for run in runs.values() for key in (*run.curves, *(run.superseded_keys if superseded else ()))}
    keys = chosen_keys(known, request.patterns)

    def curves_of(run: Overview) -> Iterable[tuple[str, Series]]:
        if request.in_pieces and request.bins is None:
            return stream_curves(run.folder, keys, superseded)
        return curves_in_turn(run, keys, superseded)

    def rows() -> Iterator[LabelledColumns]:
        for label, run in runs.items():
            try:
                yield from (LabelledColumns(label, key, request.columns_of(series)) for key, series in curves_of(run))
            except (ValueError, OSError) as error:
                give_up(left_out(run.path, error))

    return rows()


def run_row(label: str, run: Overview) -> dict[str, Any]:
    """Return what a table with a row for each run says of one: its labels, how it went, its params and its summary."""
    return {
        "run": label,
        "status": run.status,
        "diverged": bool(run.diverged),
        "project": run.project,
        "group": run.group,
        "tags": run.tags,
        "notes": run.notes,
        "started": next(iter(run.start_times), None),
        "step": run.step,
        **{f"params.{name}": value for name, value in run.params.items()},
        **{f"summary.{key}": value for key, value in run.summary.items()},
    }


def _binned(series: Series, bins: int) -> Columns:
    """Split the points evenly. A row has its last step and time, and its values' mean, extremes and number."""
    count = min(bins, len(series))
    edges = np.arange(count + 1) * len(series) // max(count, 1)
    starts, lasts, sizes = edges[:-1], edges[1:] - 1, np.diff(edges)
    with np.errstate(over="ignore", invalid="ignore"):
        means = np.add.reduceat(series.values, starts) / sizes
    extremes = {"min": np.fmin.reduceat(series.values, starts), "max": np.fmax.reduceat(series.values, starts)}
    return {"step": series.steps[lasts], "value": means, "time": series.times[lasts], **extremes, "points": sizes}


def chosen_keys(keys: set[str], patterns: Iterable[str] | None) -> set[str]:
    """Return the keys that are one of the patterns or match one; with no patterns, all."""
    return {key for pattern in patterns for key in _matching(pattern, keys)} if patterns else keys


def _matching(pattern: str, keys: set[str]) -> set[str]:
    if pattern in keys:
        return {pattern}
    matches = {key for key in keys if fnmatchcase(key, pattern)}
    if not matches:
        raise no_such_key(pattern, keys)
    return matches


def csv_lines(curves: Iterable[LabelledColumns], names: Iterable[str]) -> Iterator[str]:
    """Yield the rows as lines of CSV, after a header. No cell of them is a formula to a spreadsheet."""
    yield f"run,key,{','.join(names)}\n"
    for label, key, columns in curves:
        start = f"{csv_text(label)},{csv_text(key)},"
        for row in _rows(columns):
            yield start + ",".join(map(str, row)).replace("-inf", _CSV_MINUS_INFINITY) + "\n"


def json_lines(curves: Iterable[LabelledColumns]) -> Iterator[str]:
    """Yield the rows as JSON Lines. A value that is not finite is a string."""
    for label, key, columns in curves:
        start = f'{{"run":{_json_text(label)},"key":{_json_text(key)},'
        fields = ",".join(f'"{name}":{{}}' for name in columns)
        for row in _rows(columns):
            yield start + fields.format(*(number if math.isfinite(number) else f'"{number}"' for number in row)) + "}\n"


def _rows(columns: Columns) -> Iterator[tuple[float, ...]]:
    """Yield each row, without making Python numbers of a whole curve at once."""
    for start in range(0, len(columns["step"]), POINTS_PER_BATCH):
        yield from zip(*(column[start : start + POINTS_PER_BATCH].tolist() for column in columns.values()), strict=True)


def _json_text(text: str) -> str:
    """Return text as a JSON string with its separators escaped, so that it starts no cell if opened as CSV."""
    return json.dumps(text).replace(",", r"\u002c").replace(";", r"\u003b")
