"""Listening to what Python code writes to stdout and stderr."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import BuiltinMethodType
from typing import Any, NamedTuple

CAPACITY = 64_000_000
"""Bytes, roughly, that may wait. A thread that prints faster than they are taken then pauses; no disk is involved."""
WRITE_BYTES = 100
PAUSE = 0.05
NEW_CELL = "pre_run_cell"


class _Thread(threading.local):
    is_forwarding = False
    """Whether this thread is in the `write` of a stream that may hand the text to another, as a tee does."""


class _Tap(NamedTuple):
    attributes: dict[str, Any]
    """The stream's own."""
    write: Callable[..., Any]
    replaced: Callable[..., Any] | None


class Streams:
    """Queues each text that is written to the standard streams, from its creation until `stop`.

    The streams stay the objects that they are, and only get a `write` of their own. So whatever inspects them finds
    what it would have, and whatever holds one already, such as a handler of `logging`, is heard too.
    """

    def __init__(self) -> None:
        self._queue: deque[tuple[int, str]] = deque()
        self._queued_bytes = 0
        self._thread = _Thread()
        self._taps: list[_Tap] = []
        self._is_on = True
        # IPython wraps `write` for each cell, and after the cell puts back what was there before.
        self._shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        if self._shell is not None:
            self._shell.events.register(NEW_CELL, self.listen)

    def listen(self, *_: object) -> None:
        """Listen to the streams that are the standard ones now, and to those that Python started with."""
        self._taps = [tap for tap in self._taps if tap.attributes.get("write") is tap.write]
        for number, stream in [*enumerate((sys.stdout, sys.stderr)), *enumerate((sys.__stdout__, sys.__stderr__))]:
            attributes = getattr(stream, "__dict__", None)  # A proxy may pass `setattr` on to another stream.
            if isinstance(attributes, dict) and not any(tap.attributes is attributes for tap in self._taps):
                with suppress(AttributeError):
                    tap = _Tap(attributes, self._tapped(number, stream), attributes.get("write"))
                    attributes["write"] = tap.write
                    self._taps.append(tap)

    def take(self) -> list[tuple[int, str]]:
        """Return the texts since the last call, each with its stream: 0 for stdout and 1 for stderr."""
        self._queued_bytes = 0
        take_first = self._queue.popleft
        return [take_first() for _ in range(len(self._queue))]

    def stop(self) -> None:
        """Leave the streams as they were. Where other code has wrapped ours since, that only passes texts on."""
        self._is_on = False
        if self._shell is not None:
            with suppress(ValueError):
                self._shell.events.unregister(NEW_CELL, self.listen)
        for tap in self._taps:
            if tap.attributes.get("write") is tap.write:
                del tap.attributes["write"]
                if tap.replaced is not None:
                    tap.attributes["write"] = tap.replaced

    def _tapped(self, number: int, stream: Any) -> Callable[..., Any]:
        original, thread, put = stream.write, self._thread, self._queue.append
        may_forward = not isinstance(original, BuiltinMethodType)

        def write(text: Any, *args: Any, **kwargs: Any) -> Any:
            if thread.is_forwarding or not self._is_on or not isinstance(text, str):
                return original(text, *args, **kwargs)
            put((number, text))
            self._queued_bytes += WRITE_BYTES + len(text)
            if self._queued_bytes > CAPACITY:
                time.sleep(PAUSE)
            try:
                thread.is_forwarding = may_forward
                return original(text, *args, **kwargs)
            finally:
                thread.is_forwarding = False

        return write
