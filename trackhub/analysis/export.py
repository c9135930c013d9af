"""Curves as a table with a row per point: run, key, step, value, time."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from trackhub.analysis.runs import left_out
from trackhub.runs import Series
from trackhub.runs.loading import read_curves
from trackhub.runs.overview import Overview
from trackhub.support.keys import no_such_key
from trackhub.support.spreadsheets import csv_text

POINTS_PER_BATCH = 2**16
# A spreadsheet would read "-inf" as a formula; this number overflows to the same value.
_CSV_MINUS_INFINITY = "-1e999"


class LabelledCurve(NamedTuple):
    """One key's points in one run."""

    run: str
    key: str
    series: Series


def select(
    runs: Mapping[str, Overview], patterns: Sequence[str] | None, superseded: bool, give_up: Callable[[str], object]
) -> Iterator[LabelledCurve]:
    """Return the curves that the patterns choose, read one run at a time. `give_up` hears of a run that is gone."""
    known = {key for run in runs.values() for key in (*run.curves, *(run.superseded_keys if superseded else ()))}
    keys = chosen_keys(known, patterns)

    def curves() -> Iterator[LabelledCurve]:
        for label, run in runs.items():
            try:
                found = read_curves(run.folder, keys, superseded)
            except (ValueError, OSError) as error:
                give_up(left_out(run.path, error))
                continue
            yield from (LabelledCurve(label, key, series) for key, series in found.items())

    return curves()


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


def csv_lines(curves: Iterable[LabelledCurve]) -> Iterator[str]:
    """Yield the curves as lines of CSV, after a header. No cell of them is a formula to a spreadsheet."""
    yield "run,key,step,value,time\n"
    for label, key, series in curves:
        names = f"{csv_text(label)},{csv_text(key)}"
        for step, value, time in _points(series):
            number = _CSV_MINUS_INFINITY if value == -math.inf else value
            yield f"{names},{step},{number},{time}\n"


def json_lines(curves: Iterable[LabelledCurve]) -> Iterator[str]:
    """Yield the curves as JSON Lines. A value that is not finite is a string."""
    for label, key, series in curves:
        names = f'"run":{_json_text(label)},"key":{_json_text(key)}'
        for step, value, time in _points(series):
            number = value if math.isfinite(value) else f'"{value}"'
            yield f'{{{names},"step":{step},"value":{number},"time":{time}}}\n'


def _points(series: Series) -> Iterator[tuple[int, float, float]]:
    """Yield each point's step, value and time, without making Python numbers of a whole series at once."""
    for start in range(0, len(series), POINTS_PER_BATCH):
        columns = (series.steps, series.values, series.times)
        yield from zip(*(column[start : start + POINTS_PER_BATCH].tolist() for column in columns), strict=True)


def _json_text(text: str) -> str:
    """Return text as a JSON string with its separators escaped, so that it starts no cell if opened as CSV."""
    return json.dumps(text).replace(",", r"\u002c").replace(";", r"\u003b")
