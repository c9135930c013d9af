"""How trackhub tells the user of trouble without stopping the run."""

import linecache
import os
import sys
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from trackhub.support.secrets import Masker

MAX_WARNINGS = 20
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_shown_warnings: dict[Any, Any] = {}


class TrackhubWarning(UserWarning):
    """Something was not logged or not delivered as given; training goes on."""


class Line(NamedTuple):
    """A line of source code."""

    filename: str
    number: int


class BackgroundThread(threading.Thread):
    """A daemon thread of trackhub's. Its warnings point at the user's line that created it.

    Whether it has ended is known without Python's lock for that, which a signal could find the main thread holding.
    """

    def __init__(self, name: str, target: Callable[[], object]) -> None:
        super().__init__(name=f"trackhub-{name}", target=target, daemon=True)
        self.origin = users_line()
        self._has_ended = False

    def run(self) -> None:
        try:
            super().run()
        finally:
            self._has_ended = True

    def is_alive(self) -> bool:
        return not self._has_ended and super().is_alive()

    def join(self, timeout: float | None = None) -> None:
        if not self._has_ended:
            super().join(timeout)


def printable(text: str) -> str:
    """Return the text with control characters escaped, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def tell(message: str) -> None:
    """Print what the user must see even with warnings off. Never raises: stderr may be on the disk that is full."""
    with suppress(OSError, ValueError):
        print(f"trackhub: {printable(message)}", file=sys.stderr, flush=True)


def warn(message: str, *, repeat: bool = True) -> None:
    """Issue a `TrackhubWarning` that points at the user's line. For any thread; never raises, even under `-W error`.

    Without `repeat`, Python shows the same text for the same line once, as when each run of a sweep has the trouble.
    """
    filename, number = users_line()
    source = linecache.getline(filename, number)
    if Masker().text(source) != source:
        number = 0  # Python prints the line with the warning, and this one holds a secret.
    registry = None if repeat else _shown_warnings
    try:
        warnings.warn_explicit(printable(message), TrackhubWarning, filename, number, "trackhub", registry)
    except (TrackhubWarning, OSError, ValueError):
        tell(message)


def users_line() -> Line:
    """Return the innermost running line that belongs to neither trackhub, Python nor an installed package."""
    thread = threading.current_thread()
    if isinstance(thread, BackgroundThread):
        return thread.origin
    libraries = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))
    for frame, number in traceback.walk_stack(sys._getframe()):
        filename = frame.f_code.co_filename
        if not filename.startswith((_PACKAGE, "<frozen", *libraries)):
            return Line(filename, number)
    return Line("trackhub", 0)


class WarnOnce:
    """Warns the first time that each subject comes up, for at most `MAX_WARNINGS` subjects.

    By default the subject is the message. Give each kind of trouble its own object, so that one cannot hide another.
    `repeat` is as for `warn`.
    """

    def __init__(self, *, repeat: bool = True) -> None:
        self._repeat = repeat
        self._subjects: set[Hashable] = set()

    def __call__(self, message: str, subject: Hashable = None) -> None:
        if subject is None:
            subject = message
        if subject in self._subjects or len(self._subjects) >= MAX_WARNINGS:
            return
        self._subjects.add(subject)
        if len(self._subjects) == MAX_WARNINGS:
            message += f" (After {MAX_WARNINGS} warnings of this kind, no more are shown.)"
        warn(message, repeat=self._repeat)
