"""The limits on the size and the depth of one call's nested values."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Any

from trackhub.capture.limits import MAX_NESTING, MAX_VALUES_PER_CALL

TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING}, or contains itself"
_TOO_MANY = f"with it, the call would pass the limit of {MAX_VALUES_PER_CALL:,} values"


class Room:
    """A queue of a call's nested mappings and vectors, which gives out those that fit the limits, the lightest first.

    A part pays for its items before they are read, so a refusal is quick. Its weight is its size times that of the
    parts around it, so that the many short rows of a large value cannot crowd out a small value beside it.
    """

    def __init__(self, size: int) -> None:
        self.left_out: list[tuple[Any, str]] = []
        """The entry of each part that was refused, with the reason."""
        self.enclosing: tuple[Any, ...] = ()
        """The part that was given out last, and those around it."""
        self._weight = 1
        self._left = max(MAX_VALUES_PER_CALL - size, 0)
        self._waiting: list[tuple[int, int, int, tuple[Any, ...], Any]] = []
        self._numbers = itertools.count()

    def offer(self, part: Any, size: int, entry: Any) -> None:
        """Queue `entry` for a part with `size` items, which lies inside the part that was given out last."""
        if len(self.enclosing) >= MAX_NESTING or any(part is outer for outer in self.enclosing):
            self.left_out.append((entry, TOO_DEEP))
        else:
            heapq.heappush(
                self._waiting, (self._weight * size, next(self._numbers), size, (*self.enclosing, part), entry)
            )

    def __iter__(self) -> Iterator[Any]:
        while self._waiting:
            self._weight, _, size, self.enclosing, entry = heapq.heappop(self._waiting)
            cost = max(size - 1, 0)  # The part was itself counted as one value.
            if cost > self._left:
                self.left_out.append((entry, _TOO_MANY))
            else:
                self._left -= cost
                yield entry
