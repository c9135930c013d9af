"""A journal's scalars, gathered in columns."""

import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.records import Scalars, SystemMetrics

NO_ITERATION = -1


class Curve(NamedTuple):
    """The points under one key, in journal order: the row that each is in, and its value."""

    key: str
    rows: NDArray[np.intp]
    values: NDArray[np.float64]


class Columns:
    """Has a row for each record. It takes many at a time, since a statement for each would cost more than decoding."""

    def __init__(self) -> None:
        self._key_numbers: dict[str, int] = defaultdict(count().__next__)
        self._places, self._times = array("d"), array("d")
        self._steps, self._iterations, self._widths = array("q"), array("q"), array("q")
        self._keys, self._values = array("I"), array("d")

    def add(self, records: Sequence[Scalars | SystemMetrics], places: Sequence[int]) -> None:
        rows = [record.values for record in records]
        iterations = [getattr(record, "at", None) for record in records]
        _extend(self._places, places)
        _extend(self._steps, [record.step for record in records])
        _extend(self._times, [record.time for record in records])
        _extend(self._iterations, [NO_ITERATION if iteration is None else iteration for iteration in iterations])
        _extend(self._widths, list(map(len, rows)))
        _extend(self._keys, list(map(self._key_numbers.__getitem__, chain.from_iterable(rows))))
        _extend(self._values, list(chain.from_iterable(map(dict.values, rows))))

    @property
    def places(self) -> NDArray[np.float64]:
        return np.asarray(self._places)

    @property
    def times(self) -> NDArray[np.float64]:
        return np.asarray(self._times)

    @property
    def steps(self) -> NDArray[np.int64]:
        return np.asarray(self._steps)

    @property
    def iterations(self) -> NDArray[np.int64]:
        return np.asarray(self._iterations)

    def curves(self) -> Iterator[Curve]:
        """Yield the curves in the order in which their keys first came."""
        narrowest = np.min_scalar_type(len(self._key_numbers))  # Narrow keys sort in linear time.
        keys = np.asarray(self._keys).astype(narrowest)
        points_by_key = np.split(keys.argsort(kind="stable"), np.bincount(keys).cumsum())
        row_of_point = np.repeat(np.arange(len(self._steps)), self._widths)
        values = np.asarray(self._values)
        for key, points in zip(self._key_numbers, points_by_key, strict=False):
            yield Curve(key, row_of_point[points], values[points])


def _extend(column: "array[Any]", numbers: Sequence[Any]) -> None:
    """Do as `column.extend`, which converts numbers several times more slowly."""
    column.frombytes(struct.pack(f"{len(numbers)}{column.typecode}", *numbers))
