"""The source for CSV logs: those of Lightning, Keras and Ultralytics, and trackhub's own export."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trackhub.journal.records import Entry, Scalars
from trackhub.sources import csv_table
from trackhub.sources.base import Source, SourceRun
from trackhub.sources.files import name_below, unreadable, version_of, walk_folders
from trackhub.sources.settings_files import params_beside, settings_files
from trackhub.sources.values import new_rows, seconds_of
from trackhub.support.keys import better_direction

SUFFIXES = (".csv", ".tsv", ".log", ".txt")
USUAL_STEMS = ("metrics", "results")
"""A file with such a name is called after its folder."""
TIME_NAMES = ("time", "timestamp", "_timestamp", "wall_time")
SPLIT_NAMES = ("split", "phase", "stage", "mode", "subset")
"""A word in such a column goes before the keys of its row."""
EARLIEST_CLOCK_TIME = 1e9
"""A smaller time counts seconds since the start, and is a curve like any other."""
_DEFUSED = re.compile(r"\A'(?=\s*[-=+@])")


class _Log(NamedTuple):
    """A file, and which of its runs is meant if it is an export of several."""

    header: csv_table.Header
    label: str | None


class CsvSource(Source):
    """A file with a column of steps or epochs, and either a column for each key or the columns `key` and `value`."""

    def find(self, location: str) -> Iterator[SourceRun]:
        for folder in walk_folders(location):
            for path in folder.files:
                is_named = str(path) == location
                try:
                    header = csv_table.find_header(path) if is_named or path.suffix.lower() in SUFFIXES else None
                    if header is not None and (is_named or _looks_like_a_log(path, header)):
                        yield from _runs_in(path, header, location)
                except OSError as error:
                    yield unreadable(path, error)

    def read(self, run: SourceRun) -> Iterator[Entry]:
        assert run.path is not None
        yield from params_beside(run.path.parent, run)
        yield from new_rows(run, lambda: _Reader(run).rows())


def _looks_like_a_log(path: Path, header: csv_table.Header) -> bool:
    """A folder may hold data sets too, and some have a column `step`."""
    is_usual = path.stem.lower() in USUAL_STEMS or header.column("value") is not None
    return is_usual or any(map(better_direction, header.names))


def _runs_in(path: Path, header: csv_table.Header, location: str) -> Iterator[SourceRun]:
    version = version_of([path, *settings_files(path.parent)])
    run_column = header.column("run")
    first_rows: dict[str | None, list[str]] = {}
    with suppress(ValueError):  # `read` will say so.
        for _, row in csv_table.rows_below(path, header):
            if run_column is None:
                first_rows[None] = row
                break
            first_rows.setdefault("".join(row[run_column : run_column + 1]), row)
    name = name_below(path.parent if path.stem.lower() in USUAL_STEMS else path.with_suffix(""), location)
    for label, row in (first_rows or {None: []}).items():
        # Another training that has overwritten the file begins otherwise, and is another run.
        beginning = sorted((heading, cell) for heading, cell in zip(header.names, row, strict=False) if cell)
        identity = f"{path.resolve()} {beginning}"
        yield SourceRun(identity, _DEFUSED.sub("", label or name), path, version=version, details=_Log(header, label))


class _Reader:
    """Reads the rows of one run."""

    def __init__(self, run: SourceRun) -> None:
        assert run.path is not None
        self._run = run
        self._path = run.path
        self._first_header, self._label = run.details
        self._numbers = csv_table.Numbers(run.path, self._first_header)
        self._changed_at = run.path.stat().st_mtime
        self._use(self._first_header)

    def _use(self, header: csv_table.Header) -> None:
        """Read the rows that follow by this header."""
        names = [name for name in header.names if name]
        if len(set(names)) < len(names):
            raise ValueError(f"{self._path} has two columns named {max(names, key=names.count)!r}")
        self._header = header
        self._step_column = header.column(*csv_table.STEP_NAMES)
        self._time_column = header.column(*TIME_NAMES)
        self._run_column = header.column("run")
        self._split_column = header.column(*SPLIT_NAMES)
        self._key_column = header.column("key", "metric", "tag")
        self._value_column = header.column("value")

    def rows(self) -> Iterator[Scalars]:
        unended = csv_table.unended_line(self._path)
        last_step = -math.inf
        for line, cells in csv_table.rows_below(self._path, self._first_header):
            if csv_table.is_header(cells):  # A logger that appends writes its header again.
                self._use(self._header._replace(names=cells))
                continue
            width = len(self._header.names)
            if any(cells[width:]):
                raise ValueError(f"{self._path}, line {line}: there are {len(cells)} cells under {width} headings")
            row: dict[int | None, str] = dict(enumerate(cells[:width]))
            if self._run_column is not None and row.pop(self._run_column, None) != self._label:
                continue
            step = self._numbers.parse(row.pop(self._step_column, ""), line)
            if step is None or not step.is_integer():
                self._run.left_out["rows without a whole number for their step"] += 1
                continue
            goes_back = step < last_step and self._key_column is None
            if line == unended and (len(cells) < width or goes_back):
                self._run.left_out["torn last rows"] += 1
                continue
            last_step = step
            time = self._take_time(row, line)
            values = self._values(row, line)
            if values:
                yield Scalars(time, int(step), values)

    def _take_time(self, row: dict[int | None, str], line: int) -> float:
        """Remove a row's clock time and return it. A log without one has only the time at which it was last written."""
        cell = row.get(self._time_column, "")
        time = self._numbers.parse(cell, line)
        if time is None:
            with suppress(ValueError):
                time = seconds_of(cell)
        if time is None and cell.lower() not in csv_table.MISSING:
            self._run.left_out["times that are neither seconds nor like 2026-03-01 14:00"] += 1
            del row[self._time_column]
        if time is None or time < EARLIEST_CLOCK_TIME:
            return self._changed_at
        del row[self._time_column]
        return time / 1000 if time > 100 * EARLIEST_CLOCK_TIME else time

    def _values(self, row: dict[int | None, str], line: int) -> dict[str, float]:
        split = row.get(self._split_column, "")
        prefix = f"{row.pop(self._split_column)}/" if split[:1].isalpha() else ""
        if self._key_column is not None and self._value_column is not None:
            cells = {_DEFUSED.sub("", row.pop(self._key_column, "")): row.pop(self._value_column, "")}
            self._count_others(sum(map(bool, row.values())))
        else:
            cells = {name: row[column] for column, name in enumerate(self._header.names) if column in row}
        values = {}
        for key, cell in cells.items():
            if cell.lower() in csv_table.MISSING:
                continue
            is_list = cell.strip('"').startswith("[") and cell.strip('"').endswith("]")
            items = cell.strip('"')[1:-1].split(", ") if is_list else [cell]
            for index, item in enumerate(items):
                number = self._numbers.parse(item, line)
                if number is None or not key:
                    self._count_others(1)
                else:
                    values[f"{prefix}{key}/{index}" if is_list else prefix + key] = number
        return values

    def _count_others(self, count: int) -> None:
        if count:
            self._run.left_out["cells that are not numbers, or have no heading"] += count
