"""How trackhub tells the user of trouble without stopping the run."""

import sys
import warnings
from collections.abc import Hashable
from contextlib import suppress


class TrackhubWarning(UserWarning):
    """Something was not logged or not delivered as given; training goes on."""


def printable(text: str) -> str:
    """Text from a run folder or a server must not steer the terminal."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def tell(message: str) -> None:
    """Print what the user must see even with warnings off. Stderr may sit on the very disk that is full."""
    with suppress(OSError, ValueError):
        print(f"trackhub: {printable(message)}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Warn from any thread. Never raises, not even under `-W error`."""
    try:
        warnings.warn_explicit(printable(message), TrackhubWarning, "trackhub", 0, module="trackhub")
    except (TrackhubWarning, OSError, ValueError):
        tell(message)


class WarnOnce:
    """Warns the first time that each subject comes up; by default the subject is the message."""

    def __init__(self) -> None:
        self._subjects: set[Hashable] = set()

    def __call__(self, message: str, subject: Hashable = None) -> None:
        subject = message if subject is None else subject
        if subject not in self._subjects:
            self._subjects.add(subject)
            warn(message)
