"""What a tracker holds of one run."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Point(NamedTuple):
    """One point of a curve."""

    step: int
    """Its step."""
    value: float
    """Its value."""
    time: float | None = None
    """When it was logged, in seconds since the epoch; None on a tracker that keeps no times."""


@dataclass
class Stored:
    """One run as the tracker's own reader gives it, under the tracker's names. Leave out what the tracker lacks."""

    scalars: dict[str, list[Point]] = field(default_factory=dict)
    """The points of each key."""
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
    summary: dict[str, float] = field(default_factory=dict)
    """The final values, if the tracker has a place for them that is not the params."""
    axes: dict[str, str] = field(default_factory=dict)
    """By key or pattern, the curve that the tracker plots it against."""
    system: dict[str, list[float]] = field(default_factory=dict)
    """System metrics that the tracker keeps apart from the curves, by their keys without `system/`."""
    source: dict[str, str] = field(default_factory=dict)
    """What the tracker shows of the `script`, `commit`, `branch` and `remote`."""
    failure: str = ""
    """What it shows of why the run failed."""
    labels: dict[str, Any] = field(default_factory=dict)
    """What the tracker's own fields hold of `name`, `project`, `group`, `notes` and the list `tags`."""
