"""Recording what made an attempt, on threads of its own."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import msgspec

from trackhub.capture.limits import storable_text
from trackhub.capture.media.writer import Encoded, MediaJob, MediaWriter
from trackhub.capture.recorder import RECORD_BYTES, Recorder
from trackhub.journal.records import Provenance
from trackhub.provenance.attempt import Facts, Scope
from trackhub.support.notices import BackgroundThread, warn

SHORT_WAIT = 1.0
"""`flush` waits for the lookups at most this long, and `close` at least."""


class ProvenanceCapture:
    """Looks up an attempt's facts, and queues one record of them: when all are in, or else at `close`."""

    def __init__(self, scope: Scope, recorder: Recorder, media: MediaWriter) -> None:
        self._facts = Facts(scope)
        self._is_shared = scope.provenance == "shared"
        self._recorder = recorder
        self._media = media
        self._first_to_queue = threading.Lock()  # Taken once, and never waited for.
        self._thread = BackgroundThread("provenance", self._run)
        self._thread.start()

    def flush(self, timeout: float) -> None:
        """Give the lookups a moment to end, which is all that they usually need."""
        self._thread.join(min(timeout, SHORT_WAIT))

    def close(self, timeout: float) -> None:
        """Wait for the lookups, and then make do with the facts that are in."""
        self._thread.join(max(timeout, SHORT_WAIT) if timeout < threading.TIMEOUT_MAX else None)
        self._queue_record()

    def _run(self) -> None:
        threads = []
        for lookup in self._facts.lookups:
            thread = BackgroundThread("provenance", functools.partial(_attempt, lookup))
            try:
                thread.start()
            except RuntimeError:  # No thread starts once the interpreter is shutting down.
                _attempt(lookup)
            else:
                threads.append(thread)
        for thread in threads:
            thread.join()
        self._queue_record()

    def _queue_record(self) -> None:
        if not self._first_to_queue.acquire(blocking=False):
            return
        values, private = _storable(self._facts.values), _storable(self._facts.private)
        if missing := list(self._facts.missing.copy().values()):
            values["missing"] = _storable(missing)
        if not self._is_shared:
            self._recorder.put(Provenance(self._facts.time, values, private))
            return
        record = Provenance(self._facts.time, values, private, "provenance.json")
        content = msgspec.json.format(msgspec.json.encode(values | private))
        self._media.put(MediaJob("provenance", RECORD_BYTES + len(content), lambda hurry: Encoded(record, content)))


def _attempt(lookup: Callable[[], None]) -> None:
    try:
        lookup()
    except Exception as error:
        warn(f"a part of the run's provenance could not be recorded: {error!r}")


def _storable(value: Any) -> Any:
    """Return a copy that JSON can hold. A path or an argument need not be valid Unicode."""
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in sorted(value.copy().items())}
    if isinstance(value, list):
        return [_storable(item) for item in value]
    return storable_text(value) if isinstance(value, str) else value
