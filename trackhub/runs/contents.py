"""All that has been read of a journal, before anything is superseded."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from trackhub.journal.encoding import decode, encode
from trackhub.journal.reader import Chunk
from trackhub.journal.records import Scalars, SystemMetrics
from trackhub.runs.cache import Block, BlockWriter, Cache
from trackhub.runs.columns import Columns, StoredColumns


class Placed(NamedTuple):
    """A record and its place, which starts as its number in the journal."""

    place: float
    record: Any


class StoredContents(NamedTuple):
    """`Contents` as the cache has them."""

    scalars: StoredColumns
    system_metrics: StoredColumns
    other_places: Block
    other_lines: Block
    attempts: dict[int, int]
    records: int
    damaged: int
    unknown: int


@dataclass
class Contents:
    """The numbers in columns, and the other records in a list."""

    scalars: Columns = field(default_factory=Columns)
    system_metrics: Columns = field(default_factory=Columns)
    others: list[Placed] = field(default_factory=list)
    attempts: dict[int, int] = field(default_factory=dict)
    """For each segment, the place of its first record. An attempt begins there even if its first line is damaged."""
    records: int = 0
    damaged: int = 0
    unknown: int = 0

    def extend(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self._add(chunk)
        self.scalars.sort_by_key()
        self.system_metrics.sort_by_key()

    def _add(self, chunk: Chunk) -> None:
        self.damaged += chunk.damaged
        self.unknown += len(chunk.unknown)
        self.attempts.setdefault(chunk.end.segment, self.records)
        places = range(self.records, self.records + len(chunk.records))
        self.records += len(chunk.records)
        scalars = [record for record in chunk.records if type(record) is Scalars]
        if len(scalars) == len(chunk.records):
            self.scalars.add(scalars, places)
            return
        scalar_places = []
        for place, record in zip(places, chunk.records, strict=True):
            if type(record) is Scalars:
                scalar_places.append(place)
            elif type(record) is SystemMetrics:
                self.system_metrics.add([record], [place])
            else:
                self.others.append(Placed(place, record))
        self.scalars.add(scalars, scalar_places)

    def store(self, writer: BlockWriter) -> StoredContents:
        return StoredContents(
            self.scalars.store(writer),
            self.system_metrics.store(writer),
            writer.write(np.array([placed.place for placed in self.others], np.int64)),
            writer.write(np.frombuffer(encode([placed.record for placed in self.others]), np.uint8)),
            self.attempts,
            self.records,
            self.damaged,
            self.unknown,
        )

    @classmethod
    def restore(cls, stored: StoredContents, cache: Cache) -> Self:
        """Raises `ValueError` if the cache is damaged, which may also show only when a column is used."""
        places = cache.read_block(stored.other_places, np.int64).tolist()
        records = decode(cache.read_block(stored.other_lines, np.uint8).tobytes()).records
        return cls(
            Columns.restore(stored.scalars, cache),
            Columns.restore(stored.system_metrics, cache),
            [Placed(*pair) for pair in zip(places, records, strict=True)],
            dict(stored.attempts),
            stored.records,
            stored.damaged,
            stored.unknown,
        )
