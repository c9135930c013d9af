"""Records into calls on one backend: native forms or fallbacks, the tracker's names, and batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from trackhub.backends.base import Backend
from trackhub.backends.errors import RejectedError, UnavailableError
from trackhub.delivery.uploads import Upload, UploadCounter
from trackhub.journal.folder import RunFolder
from trackhub.journal.records import Axis, Entry, Image, Provenance, Scalars, SystemMetrics, Text
from trackhub.mirror.blobs import UnsentError
from trackhub.support.notices import WarnOnce

RENAMES_SHOWN = 10
NOT_FINITE = "not_finite/"
"""Goes before the key of a value that the tracker cannot hold."""
CAPTION = "/caption"
"""Goes after the key of an image whose caption arrives as a text."""


class BackendCaller:
    """Forms and makes one backend's calls. A call is a list: several `Scalars`, or one record of any kind."""

    def __init__(self, name: str, backend: Backend, folder: RunFolder, warn: WarnOnce) -> None:
        self.name = name
        self.backend = backend
        self.folder = folder
        self.upload: Upload | None = None
        """The file that is being sent. Any thread may read this."""
        is_counting = type(backend).bytes_uploaded is not Backend.bytes_uploaded
        self.counter = UploadCounter(backend.bytes_uploaded) if is_counting else None
        self._renames = type(backend).name_for is not Backend.name_for
        self._names: dict[str, str] = {}
        self._unreported: list[str] = []
        self._axis_params: set[str] = set()
        """Keys that the user did not choose, so renaming them is no news."""
        self._warn = warn
        self._warn_of_value = WarnOnce()

    def calls_for(self, records: Iterable[Entry]) -> list[list[Entry]]:
        """Group records into calls, in order, each in a form that the backend takes."""
        calls: list[list[Entry]] = []
        limit = self.backend.batch_points
        room = 0
        for record in self._forms(records):
            if type(record) is not Scalars:
                calls.append([record])
                room = 0
                continue
            size = len(record.values)
            if size > limit:
                calls.extend([piece] for piece in pieces(record, limit))
                room = 0
                continue
            if size > room or not room:
                calls.append([])
                room = limit
            calls[-1].append(record)
            room -= size
        return calls

    def send(self, call: list[Any]) -> None:
        """Make one call, and return once the tracker has its records."""
        write = getattr(self.backend, f"write_{call[0].kind}", None)
        if write is None:
            raise NotImplementedError
        if self._renames:
            call = [self._renamed(record) for record in call]
            self._report_renames()
        record = call[0]
        content: Any = call if type(record) is Scalars else self._with_full_path(record._shared())
        if record._has_blob and content.path:
            self.upload = Upload(content.path, is_counted=self.counter is not None)
        try:
            with self.backend._around_call():
                write(content)
                self.backend.flush()
        finally:
            self.upload = None

    def _forms(self, records: Iterable[Entry]) -> Iterator[Entry]:
        for record in records:
            if not hasattr(self.backend, f"write_{record.kind}"):
                fallback = record._fallback()
                if type(record) is Axis:
                    self._axis_params.update(*map(keys_of, fallback))
                yield from self._forms(fallback)
                if record._points and not fallback:  # It is counted when its turn comes.
                    yield record
            elif type(record) is Image and record.caption and not self.backend.shows_captions:
                yield record
                yield Text(record.time, record.key + CAPTION, record.step, record.caption)
            elif type(record) is Provenance:  # A backend gets the facts, and the file as any other does.
                yield Provenance(record.time, record._shared_facts())
                yield from self._forms(record._fallback())
            elif self.backend.largest_value and isinstance(record, Scalars | SystemMetrics):
                yield self._within(self.backend.largest_value, record)
            else:
                yield record

    def _within(self, limit: float, record: Scalars | SystemMetrics) -> Entry:
        """Return the record with a mark in place of each value that the tracker cannot hold."""
        odd = [key for key, value in record.values.items() if not abs(value) <= limit]
        if not odd:
            return record
        values = dict(record.values)
        for key in odd:
            self._warn_of_value(f"{self.name} cannot show {values[key]}, so {NOT_FINITE + key!r} marks such steps", key)
            if not self.backend._stores_nan_unseen:
                del values[key]
            values[NOT_FINITE + key] = 1.0
        return replace(record, values=values)

    def _with_full_path(self, record: Any) -> Any:
        try:
            return self.folder.whole(record)
        except (UnsentError, ConnectionError) as error:  # The bucket's trouble must not count against the record.
            raise UnavailableError(str(error)) from None
        except ValueError as error:
            if not self.folder.is_run():
                raise UnavailableError(f"{self.folder.path} is gone") from None
            raise RejectedError(str(error)) from None

    def _renamed(self, record: Any) -> Any:
        if record._has_values:
            known = self._names
            values = {known.get(key) or self._name_for(key): value for key, value in record.values.items()}
            return replace(record, values=values)
        if record._collection:
            return replace(record, key=self._name_for(record.key))
        return record

    def _name_for(self, key: str) -> str:
        if key not in self._names:
            name = self.backend.name_for(key)
            self._names[key] = name
            if name != key and key not in self._axis_params:
                self._unreported.append(f"{key!r} is {name!r}")
        return self._names[key]

    def _report_renames(self) -> None:
        if not self._unreported:
            return
        listing = ", ".join(self._unreported[:RENAMES_SHOWN])
        if len(self._unreported) > RENAMES_SHOWN:
            listing += f" and {len(self._unreported) - RENAMES_SHOWN} more"
        self._warn(f"{self.name} does not allow some names, so there {listing}. To choose the name, change the key.")
        self._unreported.clear()


def delete_from(
    backend: Backend, first_steps: Mapping[str, int], take_back: Callable[[Mapping[str, int]], Mapping[str, int] | None]
) -> dict[str, int]:
    """Call one of a backend's ways to take back, with its names for the keys. Returns the steps from which it has."""
    steps = {backend.name_for(key): step for key, step in first_steps.items()}
    with backend._around_call():
        steps |= take_back(dict(steps)) or {}
        backend.flush()
    return {key: steps[backend.name_for(key)] for key in first_steps}


def halves(call: list[Any]) -> list[list[Entry]]:
    """Split a call in two. The result is empty for a call with a single point."""
    if len(call) > 1:
        middle = len(call) // 2
        return [call[:middle], call[middle:]]
    record = call[0]
    if record._has_values and len(record.values) > 1:
        return [[piece] for piece in pieces(record, (len(record.values) + 1) // 2)]
    return []


def pieces(record: Any, size: int) -> list[Entry]:
    """Split a record's `values` among records of at most `size` each."""
    items = list(record.values.items())
    return [replace(record, values=dict(items[start : start + size])) for start in range(0, len(items), size)]


def keys_of(record: Any) -> list[str]:
    """Return the keys that a record writes to; for a kind without keys, its name."""
    if record._has_values:
        return list(record.values)
    return [record.key if record._collection else record.kind]
