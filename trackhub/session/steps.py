"""The step of a point that is given none."""


class Steps:
    """Knows the highest step that is in force. Any thread that logs may use it."""

    def __init__(self, earlier: int | None) -> None:
        self.highest: int | None = None
        """Of this attempt, since it last went back."""
        self._first: int | None = None
        self._earlier = earlier

    @property
    def highest_so_far(self) -> int | None:
        """The earlier attempts count until this one has steps of its own, which one point may only seem to give it."""
        if self.highest != self._first:
            return self.highest
        return max((step for step in (self.highest, self._earlier) if step is not None), default=None)

    def note(self, step: int) -> None:
        """Hear of a point at this step."""
        if self.highest is None:
            self.highest = self._first = step
        elif step > self.highest:
            self.highest = step

    def go_back(self, step: int) -> None:
        """Count on from this step."""
        self.highest, self._first = step, None
