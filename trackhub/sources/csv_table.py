"""A CSV log as people really save it: any separator and letter case, a title above the header, and empty rows."""

import csv
import re
import unicodedata
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

SEPARATORS = ",;\t|"
LINES_BEFORE_HEADER = 20
LONGEST_HEADER = 1_000_000
STEP_NAMES = (
    *("step", "global_step", "_step", "global_steps", "current_steps", "train_step", "training_step", "timestep"),
    *("total_timesteps", "timesteps_total", "num_timesteps", "total_env_interacts", "env_step", "env_steps"),
    *("iteration", "iter", "iter_num", "training_iteration", "epoch", "episode"),
    *("steps", "num_steps", "timesteps", "iterations", "iters", "epochs", "update", "updates", "num_updates", "round"),
)
"""Of several, the first is the step and the others are curves. `time/total_timesteps` counts as its last part."""
MISSING = ("", "na", "n/a", "#n/a", "none", "null", "-")
_SECTIONS = ("time", "train", "trainer", "training", "progress")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_GROUPED = re.compile(r"[-+]?[0-9]{1,3}(?:([., '\u00a0\u202f])[0-9]{3})(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]+)?")


class Header(NamedTuple):
    """A log's first row."""

    line: int
    separator: str
    names: list[str]

    def column(self, *wanted: str) -> int | None:
        """Return the column of the first of these names that there is, in any letter case and with any separators."""
        names = [_plain(name) for name in self.names]
        return next((names.index(name) for name in map(_plain, wanted) if name in names), None)

    def step_column(self) -> int | None:
        """Return the column of steps. A name with a section before it counts only if no plain one is there."""
        sections = [name.partition("/") for name in self.names]
        last_parts = [last if first.lower() in _SECTIONS else "" for first, _, last in sections]
        plain = self.column(*STEP_NAMES)
        return self._replace(names=last_parts).column(*STEP_NAMES) if plain is None else plain


@lru_cache(maxsize=10_000)
def _plain(name: str) -> str:
    return name[:1].lower() + re.sub(r"[ _-]", "", name[1:].lower())


def find_header(path: Path) -> Header | None:
    """Return the first row near the top that has a column of steps; or else, the one just above the first numbers."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = file.read(LONGEST_HEADER).split("\n")[:LINES_BEFORE_HEADER]
    rows = []
    for number, line in enumerate(lines):
        options = [Header(number, separator, _cells(line, separator)) for separator in SEPARATORS]
        header = max(options, key=lambda option: len(option.names))
        if len(header.names) > 1 and header.step_column() is not None:
            return header
        rows += [header] if any(header.names) else []
    above_numbers = (row for row, below in pairwise(rows) if any(map(_is_float, below.names)))
    return next(above_numbers, None)


def is_header(cells: list[str]) -> bool:
    """Return whether a row holds no number, and names a column of steps."""
    return not any(map(_is_float, cells)) and Header(0, ",", cells).step_column() is not None


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []


def rows_below(path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with the number of its line."""
    with path.open(encoding="utf-8-sig") as file:
        reader = csv.reader(islice(file, header.line + 1, None), delimiter=header.separator, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield header.line + 1 + reader.line_num, cells
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text: save it as that") from None
        except csv.Error as error:
            raise ValueError(f"{path}, line {header.line + 1 + reader.line_num}: {error}") from None


def unended_line(path: Path) -> int | None:
    """Return the number of the last line if it has no line end, which no logger leaves off unless it was cut short."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        last = deque(enumerate(file, 1), maxlen=1)
    return next((number for number, line in last if not line.endswith("\n")), None)


class Numbers:
    """Reads the numbers of one file, whose decimal mark its own cells tell."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path
        self._header = header
        self._mark: str | None = None

    def parse(self, cell: str, line: int) -> float | None:
        """Return a cell's number, or None if it is something else. Raises `ValueError` if it could be two numbers."""
        text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
        if self._header.separator in ("", ",") and _is_float(text):
            return float(text)
        if not self._header.separator:  # JSON has one way to write a number.
            return None
        if _THOUSANDS.fullmatch(text):
            has_groups = self._decimal_mark(cell, line) not in text
        else:
            has_groups = not _is_float(text.replace(",", "."))
        grouped = _GROUPED.fullmatch(text)
        if has_groups and grouped:
            text = text.replace(grouped[1], "")
        text = text.replace(",", ".")
        return float(text) if _is_float(text) else None

    def _decimal_mark(self, cell: str, line: int) -> str:
        """Return the mark of the first cell in which it cannot part thousands."""
        if self._mark is None:
            cells = (cell for _, row in rows_below(self._path, self._header) for cell in row)
            clear = (cell for cell in cells if _is_float(cell.replace(",", ".")) and not _THOUSANDS.fullmatch(cell))
            self._mark = next((mark for cell in clear for mark in ".," if mark in cell), None)
        if self._mark is None and "." in cell:  # Every program that writes such logs uses a point.
            self._mark = "."
        if self._mark is None:
            raise ValueError(
                f"{self._path}, line {line}: the comma in {cell} may mark decimals or thousands; save the numbers with "
                "a decimal point and no thousands separator"
            )
        return self._mark


def _is_float(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return "_" not in text
