"""Records into backend calls: renaming, batching, and finding the record that a tracker rejects."""

import copy
import json
import socket
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, cast

from msgspec.structs import replace

from trackhub.backends.base import Backend
from trackhub.delivery.cursor import Cursor
from trackhub.journal.folder import RunFolder
from trackhub.journal.records import Artifact, Data, Image, Params, Record, Scalars, count_points
from trackhub.support.notices import WarnOnce
from trackhub.support.secrets import Masker

MOST_WARNINGS = 10


def is_rejection(error: BaseException) -> bool:
    # A garbled reply, such as a proxy's error page, is a ValueError too, but says nothing of the record.
    garbled = isinstance(error, OSError | json.JSONDecodeError | UnicodeDecodeError)
    return isinstance(error, ValueError | TypeError | OverflowError) and not garbled


def describe(error: BaseException) -> str:
    """One line about an error. SDKs quote URLs in theirs, so it is masked."""
    cause, seen = error, set()
    while (deeper := cause.__cause__ or cause.__context__) and id(deeper) not in seen:
        seen.add(id(cause := deeper))
    if isinstance(cause, ConnectionError | TimeoutError | socket.gaierror):  # This says more than its many wrappers.
        error = cause
    text = " ".join(Masker().text(str(error)[:5000]).split())
    return f"{type(error).__name__}: {text if len(text) <= 400 else f'{text[:250]} ... {text[-150:]}'}"


class Sender:
    """Holds the calls that some records need. A call that fails stays first in line, so none before it is repeated."""

    def __init__(self, name: str, backend: Backend, folder: RunFolder, cursor: Cursor) -> None:
        self.calls: deque[list[Data]] = deque()
        self._name, self._backend, self._folder, self._cursor = name, backend, folder, cursor
        self._renames = type(backend).name_for is not Backend.name_for
        self._names: dict[str, str] = {}
        self._unreported: list[str] = []
        self._rejected_keys: set[str] = set()
        self._warn = WarnOnce()

    def second_line(self) -> Self:
        """A sender with calls of its own, which shares this one's names and warnings."""
        other = copy.copy(self)
        other.calls = deque()
        return other

    def load(self, records: Iterable[Record]) -> None:
        batch: list[Data] = []
        room = 0
        for record in self._prepared(records):
            if type(record) is not Scalars:
                self.calls.append([record])
                continue
            if len(record.values) > room:
                batch, room = [], self._backend.batch_points
                self.calls.append(batch)
            batch.append(record)
            room -= len(record.values)
        if self._unreported:
            shown, more = self._unreported[:MOST_WARNINGS], len(self._unreported) - MOST_WARNINGS
            self._warn(f"{self._name} needs other names: {', '.join(shown)}" + (f" and {more} more" * (more > 0)))
            self._unreported.clear()

    def _prepared(self, records: Iterable[Record]) -> Iterator[Data]:
        limit = self._backend.batch_points
        for record in records:
            if type(record) is Scalars and not self._renames and len(record.values) <= limit:
                yield record
            elif isinstance(record, Scalars):
                yield from _pieces(replace(record, values=self._renamed(record.values)), limit)
            elif isinstance(record, Params):
                yield replace(record, values=self._renamed(record.values))
            elif isinstance(record, Data):
                yield replace(record, key=self._name_for(record.key))

    def _renamed(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self._names.get(key) or self._name_for(key): value for key, value in values.items()}

    def _name_for(self, key: str) -> str:
        if key not in self._names:
            name = self._names[key] = self._backend.name_for(key)
            if name != key:
                self._unreported.append(f"{key!r} is {name!r}")
        return self._names[key]

    def send_next(self) -> None:
        """Make the first call. A failure that may pass, and refused access, are the caller's."""
        call, halves = self.calls[0], []
        try:
            self._write(call)
            self._backend.flush()
        except NotImplementedError:
            self._cursor.unsupported += sum(map(count_points, call))
            kind = type(call[0]).__name__.lower()
            self._warn(f"{self._name} takes no {kind} records; they are kept in {self._folder.path}")
        except Exception as error:
            if not is_rejection(error):
                raise
            halves = _halves(call)
            if not halves:
                self._skip(call[0], error)
        self.calls.popleft()
        self.calls.extendleft(reversed(halves))

    def _write(self, call: list[Data]) -> None:
        record = call[0]
        if isinstance(record, Scalars):
            self._backend.write_scalars(cast("list[Scalars]", call))
            return
        if isinstance(record, Image | Artifact):
            record = replace(record, path=str(self._folder.blob(record.path)))
        getattr(self._backend, f"write_{type(record).__name__.lower()}")(record)

    def _skip(self, record: Data, error: Exception) -> None:
        self._cursor.rejected += 1
        key = next(iter(record.values), "") if isinstance(record, Scalars | Params) else record.key
        if key not in self._rejected_keys and len(self._rejected_keys) < MOST_WARNINGS:
            self._rejected_keys.add(key)
            self._warn(f"{self._name} rejected a record of {key!r}, which stays in the journal ({describe(error)})")


def _halves(call: list[Data]) -> list[list[Data]]:
    if len(call) > 1:
        return [call[: len(call) // 2], call[len(call) // 2 :]]
    if isinstance(call[0], Scalars | Params) and len(call[0].values) > 1:
        return [[piece] for piece in _pieces(call[0], (len(call[0].values) + 1) // 2)]
    return []


def _pieces(record: Scalars | Params, size: int) -> list[Data]:
    if len(record.values) <= size:
        return [record]
    items = list(record.values.items())
    return [replace(record, values=dict(items[start : start + size])) for start in range(0, len(items), size)]
