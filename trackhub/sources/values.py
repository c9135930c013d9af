"""Values that several trackers store alike."""

import html
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import chain, islice, pairwise
from typing import Any

from trackhub.journal.records import Axis, Entry, Histogram, Params, Scalars, Summary, Table
from trackhub.sources.base import NewProcess, Retraction, SourceRun
from trackhub.support.trees import flattened

_ESCAPED_STAR = re.compile(r"__[0-9a-f]{8}\Z")  # What MLflow, which forbids a `*`, has for a final one.
_PREFORMATTED = re.compile(r"<pre>([^<]*)</pre>")


def dotted_items(values: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the values of nested mappings under dotted keys. A mapping with a `_type` is media, and stays whole."""
    return flattened(values, is_section=lambda value: "_type" not in value)


def is_number(value: Any) -> bool:
    """Return whether a stored value is a number. Some SDKs have written those that are not finite as text."""
    return isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity")


def seconds_of(date: str) -> float:
    """Return a date that begins with its year as seconds since the epoch. Without a zone it is in UTC."""
    moment = datetime.fromisoformat(date.replace("/", "-"))
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def typed(text: str) -> Any:
    """Return a param that was stored as text in its own type, where that gives the very same text again."""
    if text in ("True", "False", "None"):
        return {"True": True, "False": False, "None": None}[text]
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    is_same = isinstance(value, int | float | list) and json.dumps(value, ensure_ascii=False) == text
    return value if is_same and not isinstance(value, bool) else text


def histogram_of(time: float, key: str, step: int, edges: Any, counts: Any) -> Histogram:
    """Return a histogram that was stored without its sums, which are estimated from the middles of its bins."""
    edges = [float(edge) for edge in edges]
    counts = [int(count) if count == int(count) else float(count) for count in counts]
    middles = [left / 2 + right / 2 for left, right in pairwise(edges)]
    total = sum(middle * count for middle, count in zip(middles, counts, strict=True))
    squares = sum(middle * middle * count for middle, count in zip(middles, counts, strict=True))
    return Histogram(time, key, step, edges, counts, total, squares)


def table_of(time: float, key: str, step: int, columns: Any, rows: Any) -> Table:
    """Return a table. Media in a cell becomes the name of its kind. The importer writes the table's file."""

    def plain(cell: Any) -> Any:
        return f"<{cell['_type']}>" if isinstance(cell, dict) and "_type" in cell else cell

    return Table(time, key, step, "", [str(name) for name in columns], [[plain(cell) for cell in row] for row in rows])


def preformatted(markup: str) -> str | None:
    """Return the plain text that trackhub wrapped for a tracker's page, or None if the markup is anything else."""
    found = _PREFORMATTED.fullmatch(markup)
    return html.unescape(found[1]) if found else None


def own_params(time: float, params: Mapping[str, Any]) -> Iterator[Entry]:
    """Yield the params of a run that trackhub delivered, with the summary and the axes that fell back to params."""
    plain, summary = {}, {}
    for key, value in params.items():
        section, _, rest = key.partition(".")
        if section == "summary" and rest and (type(value) in (int, float) or value in ("nan", "inf", "-inf")):
            summary[rest] = float(value)
        elif section == "axis" and rest and isinstance(value, str):
            yield Axis(time, _ESCAPED_STAR.sub("*", rest), value)
        elif section != "trackhub":
            plain[key] = value
    yield Params(time, plain)
    yield Summary(time, summary)


def new_rows(run: SourceRun, read_all: Callable[[], Iterator[Scalars]]) -> Iterator[Entry]:
    """Yield the rows of a file that is written anew as it grows, less those that were taken before.

    If the last of those has changed, it is replaced. If another has, all rows are yielded again, and supersede them.
    """
    state, left_out, beginning = run.state, run.left_out.copy(), zlib.crc32(ascii(run.id).encode())
    if state.get("beginning", beginning) != beginning:  # A resumed job has begun the file anew.
        yield NewProcess(0)
        state.update(rows=(0, 0), has_lost_rows=True)
    state["beginning"] = beginning
    count, checksum = state.get("rows", (0, 0))
    rows, paces = read_all(), _Paces()
    but_last, step = 0, 0
    for row in islice(rows, max(count - 1, 0)):
        but_last, step = _with_row(but_last, row), row.step
        paces.goes_back(row)
    last = list(islice(rows, min(count, 1)))
    if (_with_row(but_last, last[0]) if last else but_last) == checksum:
        run.left_out = left_out  # The rest was told the last time.
        for row in last:
            paces.goes_back(row)
    elif but_last == state.get("but_last"):
        yield Retraction(0, step)
        count, checksum, rows = count - 1, but_last, chain(last, rows)
        state.update(rows=(count, checksum), but_last=None)
    else:
        run.left_out = left_out + Counter({"rows of an earlier version of the file, which are now superseded": count})
        yield NewProcess(0, replaces_all=not state.get("has_lost_rows"))
        count, checksum, rows, paces = 0, 0, read_all(), _Paces()
        state.update(rows=(0, 0), but_last=None)
    for row in rows:
        if paces.goes_back(row):
            yield NewProcess(row.time)
        count, but_last, checksum = count + 1, checksum, _with_row(checksum, row)
        yield row
        state["rows"], state["but_last"] = (count, checksum), but_last


class _Paces:
    """Finds the resumes in a file that does not say where a process begins."""

    def __init__(self) -> None:
        self._first_steps: dict[str, int] = {}
        self._last_steps: dict[str, int] = {}
        self._intervals: dict[str, int] = {}
        self._unsteady: set[str] = set()
        """The keys whose steps repeat or come in no order, as those of episodes do."""

    def goes_back(self, row: Scalars) -> bool:
        """Take in a row, and return whether a key with a steady interval returns to a step after its first."""
        goes_back = False
        for key in row.values.keys() - self._unsteady:
            first = self._first_steps.setdefault(key, row.step)
            if key not in self._last_steps:
                continue
            advance = row.step - self._last_steps[key]
            if advance > 0:
                self._intervals[key] = advance
            elif advance == 0 or key not in self._intervals or advance % self._intervals[key]:
                self._unsteady.add(key)
            elif row.step > first:
                goes_back = True
        if goes_back:
            self._last_steps.clear()  # The other keys go back with it.
        self._last_steps |= dict.fromkeys(row.values, row.step)
        return goes_back


def _with_row(checksum: int, row: Scalars) -> int:
    return zlib.crc32(ascii((row.step, sorted(row.values.items()))).encode(), checksum)
