"""The lines that an experiment prints."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from trackhub.device import ReadQueue
from trackhub.distributed import get_rank
from trackhub.support.notices import printable


class _Line(NamedTuple):
    """A line to print, and the names of those of its values that are being read from a device."""

    label: str
    values: dict[str, Any]
    on_device: list[str]


class Console:
    """Prints lines of numbers on rank 0, in order. A line whose numbers are on a device comes when they arrive."""

    def __init__(self) -> None:
        self._lines: ReadQueue[_Line] = ReadQueue()

    def show(self, label: str, values: Mapping[str, Any], *, wait: bool = False) -> None:
        """Queue a line. With `wait`, block until it is printed."""
        if get_rank() != 0:
            return
        on_device = [name for name, value in values.items() if not getattr(value, "is_cpu", True)]
        self._lines.put(_Line(label, dict(values), on_device), [values[name] for name in on_device])
        self.print_arrived(wait=wait)

    def print_arrived(self, *, wait: bool = False) -> None:
        """Print the queued lines whose numbers have arrived."""
        for line, arrived in self._lines.take(wait=wait):
            values = line.values | {name: numbers[0] for name, numbers in zip(line.on_device, arrived, strict=True)}
            columns = [f"{name} {float(value):.4g}" for name, value in values.items()]
            with suppress(OSError):  # A closed pipe or a full disk must not end the training.
                print(printable("  ".join([line.label, *columns])), flush=True)
