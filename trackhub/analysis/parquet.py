"""Runs as two Parquet files: one of their points, and one with a row for each run."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from trackhub.analysis.export import Columns, LabelledColumns, run_row
from trackhub.runs.overview import Overview

ROWS_PER_GROUP = 1 << 19
"""So many points are held before they are written."""


def write_points(file: BinaryIO, curves: Iterable[LabelledColumns], empty: Columns) -> None:
    """Write the points. `empty` has the columns' names and types."""
    import pyarrow
    import pyarrow.parquet

    def table(parts: list[LabelledColumns]) -> Any:
        owners = np.arange(len(parts)).repeat([len(part.columns["step"]) for part in parts])
        texts = {name: pyarrow.array([_valid(getattr(part, name)) for part in parts]) for name in ("run", "key")}
        numbers = {name: np.concatenate([part.columns[name] for part in parts]) for name in empty}
        return pyarrow.table({name: text.take(owners) for name, text in texts.items()} | numbers)

    with pyarrow.parquet.ParquetWriter(file, table([LabelledColumns("", "", empty)]).schema) as writer:
        for group in _groups(curves):
            writer.write_table(table(group))


def _groups(curves: Iterable[LabelledColumns]) -> Iterator[list[LabelledColumns]]:
    group, rows = [], 0
    for curve in curves:
        group.append(curve)
        rows += len(curve.columns["step"])
        if rows >= ROWS_PER_GROUP or len(group) >= ROWS_PER_GROUP // 32:
            yield group
            group, rows = [], 0
    if group:
        yield group


def write_runs(file: BinaryIO, runs: Mapping[str, Overview]) -> None:
    """Write each run's labels, params and summary."""
    import pyarrow
    import pyarrow.parquet

    rows = [run_row(label, run) | {"id": run.id, "ended": run.end_time} for label, run in runs.items()]
    columns = {}
    taken: set[str] = set()
    for name in dict.fromkeys(name for row in rows for name in row):
        heading = _valid(name)
        while heading.lower() in taken:  # SQL does not tell capitals apart.
            heading += "_"
        taken.add(heading.lower())
        columns[heading] = _of_one_type([row.get(name) for row in rows])
    columns["tags"] = pyarrow.array([run.tags for run in runs.values()], pyarrow.list_(pyarrow.string()))
    pyarrow.parquet.write_table(pyarrow.table(columns), file)


def _of_one_type(values: list[Any]) -> Any:
    """A column has one type, so a param of several kinds becomes text: JSON, unless it is text already."""
    import pyarrow

    given = [value for value in values if value is not None]
    kinds = set(map(type, given))
    widest = 2**63 if kinds == {int} else 2**53
    fits = all(abs(value) < widest for value in given if type(value) is int)
    if kinds == {bool} or (kinds and kinds <= {int, float} and fits):
        return pyarrow.array(values)
    texts = [value if isinstance(value, str | None) else json.dumps(value) for value in values]
    return pyarrow.array([text and _valid(text) for text in texts], pyarrow.string())


def _valid(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
