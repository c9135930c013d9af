"""What the subcommands share: finding runs, and printing tables."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from trackhub.support.notices import printable

if TYPE_CHECKING:
    from trackhub.journal.folder import RunFolder


def runs_at(paths: Iterable[str]) -> list["RunFolder"]:
    """Return the runs at or below these paths, each once. A path with none is a mistake."""
    from trackhub.journal.folder import find_runs

    folders = {}
    for path in paths:
        found = {folder.path: folder for folder in find_runs(path)}
        if not found:
            raise FileNotFoundError(f"there is no run folder at or below {path}")
        folders.update(found)
    return list(folders.values())


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print rows under the headings of the first. Cells are plain text, never markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in rows[0]:
        table.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text("\n".join(map(printable, str(cell).split("\n")))) for cell in row.values()))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))
