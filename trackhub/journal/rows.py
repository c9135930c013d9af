"""Many records of scalars as arrays, and the one line of the journal that holds them."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, count
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from trackhub.journal.records import MAX_TIME, Scalars

MAX_POINTS = 200_000
"""The most points in one line."""
MAX_KEY_BYTES = 1 << 27
NO_ITERATION = -1

Layout = tuple[str, ...]
"""The keys of a row, in the order of its values."""
Integers = NDArray[np.int64]
Floats = NDArray[np.float64]

_COLUMNS = 5
_WORD = np.dtype("<i8")


class Packed(msgspec.Struct, tag_field="kind", tag="rows", gc=False):
    """`Rows` as the journal has them. Each part is compressed by zlib, whose checksum shows damage."""

    count: Annotated[int, msgspec.Meta(ge=1, le=MAX_POINTS)]
    keys: bytes
    columns: bytes
    values: bytes


class Points(NamedTuple):
    """Points sorted by key. Those of `keys[i]` lie from `bounds[i]` up to `bounds[i + 1]`, in the order of the rows."""

    keys: list[str]
    bounds: Integers
    rows: Integers
    values: Floats

    def by_key(self) -> Iterator[tuple[str, slice]]:
        """Yield each key, and where its points lie."""
        bounds = self.bounds.tolist()
        return zip(self.keys, map(slice, bounds, bounds[1:]), strict=True)


@dataclass
class Rows:
    """Records of scalars, with an element in each column for each. `values` has the rows' values, one after another."""

    _lane: ClassVar = Scalars._lane

    layouts: Sequence[Layout]
    layout: Integers
    """The index of each row's layout."""
    seq: Integers
    step: Integers
    at: Integers
    time: Floats
    values: Floats

    @property
    def _points(self) -> int:
        return len(self.values)

    @classmethod
    def of(cls, records: Sequence[Scalars]) -> Self:
        """Gather records."""
        dicts = [record.values for record in records]
        layouts: dict[Layout, int] = defaultdict(count().__next__)
        layout = map(layouts.__getitem__, map(tuple, dicts))
        seq = [record.seq for record in records]
        step = [record.step for record in records]
        at = [NO_ITERATION if record.at is None else record.at for record in records]
        integers = [np.fromiter(column, np.int64, len(records)) for column in (layout, seq, step, at)]
        time = np.fromiter([record.time for record in records], np.float64, len(records))
        values = np.fromiter(chain.from_iterable(map(dict.values, dicts)), np.float64)
        return cls(list(layouts), integers[0], integers[1], integers[2], integers[3], time, values)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> Self:
        """Put rows one after another."""
        layouts: dict[Layout, int] = {}
        layout = []
        for part in parts:
            numbers = np.array([layouts.setdefault(keys, len(layouts)) for keys in part.layouts], np.int64)
            layout.append(numbers[part.layout])
        columns = zip(*((part.seq, part.step, part.at, part.time, part.values) for part in parts), strict=True)
        return cls(list(layouts), np.concatenate(layout), *map(np.concatenate, columns))

    def records(self, kept: NDArray[np.bool_] | None = None) -> list[Scalars]:
        """Return a record for each row, or for each that is `kept`."""
        if kept is not None and not kept.all():
            return self.only(kept).records()
        values = iter(self.values.tolist())
        columns = (self.layout, self.seq, self.step, self.at, self.time)
        return [
            Scalars(time, step, dict(zip(self.layouts[layout], values, strict=False)), at=_or_none(at), seq=seq)
            for layout, seq, step, at, time in zip(*(column.tolist() for column in columns), strict=True)
        ]

    def only(self, kept: NDArray[np.bool_]) -> "Rows":
        """Return the rows that are `kept`."""
        values = self.values[kept.repeat(_widths(self.layouts)[self.layout])]
        layout, seq, step, at = (column[kept] for column in (self.layout, self.seq, self.step, self.at))
        return Rows(self.layouts, layout, seq, step, at, self.time[kept], values)

    def points(self, kept: NDArray[np.bool_] | None = None, is_wanted: Callable[[str], bool] | None = None) -> Points:
        """Return the points of the rows that are `kept`, under the wanted keys. By default that is all."""
        keys = list(filter(is_wanted, dict.fromkeys(chain.from_iterable(self.layouts))))
        rows = np.arange(len(self.layout)) if kept is None else np.flatnonzero(kept)
        if not keys or not len(rows):
            return Points([], np.zeros(1, np.int64), rows[:0], self.values[:0])
        if len(self.layouts) > 1:
            return self._sorted_points(keys, kept)
        # The usual case, in which the values are a table.
        columns = {key: column for column, key in enumerate(self.layouts[0])}
        table = self.values.reshape(len(self.layout), -1).T[[columns[key] for key in keys]]
        if len(rows) < len(self.layout):
            table = table[:, rows]
        return Points(keys, np.arange(len(keys) + 1) * len(rows), np.tile(rows, len(keys)), table.ravel())

    def _sorted_points(self, keys: list[str], kept: NDArray[np.bool_] | None) -> Points:
        unwanted = len(keys)
        numbers = {key: number for number, key in enumerate(keys)}
        narrowest = np.min_scalar_type(unwanted)  # Narrow numbers sort in linear time.
        listed = np.array([numbers.get(key, unwanted) for layout in self.layouts for key in layout], narrowest)
        widths = _widths(self.layouts)
        row_widths = widths[self.layout]
        row_of_point = np.arange(len(self.layout)).repeat(row_widths)
        # How far each row's keys in `listed` lie from its values.
        shifts = (widths.cumsum() - widths)[self.layout] - (row_widths.cumsum() - row_widths)
        key_of_point = listed[np.arange(len(self.values)) + shifts.repeat(row_widths)]
        if kept is not None and not kept.all():
            key_of_point[~kept[row_of_point]] = unwanted
        order = key_of_point.argsort(kind="stable")
        bounds = key_of_point[order].searchsorted(np.arange(unwanted + 1, dtype=narrowest))
        order = order[: bounds[-1]]
        present = [key for key, size in zip(keys, np.diff(bounds).tolist(), strict=True) if size]
        return Points(present, np.unique(bounds), row_of_point[order], self.values[order])

    def packed(self) -> Packed:
        """Return the rows as a line holds them. A column is stored as the differences between its numbers."""
        columns = np.array([self.layout, self.seq, self.step, self.at, self.time.view(np.int64)])
        columns[:, 1:] -= columns[:, :-1].copy()
        keys = _compressed_keys(tuple(self.layouts))
        return Packed(len(self.values), keys, _compressed(columns), _compressed(self.values.view(np.int64)))

    @classmethod
    def unpacked(cls, line: Packed) -> Self:
        """Return the rows of a line. Raises `ValueError` if it is damaged."""
        layouts = _layouts_in(line.keys)
        values = _numbers_in(line.values, line.count).view(np.float64)
        layout, seq, step, at, time = _numbers_in(line.columns, _COLUMNS * line.count).reshape(_COLUMNS, -1).cumsum(1)
        times = time.view(np.float64)
        if not (0 <= layout.min() <= layout.max() < len(layouts) and 0 <= times.min() <= times.max() <= MAX_TIME):
            raise ValueError("a row has no layout, or no time")
        if not _widths(layouts)[layout].sum() == len(values) == line.count:
            raise ValueError("the rows do not have a value for each key")
        return cls(layouts, layout, seq, step, at, times, values)


def _or_none(at: int) -> int | None:
    return None if at == NO_ITERATION else at


def _widths(layouts: Iterable[Layout]) -> Integers:
    return np.array(list(map(len, layouts)), np.int64)


def _compressed(numbers: NDArray[Any]) -> bytes:
    """Put the first bytes of all numbers first, then the second and so on: most of those repeat, or are zero."""
    planes = numbers.astype(_WORD).view(np.uint8).reshape(-1, _WORD.itemsize).T
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return compressor.compress(planes.tobytes()) + compressor.flush()


def _numbers_in(content: bytes, most: int) -> Integers:
    planes = np.frombuffer(_decompressed(content, most * _WORD.itemsize), np.uint8).reshape(_WORD.itemsize, -1)
    return np.ascontiguousarray(planes.T).view(_WORD).ravel().astype(np.int64, copy=False)


# A loop logs the same keys again and again.
@lru_cache(maxsize=8)
def _compressed_keys(layouts: tuple[Layout, ...]) -> bytes:
    return zlib.compress(msgspec.json.encode(layouts))


@lru_cache(maxsize=8)
def _layouts_in(content: bytes) -> tuple[Layout, ...]:
    return msgspec.json.decode(_decompressed(content, MAX_KEY_BYTES), type=tuple[Layout, ...])


def _decompressed(content: bytes, most: int) -> bytes:
    decompressor = zlib.decompressobj()
    try:
        plain = decompressor.decompress(content, most + 1)
    except zlib.error as error:
        raise ValueError(error) from None
    if not decompressor.eof:
        raise ValueError("a part is cut short, or too large")
    return plain
