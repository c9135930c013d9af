"""The rows of a CSV or JSON Lines log, as records."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trackhub.journal.records import Scalars
from trackhub.sources import csv_table, json_lines
from trackhub.sources.base import SourceRun
from trackhub.sources.values import seconds_of

WRITING_SECONDS = 600.0
TIME_NAMES = ("time", "timestamp", "_timestamp", "wall_time")
SPLIT_NAMES = ("split", "phase", "stage", "mode", "subset")
"""A word in such a column goes before the keys of its row."""
EARLIEST_CLOCK_TIME = 1e9
"""A smaller time counts seconds since the start, and is a curve like any other."""
DEFUSED = re.compile(r"\A'(?=\s*[-=+@])")


class Log(NamedTuple):
    """A file, and which of its runs is meant: that with a label, in an export of several, or that in some lines."""

    header: csv_table.Header
    label: str | None
    first_line: int = 0
    end_line: float = math.inf


def lines_of(path: Path, header: csv_table.Header) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield the number, the headings and the cells of each row. A line that is no JSON object has no headings."""
    if header.separator == json_lines.SEPARATOR:
        yield from ((line, list(row or ()), list((row or {}).values())) for line, row in json_lines.rows_in(path))
        return
    names = header.names
    for line, cells in csv_table.rows_below(path, header):
        if cells == names or csv_table.is_header(cells):  # A logger that appends writes its header again.
            names = cells
        else:
            yield line, names, cells


class RowReader:
    """Reads the rows of one run."""

    def __init__(self, run: SourceRun) -> None:
        assert run.path is not None
        self._run = run
        self._path = run.path
        self._log: Log = run.details
        self._numbers = csv_table.Numbers(run.path, self._log.header)
        self._changed_at = run.path.stat().st_mtime
        self._use(self._log.header.names)

    def _use(self, headings: list[str]) -> None:
        """Read the rows that follow by these headings."""
        names = [name for name in headings if name]
        if len(set(names)) < len(names):
            raise ValueError(f"{self._path} has two columns named {max(names, key=names.count)!r}")
        self._header = header = self._log.header._replace(names=headings)
        self._step_column = header.step_column()
        self._time_column = header.column(*TIME_NAMES)
        self._run_column = header.column("run")
        self._split_column = header.column(*SPLIT_NAMES)
        self._key_column = header.column("key", "metric", "tag")
        self._value_column = header.column("value")

    def cells(self) -> Iterator[tuple[int, dict[int | None, str], int]]:
        """Yield each row's line, its other cells by their columns, and its step. With no steps, rows are counted."""
        log, unended = self._log, csv_table.unended_line(self._path)
        has_steps, is_json = log.header.step_column() is not None, log.header.separator == json_lines.SEPARATOR
        is_being_written = self._run._is_followed and time.time() < self._changed_at + WRITING_SECONDS
        last_step = -math.inf
        for number, (line, names, cells) in enumerate(lines_of(self._path, log.header)):
            if not log.first_line <= line < log.end_line:
                continue
            if names != self._header.names:
                self._use(names)
            width = len(names)
            if any(cells[width:]):
                raise ValueError(f"{self._path}, line {line}: there are {len(cells)} cells under {width} headings")
            row: dict[int | None, str] = dict(enumerate(cells[:width]))
            if not row:
                self._run.left_out["torn last rows" if line == unended else "lines that are no JSON object"] += 1
                continue
            if log.label is not None and row.pop(self._run_column, "") != log.label:
                continue
            step = self._numbers.parse(row.pop(self._step_column, ""), line) if has_steps else float(number)
            if step is None or not step.is_integer():
                self._run.left_out["rows without a whole number for their step"] += 1
                continue
            goes_back = step < last_step and self._key_column is None
            if line == unended and not is_json and (len(cells) < width or goes_back or is_being_written):
                self._run.left_out["torn last rows"] += 1
                self._run.version = None if is_being_written else self._run.version
                continue
            last_step = step
            yield line, row, int(step)

    def rows(self) -> Iterator[tuple[int, Scalars]]:
        """Yield each row that has a value, with its line."""
        for line, row, step in self.cells():
            logged_at = self._take_time(row, line)
            values = self._values(row, line)
            if values:
                yield line, Scalars(logged_at, step, values)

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
            cells = {DEFUSED.sub("", row.pop(self._key_column, "")): row.pop(self._value_column, "")}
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
