"""The numbers that a process gives its records. The latest is in memory that its child processes can read."""

import mmap
import os
import uuid
from contextlib import suppress
from typing import NamedTuple

from trackhub.journal import lineage

_LATEST, _TOKEN = 0, 1
_SIZE = 16


class Address(NamedTuple):
    """Where another process finds a counter. The token shows that the path has not since come to mean another file."""

    path: str
    token: int


class Counter:
    """Counts for all the sessions of one process, so that it need never be closed. Any thread may use it."""

    def __init__(self) -> None:
        self._numbers = lineage.numbers()
        descriptor = -1
        with suppress(AttributeError, OSError):  # Without this, which only Linux has, it reaches only forked children.
            descriptor = os.memfd_create("trackhub")
            os.ftruncate(descriptor, _SIZE)
        self._cells = memoryview(mmap.mmap(descriptor, _SIZE)).cast("q")
        self.address = Address(f"/proc/{os.getpid()}/fd/{descriptor}", uuid.uuid4().int >> 65)
        self._cells[_TOKEN] = self.address.token
        _cells_by_token[self.address.token] = self._cells
        self.next()

    def next(self) -> int:
        """Return the next number."""
        self._cells[_LATEST] = number = next(self._numbers)
        return number

    def skip(self, count: int) -> None:
        """Leave an even count of numbers unused."""
        self._numbers = lineage.numbers(next(self._numbers) + count)


class CounterView:
    """The latest number of a counter, which may be another process's. Raises `OSError` if that is out of reach."""

    def __init__(self, address: Address) -> None:
        if address.token not in _cells_by_token:
            _cells_by_token[address.token] = _mapped(address)
        self._cells = _cells_by_token[address.token]

    def latest(self) -> int:
        return self._cells[_LATEST]


_cells_by_token: dict[int, memoryview] = {}
_counters: dict[int, Counter] = {}


def own_counter() -> Counter:
    """Return this process's counter."""
    return _counters.get(os.getpid()) or _counters.setdefault(os.getpid(), Counter())


def _mapped(address: Address) -> memoryview:
    if os.path.isfile(address.path) and os.path.getsize(address.path) == _SIZE:
        with open(address.path, "rb") as file:
            cells = memoryview(mmap.mmap(file.fileno(), _SIZE, access=mmap.ACCESS_READ)).cast("q")
        if cells[_TOKEN] == address.token:
            return cells
    raise FileNotFoundError(f"the process behind {address.path} has ended, or is on another machine")
