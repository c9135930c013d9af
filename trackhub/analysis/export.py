"""Curves as a table with a row per point: run, key, step, value, time."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from trackhub.journal.run import Run, Series
from trackhub.support.keys import no_such_key

Curve = tuple[str, str, Series]
BATCH = 1 << 16
# Spreadsheets also start a cell after a semicolon, a tab or a line break, depending on their locale.
_CELL_START = re.compile(r"(?:\A|(?<=[;\t\r\n]))[\s\x00-\x1f\"]*+")
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def select(runs: Mapping[str, Run], patterns: Sequence[str] | None) -> list[Curve]:
    """The curves whose key is one of the patterns or matches one; with None, all."""
    keys = {key for run in runs.values() for key in run.scalars}
    wanted = set() if patterns else keys
    for pattern in patterns or ():
        matches = {pattern} if pattern in keys else {key for key in keys if fnmatchcase(key, pattern)}
        if not matches:
            raise no_such_key(pattern, keys)
        wanted |= matches
    return [(label, key, series) for label, run in runs.items() for key, series in run.scalars.items() if key in wanted]


def csv_lines(curves: Sequence[Curve]) -> Iterator[str]:
    yield "run,key,step,value,time\n"
    for label, key, series in curves:
        names = f"{_csv_text(label)},{_csv_text(key)}"
        for step, value, time in _points(series):
            # A spreadsheet would read "-inf" as a formula; this number overflows to the same value.
            yield f"{names},{step},{'-1e999' if value == -math.inf else value},{time}\n"


def json_lines(curves: Sequence[Curve]) -> Iterator[str]:
    for label, key, series in curves:
        names = f'"run":{_json_text(label)},"key":{_json_text(key)}'
        for step, value, time in _points(series):
            number = value if math.isfinite(value) else f'"{value}"'
            yield f'{{{names},"step":{step},"value":{number},"time":{time}}}\n'


def _points(series: Series) -> Iterator[tuple[int, float, float]]:
    for start in range(0, len(series), BATCH):
        columns = (series.steps, series.values, series.times)
        yield from zip(*(column[start : start + BATCH].tolist() for column in columns), strict=True)


def _csv_text(text: str) -> str:
    def defuse(start: re.Match[str]) -> str:
        return "'" + start[0] if text.startswith(_FORMULA_SIGNS, start.end()) else start[0]

    return '"' + _CELL_START.sub(defuse, text).replace('"', '""') + '"'


def _json_text(text: str) -> str:
    """With its separators escaped, no cell starts inside the text when the file is opened as if it were CSV."""
    return json.dumps(text).replace(",", r"\u002c").replace(";", r"\u003b")
