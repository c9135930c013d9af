"""A journal's scalars, gathered in columns."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain, count
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.records import Scalars, SystemMetrics
from trackhub.runs.cache import Block, BlockWriter, Cache, DamagedCacheError

NO_ITERATION = -1


class Column:
    """An array that grows, and whose start may stay in the cache until it is needed."""

    def __init__(self, dtype: type[np.generic], load: Callable[[], NDArray[Any]] | None = None) -> None:
        self._dtype = dtype
        self._load = load
        self._parts: list[NDArray[Any]] = []

    def extend(self, numbers: NDArray[Any]) -> None:
        self._parts.append(numbers)

    def array(self) -> NDArray[Any]:
        if self._load:
            self._parts.insert(0, self._load())
            self._load = None
        if len(self._parts) != 1:
            self._parts = [np.concatenate([np.empty(0, self._dtype), *self._parts])]
        return self._parts[0]


class StoredColumns(NamedTuple):
    """Where the cache has the columns: those of the rows, and for each key its rows and its values."""

    places: Block
    times: Block
    steps: Block
    iterations: Block
    curves: dict[str, tuple[Block, Block]]


class _Batch:
    """Points that are not yet sorted by key."""

    def __init__(self) -> None:
        self.key_numbers: dict[str, int] = defaultdict(count().__next__)
        self.places, self.times = array("d"), array("d")
        self.steps, self.iterations, self.widths = array("q"), array("q"), array("q")
        self.keys, self.values = array("I"), array("d")


class Columns:
    """Has a row for each record. It takes many at a time, since a statement for each would cost more than decoding.

    Call `sort_by_key` after adding, and before reading.
    """

    def __init__(self) -> None:
        self.places, self.times = Column(np.float64), Column(np.float64)
        self.steps, self.iterations = Column(np.int64), Column(np.int64)
        self.rows: dict[str, Column] = {}
        """For each key, in the order in which they first came, the row that each of its points is in."""
        self.values: dict[str, Column] = {}
        self._row_count = 0
        self._batch = _Batch()

    def add(self, records: Sequence[Scalars | SystemMetrics], places: Sequence[int]) -> None:
        batch = self._batch
        rows = [record.values for record in records]
        iterations = [getattr(record, "at", None) for record in records]
        _extend(batch.places, places)
        _extend(batch.steps, [record.step for record in records])
        _extend(batch.times, [record.time for record in records])
        _extend(batch.iterations, [NO_ITERATION if iteration is None else iteration for iteration in iterations])
        _extend(batch.widths, list(map(len, rows)))
        _extend(batch.keys, list(map(batch.key_numbers.__getitem__, chain.from_iterable(rows))))
        _extend(batch.values, list(chain.from_iterable(map(dict.values, rows))))

    def sort_by_key(self) -> None:
        batch, self._batch = self._batch, _Batch()
        if not batch.steps:
            return
        self.places.extend(np.asarray(batch.places))
        self.times.extend(np.asarray(batch.times))
        self.steps.extend(np.asarray(batch.steps))
        self.iterations.extend(np.asarray(batch.iterations))
        narrowest = np.min_scalar_type(len(batch.key_numbers))  # Narrow keys sort in linear time.
        keys = np.asarray(batch.keys).astype(narrowest)
        points_by_key = np.split(keys.argsort(kind="stable"), np.bincount(keys).cumsum())
        row_of_point = np.repeat(np.arange(len(batch.steps), dtype=np.int64) + self._row_count, batch.widths)
        values = np.asarray(batch.values)
        for key, points in zip(batch.key_numbers, points_by_key, strict=False):
            if key not in self.rows:
                self.rows[key], self.values[key] = Column(np.int64), Column(np.float64)
            self.rows[key].extend(row_of_point[points])
            self.values[key].extend(values[points])
        self._row_count += len(batch.steps)

    def store(self, writer: BlockWriter) -> StoredColumns:
        """Write the columns. Keys that are always logged together share one block of rows."""
        curves = {}
        last_rows, rows_block = None, None
        for key, column in self.rows.items():
            if rows_block is None or last_rows is None or not np.array_equal(column.array(), last_rows):
                last_rows, rows_block = column.array(), writer.write(column.array())
            curves[key] = rows_block, writer.write(self.values[key].array())
        places, times, steps, iterations = (
            writer.write(column.array()) for column in (self.places, self.times, self.steps, self.iterations)
        )
        return StoredColumns(places, times, steps, iterations, curves)

    @classmethod
    def restore(cls, stored: StoredColumns, source: Cache) -> Self:
        """Return columns that read their blocks when they are first used, and may raise `DamagedCacheError` then."""
        columns = cls()
        row_count = columns._row_count = stored.steps.size // np.dtype(np.int64).itemsize

        def column(block: Block, dtype: type[np.generic], like: Block) -> Column:
            if block.size != like.size:
                raise DamagedCacheError("the cache's columns differ in length")
            return Column(dtype, partial(source.read_block, block, dtype))

        @cache
        def read_rows(block: Block) -> NDArray[np.int64]:
            rows = source.read_block(block, np.int64)
            if not len(rows) or rows.min() < 0 or rows.max() >= row_count:
                raise DamagedCacheError("the cache names rows that it lacks")
            return rows

        columns.places = column(stored.places, np.float64, like=stored.steps)
        columns.times = column(stored.times, np.float64, like=stored.steps)
        columns.steps = column(stored.steps, np.int64, like=stored.steps)
        columns.iterations = column(stored.iterations, np.int64, like=stored.steps)
        for key, (rows_block, values_block) in stored.curves.items():
            columns.rows[key] = Column(np.int64, partial(read_rows, rows_block))
            columns.values[key] = column(values_block, np.float64, like=rows_block)
        return columns


def _extend(column: "array[Any]", numbers: Sequence[Any]) -> None:
    """Do as `column.extend`, which converts numbers several times more slowly."""
    column.frombytes(struct.pack(f"{len(numbers)}{column.typecode}", *numbers))
