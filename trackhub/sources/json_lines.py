"""A log with a JSON object on each line, as the rows of a table."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from trackhub.sources.csv_table import LINES_BEFORE_HEADER, LONGEST_HEADER, Header
from trackhub.support.trees import flattened

SEPARATOR = ""
"""What the header of such a log has."""


def find_header(path: Path) -> Header | None:
    """Return all the keys of the first lines, if those are objects. A lone one is a log only by its suffix."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = islice(filter(str.strip, file.read(LONGEST_HEADER).split("\n")), LINES_BEFORE_HEADER)
    rows = [row for row in map(_row_in, lines) if row]
    is_log = len(rows) > 1 or (bool(rows) and path.suffix.lower() in (".jsonl", ".ndjson"))
    return Header(-1, SEPARATOR, list(dict.fromkeys(key for row in rows for key in row))) if is_log else None


def rows_in(path: Path) -> Iterator[tuple[int, dict[str, str] | None]]:
    """Yield the cells of each line that is not empty, with its number. None stands for a line that is no object."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield from ((number, _row_in(line)) for number, line in enumerate(file, 1) if line.strip())


def _row_in(line: str) -> dict[str, str] | None:
    try:
        row = json.loads(line.strip().removesuffix(",")) if line.lstrip().startswith("{") else None
        return None if row is None else {key: _as_cell(value) for key, value in flattened(row)}
    except (ValueError, RecursionError):
        return None


def _as_cell(value: Any) -> str:
    if value is None:
        return ""
    return str(int(value) if isinstance(value, bool) else value).strip()
