"""Tables for a terminal. Cells are plain text, and no column is dropped to make a table fit."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from rich.cells import cell_len

from trackhub.analysis.runs import short_names
from trackhub.cli.common import print_lines
from trackhub.support.notices import printable

GAP = "  "
NARROWEST = 40
NARROWEST_WRAPPED = 24
UNLIMITED = 10_000

Column = list[list[str]]
"""The heading and then each cell, as lines."""


def output_width() -> int:
    """Return the terminal's width. In a pipe, a row is one line unless `COLUMNS` is set."""
    if not sys.stdout.isatty() and "COLUMNS" not in os.environ:
        return UNLIMITED
    return max(shutil.get_terminal_size().columns, NARROWEST)


def print_table(rows: Sequence[Mapping[str, object]], name_column: str | None = None) -> None:
    """Print rows under the headings of the first, as `table_lines` lays them out."""
    print_lines(table_lines(rows, output_width(), name_column))


def table_lines(rows: Sequence[Mapping[str, object]], width: int, name_column: str | None = None) -> Iterator[str]:
    """Yield a table's lines. If it is too wide, the names in `name_column` are shortened, and long cells are wrapped.

    Columns that still do not fit go on in a further table, which repeats the names.
    """
    headings = list(rows[0])
    columns = [[_lines(heading), *(_lines(row[heading]) for row in rows)] for heading in headings]
    names = headings.index(name_column) if name_column else 0
    excess = _width(*columns) - width
    if excess > 0:
        room = max(width // 3, _width(columns[names]) - excess)
        columns[names] = _wrapped(_shortened(columns[names], room) if name_column else columns[names], room)
    block: list[Column] = []
    for column in columns:
        room = width - _width(*block, [])
        is_prose = column is columns[-1] and room >= NARROWEST_WRAPPED
        if _width(column) > room and not is_prose and len(block) > names + 1:
            yield from (*_block_lines(block), "")
            block = [columns[names]]
        block.append(_wrapped(column, width - _width(*block, [])))
    yield from _block_lines(block)


def _lines(cell: object) -> list[str]:
    return [printable(line) for line in str(cell).split("\n")]


def _width(*columns: Column) -> int:
    widths = [max((cell_len(line) for cell in column for line in cell), default=0) for column in columns]
    return sum(widths) + len(GAP) * (len(columns) - 1)


def _shortened(column: Column, width: int) -> Column:
    heading, *cells = column
    return [heading, *([name] for name in short_names([" ".join(cell) for cell in cells], width))]


def _wrapped(column: Column, width: int) -> Column:
    def pieces(line: str) -> list[str]:
        if cell_len(line) <= width:
            return [line]
        has_wide_characters = cell_len(line) > len(line)
        return textwrap.wrap(line, max(width // 2 if has_wide_characters else width, 1))

    return [[piece for line in cell for piece in pieces(line)] for cell in column]


def _block_lines(columns: Sequence[Column]) -> Iterator[str]:
    widths = list(map(_width, columns))
    for cells in zip(*columns, strict=True):
        for parts in zip_longest(*cells, fillvalue=""):
            padded = (part + " " * (width - cell_len(part)) for part, width in zip(parts, widths, strict=True))
            yield GAP.join(padded).rstrip()
