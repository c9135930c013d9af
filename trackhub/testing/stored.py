"""What a tracker holds of one run."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Point(NamedTuple):
    """One point of a curve. `time` is None on a tracker that keeps none."""

    step: int
    value: float
    time: float | None = None


@dataclass
class Stored:
    """One run as the tracker's own reader gives it, under the tracker's names. Leave out what the tracker lacks."""

    scalars: dict[str, list[Point]] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    """The current value of each."""
    texts: list[str] = field(default_factory=list)
    """As a person would see them."""
    histograms: list[list[float]] = field(default_factory=list)
    """The counts of each."""
    images: list[bytes] = field(default_factory=list)
    """The content of each image file."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The artifacts' files, by path."""
    status: str | None = None
    """In trackhub's words: running, finished, failed or killed."""
    labels: dict[str, Any] = field(default_factory=dict)
    """What the tracker's own fields hold of `name`, `project`, `group`, `notes` and the list `tags`."""
