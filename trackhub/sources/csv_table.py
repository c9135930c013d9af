"""A CSV log as people really save it: any separator and letter case, a title above the header, and empty rows."""

import csv
import re
import unicodedata
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

SEPARATORS = ",;\t|"
LINES_BEFORE_HEADER = 20
LONGEST_HEADER = 1_000_000
STEP_NAMES = ("step", "global_step", "_step", "iteration", "iter", "epoch")
"""Of several, the first is the step and the others are curves."""
MISSING = ("", "na", "n/a", "#n/a", "none", "null", "-")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_GROUPED = re.compile(r"[-+]?[0-9]{1,3}(?:([., '\u00a0\u202f])[0-9]{3})(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]+)?")


class Header(NamedTuple):
    """A log's first row."""

    line: int
    separator: str
    names: list[str]

    def column(self, *wanted: str) -> int | None:
        """Return the column of the first of these names that there is, in any letter case."""
        names = [name.lower().replace(" ", "_") for name in self.names]
        return next((names.index(name) for name in wanted if name in names), None)


def find_header(path: Path) -> Header | None:
    """Return the first row that has a column of steps, if there is one near the top."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = file.read(LONGEST_HEADER).split("\n")[:LINES_BEFORE_HEADER]
    for number, line in enumerate(lines):
        options = [Header(number, separator, _cells(line, separator)) for separator in SEPARATORS]
        header = max(options, key=lambda option: len(option.names))
        if len(header.names) > 1 and header.column(*STEP_NAMES) is not None:
            return header
    return None


def is_header(cells: list[str]) -> bool:
    """Return whether a row names a column of steps, and holds no number."""
    return any(cell.lower() in STEP_NAMES for cell in cells) and not any(map(_is_float, cells))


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
        if self._header.separator == "," and _is_float(text):
            return float(text)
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
