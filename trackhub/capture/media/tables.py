"""Rows or a DataFrame, into a table of plain cells."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from operator import length_hint
from typing import Any, NamedTuple

from trackhub.capture.limits import (
    MAX_TABLE_CELLS,
    MAX_TEXT_LENGTH,
    MAX_VECTOR_LENGTH,
    free_key,
    shortened,
    storable_text,
)
from trackhub.capture.media.jobs import Stamp
from trackhub.capture.media.writer import Encoded, MediaJob
from trackhub.capture.recorder import POINT_BYTES, RECORD_BYTES
from trackhub.journal.records import MAX_STEP, Table
from trackhub.support.notices import WarnOnce
from trackhub.support.secrets import MASK, Masker
from trackhub.support.spreadsheets import csv_text

Cell = bool | int | float | str | None
_ELEMENT_CHARACTERS = 8  # About what a tensor's element takes as text.
_UNCHANGING = (str, float, int, bool, type(None))


class _TensorCell(NamedTuple):
    read: Callable[[], Any]
    characters: int


def table_job(stamp: Stamp, table: Any, columns: Sequence[str] | None, warn: WarnOnce) -> MediaJob:
    """Copy a table's cells. Tensors among them are read, and text is masked, on the media thread."""
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}]")
    names, rows = _names_and_rows(table, columns)
    headings = _distinct([storable_text(str(name)) for name in names])
    copied, characters = _copy_rows(rows, sum(map(len, headings)))

    def encode(hurry: bool) -> Encoded:
        masker = Masker()
        cells = [masker.row(headings, [_plain(cell) for cell in row]) for row in copied]
        masked = [name for index, name in enumerate(headings) if any(row[index] == MASK for row in cells)]
        if masked:
            warn(
                f"the table {shortened(stamp.key)} has secrets masked under {', '.join(map(shortened, masked))}; "
                "list a column that holds none in TRACKHUB_NOT_SECRETS",
                ("masked", stamp.key),
            )
        shown = [masker.logged(heading) for heading in headings]
        record = stamp.record(Table, "table.csv", shown, cells)
        return Encoded(record, _as_csv([shown, *cells]).encode())

    return MediaJob(stamp.key, RECORD_BYTES + characters + POINT_BYTES * len(rows) * len(names), encode)


def _copy_rows(rows: Iterable[Sequence[Any]], characters: int) -> tuple[list[list[Cell | _TensorCell]], int]:
    """Return copies of the cells, and the count of characters with theirs added."""
    copied = []
    for row in rows:
        copied.append([_copy_cell(cell) for cell in row])
        characters += sum(len(cell) for cell in copied[-1] if isinstance(cell, str))
        characters += sum(cell.characters for cell in copied[-1] if isinstance(cell, _TensorCell))
        if characters > MAX_TEXT_LENGTH:
            raise ValueError(f"it has {characters:,} characters or more, and the limit is {MAX_TEXT_LENGTH:,}")
    return copied, characters


def _names_and_rows(table: Any, columns: Sequence[str] | None) -> tuple[list[Any], list[Sequence[Any]]]:
    if hasattr(table, "columns") and hasattr(table, "shape"):
        _check_cells(*table.shape)
        table = _columns_of_frame(table)
    elif isinstance(table, Mapping):
        table = _Columns(table.items())
    if isinstance(table, _Columns):
        chosen = table if columns is None else [(name, dict(table)[name]) for name in _present(columns, dict(table))]
        return _rows_of_columns(chosen)
    if isinstance(table, str | bytes) or not isinstance(table, Iterable):
        raise TypeError(f"a {type(table).__name__} is not a list of rows, a mapping of columns or a DataFrame")
    if hasattr(table, "shape"):
        _check_cells(math.prod(table.shape), 1)
    rows, cells = [], 0
    for row in table:  # It may be a generator, which is read no further than the limit.
        rows.append(row._asdict() if hasattr(row, "_asdict") else row)
        width = length_hint(row)
        cells += max(width if columns is None else min(width, len(columns)), 1)
        _check_cells(cells, 1)
    if rows and all(isinstance(row, Mapping) for row in rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
        names = names if columns is None else _present(columns, names)
        _check_cells(len(rows), len(names))
        return names, [[row.get(name) for name in names] for row in rows]
    return _named_sequences(rows, columns)


class _Columns(list[tuple[Any, Any]]):
    """Pairs of a name and a column. A DataFrame's names may repeat, so these are no mapping."""


def _columns_of_frame(frame: Any) -> _Columns:
    if not hasattr(frame, "iloc"):  # Polars, and others without an index.
        return _Columns((name, frame[name].to_list()) for name in frame.columns)
    counts_rows = frame.index.name is None and frame.index.tolist() == list(range(len(frame)))
    if not counts_rows:  # The index says what each row is, as after `groupby` or `describe`.
        frame = frame.reset_index(allow_duplicates=True)
    return _Columns((name, column.tolist()) for name, column in frame.items())


def _present(wanted: Sequence[str], names: Iterable[Any]) -> list[Any]:
    missing = [name for name in wanted if name not in names]
    if missing:
        raise ValueError(f"it has no column {missing[0]!r}")
    return list(wanted)


def _rows_of_columns(columns: Sequence[tuple[Any, Any]]) -> tuple[list[Any], list[Sequence[Any]]]:
    for name, column in columns:
        if not _is_sequence(column):
            raise TypeError(f"the column {name!r} is a {type(column).__name__}, not a list; one row is [{{...}}]")
    lengths = {len(column) for _, column in columns}
    if len(lengths) > 1:
        raise ValueError(f"its columns differ in length, from {min(lengths)} to {max(lengths)}")
    _check_cells(max(lengths, default=0), len(columns))
    return [name for name, _ in columns], list(zip(*(column for _, column in columns), strict=True))


def _named_sequences(rows: list[Any], columns: Sequence[str] | None) -> tuple[list[Any], list[Sequence[Any]]]:
    if not all(_is_sequence(row) for row in rows):
        raise TypeError("its rows must all be mappings, or all be lists")
    if columns is None:
        columns = [str(index) for index in range(len(rows[0]) if rows else 0)]
    _check_cells(len(rows), len(columns))
    for number, row in enumerate(rows):
        if len(row) != len(columns):
            raise ValueError(f"row {number} has {len(row)} cells, and there are {len(columns)} columns")
    return list(columns), rows


def _is_sequence(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0 and not isinstance(value, str | bytes | Mapping)


def _check_cells(rows: int, columns: int) -> None:
    if rows * columns > MAX_TABLE_CELLS:
        raise ValueError(f"it has more cells than the limit of {MAX_TABLE_CELLS:,}")


def _distinct(names: list[str]) -> list[str]:
    """Number the names that repeat, so that no two columns share one."""
    distinct: dict[str, None] = {}
    for name in names:
        distinct[free_key(name, distinct, "_")] = None
    return list(distinct)


def _copy_cell(cell: Any) -> Cell | _TensorCell:
    """Return a value that the user can no longer change, or for a tensor, what will read its copy."""
    if type(cell) in _UNCHANGING:
        unchanging: Cell = cell
        return unchanging
    if type(cell).__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if hasattr(cell, "shape") and math.prod(cell.shape) > MAX_VECTOR_LENGTH:
        return f"<{type(cell).__name__} of shape {tuple(cell.shape)}>"
    if hasattr(cell, "is_cpu"):
        from trackhub.capture.media.images import copy_elements

        read, _ = copy_elements(cell)
        return _TensorCell(read, _ELEMENT_CHARACTERS * cell.numel())
    return _plain(cell.tolist() if hasattr(cell, "tolist") else cell)


def _plain(cell: Any) -> Cell:
    if isinstance(cell, _TensorCell):
        cell = cell.read().tolist()
    if cell is None or isinstance(cell, bool):
        return cell
    if isinstance(cell, Integral):
        return int(cell) if abs(int(cell)) <= MAX_STEP else str(cell)
    if isinstance(cell, Real) and math.isfinite(cell):
        return float(cell)
    return storable_text(str(cell))


def _as_csv(rows: Iterable[Sequence[Cell]]) -> str:
    return "".join(",".join(map(_csv_cell, row)) + "\n" for row in rows)


def _csv_cell(cell: Cell) -> str:
    if cell is None:
        return ""
    return csv_text(cell) if isinstance(cell, str) else str(cell)
