"""Which values in trackhub's own event files a resume has replaced."""

import math
from bisect import bisect
from collections import defaultdict
from typing import Any

_OWN_TAGS = ("trackhub/", "_hparams_/")
"""These are always marked, and no resume is meant."""


class Purges:
    """Trackhub marks an event that replaces its tags' values from its step on, by an empty summary one step ahead.

    That goes by curve and not by place, so the replaced values are found first, and left out. Events count from 1.
    """

    def __init__(self) -> None:
        self.events = 0
        """How many were noted."""
        self.marks: dict[str, list[tuple[int, int]]] = defaultdict(list)
        """The number and the step of each tag's marked events. Both rise."""
        self._marked_step: int | None = None

    def note(self, event: Any) -> None:
        """Take in the next event."""
        self.events += 1
        values = event.summary.value
        tags = [value.tag for value in values] if event.step == self._marked_step else []
        for marks in (self.marks[tag] for tag in tags if not tag.startswith(_OWN_TAGS)):
            while marks and marks[-1][1] >= event.step:
                marks.pop()
            marks.append((self.events, event.step))
        self._marked_step = event.step - 1 if event.HasField("summary") and not values else None

    def hides(self, number: int, tag: str, step: int) -> bool:
        """Return whether a later event replaces a value of the event with this number."""
        marks = self.marks.get(tag, [])
        later = bisect(marks, (number, math.inf))
        return later < len(marks) and marks[later][1] <= step
