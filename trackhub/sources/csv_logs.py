"""The source for tables: the CSV and JSON Lines logs of frameworks and scripts, and trackhub's own export."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from trackhub.journal.records import Entry, Scalars
from trackhub.sources import csv_table, json_lines
from trackhub.sources.base import Source, SourceRun
from trackhub.sources.files import name_below, unreadable, version_of, walk_folders
from trackhub.sources.settings_files import params_beside, settings_files
from trackhub.sources.trackio import is_fragment
from trackhub.sources.trainings import Beginning, note_steps, numbered, starts_over
from trackhub.sources.values import new_rows, seconds_of
from trackhub.support.keys import better_direction

SUFFIXES = (".csv", ".tsv", ".log", ".txt", ".jsonl", ".ndjson", ".json")
USUAL_STEMS = ("metrics", "results", "progress", "scalars")
"""A file with such a name is called after its folder."""
STEMS_OF_LOGS = ("metrics", "progress", "scalars", "history", "log")
"""Such a file needs no column of steps."""
FIRST_COPIES = ("progress.csv", "scalars.json")
"""Ray, Stable-Baselines3 and mmengine write the same rows to a `.json` file beside these."""
LINES_TO_JUDGE_BY = 1_000
WRITING_SECONDS = 600.0
TIME_NAMES = ("time", "timestamp", "_timestamp", "wall_time")
SPLIT_NAMES = ("split", "phase", "stage", "mode", "subset")
"""A word in such a column goes before the keys of its row."""
EARLIEST_CLOCK_TIME = 1e9
"""A smaller time counts seconds since the start, and is a curve like any other."""
_DEFUSED = re.compile(r"\A'(?=\s*[-=+@])")


class _Log(NamedTuple):
    """A file, and which of its runs is meant: that with a label, in an export of several, or that in some lines."""

    header: csv_table.Header
    label: str | None
    first_line: int = 0
    end_line: float = math.inf


class CsvSource(Source):
    """A table with a column of steps or epochs, and either a column for each key or the columns `key` and `value`."""

    def __init__(self) -> None:
        self._found: dict[tuple[Path, str], tuple[str, list[SourceRun]]] = {}
        """The runs of each file at its last version, since finding them reads it."""

    def find(self, location: str) -> Iterator[SourceRun]:
        for folder in walk_folders(location):
            for path in folder.files:
                if str(path) != location and not _may_be_a_log(path, folder.files):
                    continue
                try:
                    version = version_of([path])
                    if self._found.get((path, location), ("",))[0] != version:
                        self._found[path, location] = version, list(_runs_in(path, location))
                    for run in self._found[path, location][1]:
                        found = replace(run, version=version_of([path, *settings_files(path.parent)]))
                        found._place = run._place
                        yield found
                except OSError as error:
                    yield unreadable(path, error)

    def read(self, run: SourceRun) -> Iterator[Entry]:
        assert run.path is not None
        if run.details.end_line == math.inf:  # A later training has overwritten the files of the others.
            yield params_beside(run.path.parent, run)
        yield from new_rows(run, lambda: (row for _, row in _Reader(run).rows()))


def _may_be_a_log(path: Path, beside: list[Path]) -> bool:
    if path.suffix.lower() not in SUFFIXES or is_fragment(path) or path.parent.name == "journal":
        return False
    is_copy = path.suffix == ".json" and path.name not in FIRST_COPIES
    return not (is_copy and any(path.with_name(name) in beside for name in FIRST_COPIES))


def _header_of_log(path: Path, *, is_named: bool) -> csv_table.Header | None:
    """A folder may hold data sets too, and some have a column `step`."""
    header = json_lines.find_header(path)
    if header is None and "json" not in path.suffix.lower():
        header = csv_table.find_header(path)
    if header is None:
        return None
    stem, has_result = path.stem.lower(), any(map(better_direction, header.names))
    if header.step_column() is None:
        return header if has_result and (is_named or stem in STEMS_OF_LOGS) else None
    return header if is_named or has_result or stem in USUAL_STEMS or header.column("value") is not None else None


def _runs_in(path: Path, location: str) -> Iterator[SourceRun]:
    header = _header_of_log(path, is_named=str(path) == location)
    if header is None:
        return
    run_column = header.column("run")
    first_rows: dict[str | None, list[tuple[str, str]]] = {}
    with suppress(ValueError):  # `read` will say so.
        for _, names, cells in _lines_of(path, header):
            row = dict(zip(names, cells, strict=False))
            label = None if run_column is None else row.get(header.names[run_column], "")
            first_rows.setdefault(label, sorted((heading, cell) for heading, cell in row.items() if cell))
            if run_column is None:
                break
    name = name_below(path.parent if path.stem.lower() in USUAL_STEMS else path.with_suffix(""), location)
    for label, first_row in (first_rows or {None: []}).items():
        # Another training that has overwritten the file begins otherwise, and is another run.
        run = SourceRun(f"{path.resolve()} {first_row}", _DEFUSED.sub("", label or name), path)
        run.details = _Log(header, label)
        yield from _trainings_of(run) if label is None else [run]


def _trainings_of(whole: SourceRun) -> Iterator[SourceRun]:
    """Yield a run for each training that was appended to a file."""
    trainings: list[tuple[int, Beginning]] = []
    for line, beginning, is_later_epoch in _stretches_of(whole):
        if not trainings or (not is_later_epoch and starts_over(trainings[-1][1], beginning)):
            trainings.append((line, beginning))
    ends = [*(line for line, _ in trainings[1:]), math.inf]
    for index, ((line, beginning), end) in enumerate(zip(trainings, ends, strict=True)):
        run = replace(whole, id=numbered(whole.id, index), name=numbered(whole.name, index))
        run.details = whole.details._replace(first_line=line, end_line=end)
        run._place = str(whole.path and whole.path.resolve()), beginning
        yield run


def _stretches_of(run: SourceRun) -> list[tuple[int, Beginning, bool]]:
    """Return each line at which the steps go back, how it goes on, and whether it is past the first epoch."""
    stretches: list[tuple[int, Beginning, bool]] = [(0, {}, False)]
    last_steps: dict[str, int] = {}
    first_epochs: dict[str, float] = {}
    with suppress(ValueError):  # `read` will say so.
        steps = (step for _, _, step in _Reader(run).cells())
        ever_goes_back = any(after < before for before, after in pairwise(steps))
        for line, row in islice(_Reader(run).rows(), None if ever_goes_back else LINES_TO_JUDGE_BY):
            epochs = {key: value for key, value in row.values.items() if "epoch" in key.lower().split("/")}
            first_epochs = epochs | first_epochs
            if any(row.step < last_steps.get(key, row.step) for key in row.values):
                stretches.append((line, {}, any(value > first_epochs[key] for key, value in epochs.items())))
                last_steps.clear()
            last_steps |= dict.fromkeys(row.values, row.step)
            note_steps(stretches[-1][1], row.values, row.step)
    return stretches


def _lines_of(path: Path, header: csv_table.Header) -> Iterator[tuple[int, list[str], list[str]]]:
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


class _Reader:
    """Reads the rows of one run."""

    def __init__(self, run: SourceRun) -> None:
        assert run.path is not None
        self._run = run
        self._path = run.path
        self._log: _Log = run.details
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
        for number, (line, names, cells) in enumerate(_lines_of(self._path, log.header)):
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
