"""The source for tables: the CSV and JSON Lines logs of frameworks and scripts, and trackhub's own export."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

from trackhub.journal.records import Entry
from trackhub.sources import csv_table, json_lines
from trackhub.sources.base import Source, SourceRun
from trackhub.sources.files import name_below, unreadable, version_of, walk_folders
from trackhub.sources.log_rows import DEFUSED, Log, RowReader, lines_of
from trackhub.sources.settings_files import params_beside, settings_files
from trackhub.sources.trackio import is_fragment
from trackhub.sources.trainings import Beginning, note_steps, numbered, starts_over
from trackhub.sources.values import new_rows
from trackhub.support.keys import better_direction

SUFFIXES = (".csv", ".tsv", ".log", ".txt", ".jsonl", ".ndjson", ".json")
USUAL_STEMS = ("metrics", "results", "progress", "scalars")
"""A file with such a name is called after its folder."""
STEMS_OF_LOGS = ("metrics", "progress", "scalars", "history", "log")
"""Such a file needs no column of steps."""
FIRST_COPIES = ("progress.csv", "scalars.json")
"""Ray, Stable-Baselines3 and mmengine write the same rows to a `.json` file beside these."""
LINES_TO_JUDGE_BY = 1_000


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
        yield from new_rows(run, lambda: (row for _, row in RowReader(run).rows()))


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
        for _, names, cells in lines_of(path, header):
            row = dict(zip(names, cells, strict=False))
            label = None if run_column is None else row.get(header.names[run_column], "")
            first_rows.setdefault(label, sorted((heading, cell) for heading, cell in row.items() if cell))
            if run_column is None:
                break
    name = name_below(path.parent if path.stem.lower() in USUAL_STEMS else path.with_suffix(""), location)
    for label, first_row in (first_rows or {None: []}).items():
        # Another training that has overwritten the file begins otherwise, and is another run.
        run = SourceRun(f"{path.resolve()} {first_row}", DEFUSED.sub("", label or name), path)
        run.details = Log(header, label)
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
        steps = (step for _, _, step in RowReader(run).cells())
        ever_goes_back = any(after < before for before, after in pairwise(steps))
        for line, row in islice(RowReader(run).rows(), None if ever_goes_back else LINES_TO_JUDGE_BY):
            epochs = {key: value for key, value in row.values.items() if "epoch" in key.lower().split("/")}
            first_epochs = epochs | first_epochs
            if any(row.step < last_steps.get(key, row.step) for key in row.values):
                stretches.append((line, {}, any(value > first_epochs[key] for key, value in epochs.items())))
                last_steps.clear()
            last_steps |= dict.fromkeys(row.values, row.step)
            note_steps(stretches[-1][1], row.values, row.step)
    return stretches
