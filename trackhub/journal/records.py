"""The kinds of record.

A kind is declared here alone: its fields, the facts that `Entry` lists, and its fallback. Reading, superseding and
delivery go by those facts, so they need no change for a new kind.
"""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import msgspec

if TYPE_CHECKING:
    import pandas

Status = Literal["running", "finished", "failed", "killed"]
MAX_STEP = 2**63 - 2
MAX_TIME = 1e11
Step = Annotated[int, msgspec.Meta(ge=-MAX_STEP, le=MAX_STEP)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_TIME)]
Lane = Literal["values", "media"]


class Merge(Enum):
    """What a record does to earlier ones of its kind under the same key."""

    BY_STEP = auto()
    """It replaces the one at the same step."""
    APPEND = auto()
    """It replaces none."""


class Entry(msgspec.Struct, tag_field="kind", tag=str.lower, gc=False, omit_defaults=True):
    """A line of the journal. `time` is in seconds since the epoch."""

    time: Seconds

    kind: ClassVar[str]
    """The name in the journal. A backend that takes the kind has the method `write_<kind>`."""
    lane: ClassVar[Lane | None] = None
    """Which of delivery's two queues carries it. With None it stays in the run folder."""
    has_blob: ClassVar[bool] = False
    """Whether `path` names a file or folder among the run's blobs."""
    has_values: ClassVar[bool] = False
    """Whether `values` has a point under each of its keys, so that the record can be split."""
    collection: ClassVar[str | None] = None
    """For a kind with a `key` and a `step`: the attribute of `Run` that lists such records by key."""
    merge: ClassVar[Merge] = Merge.BY_STEP

    def __init_subclass__(cls) -> None:
        cls.kind = cls.__name__.lower()

    @property
    def points(self) -> int:
        """How much the record counts for in messages: one for each value, or for a text or a file."""
        if self.has_values:
            return len(self.values)  # type: ignore[attr-defined]
        return 1 if self.collection else 0

    def shared(self) -> Self:
        """Return the record as a tracker may see it."""
        return self

    def fallback(self) -> list[Entry]:
        """Return what a backend gets that has no native form for this kind: a file, text, params or scalars."""
        return []


class Logged(Entry, kw_only=True):
    """A record of training, which a rewind can supersede."""

    at: Step | None = None
    """The trainer's iteration when it was logged, if the logger follows a trainer."""


class Start(Entry):
    """A logger opened the run: an attempt begins."""

    lane = "values"


class End(Logged):
    """A logger closed the run. `guessed` says that nothing showed how it went."""

    status: Literal["finished", "failed", "killed"]
    guessed: bool = False


class Lost(Entry):
    """The logger could not keep this many points."""

    count: int


class Rewind(Entry):
    """Training resumed after `step`, so what was logged after that step is superseded.

    `key` is a curve whose axis `step` is on. A `step` of None supersedes nothing: it says only that this attempt will
    report its rewinds, so none need be guessed.
    """

    lane = "values"

    step: Step | None
    key: str | None = None


class Restart(Entry):
    """Another training begins, and no later rewind reaches back past it.

    Unless `keep`, each series that it logs is superseded from its first new step on.
    """

    lane = "values"

    keep: bool
    announced: bool = False
    """Whether the user was warned of it when it began."""


class Scalars(Logged):
    """Numbers at one step, by key. `time` is in seconds since the epoch, as in every record."""

    lane = "values"
    has_values = True

    step: Step
    values: dict[str, float]


class SystemMetrics(Entry):
    """Readings of the machine. `step` is the run's age in whole seconds, which no rewind turns back."""

    lane = "values"
    has_values = True

    step: Step
    values: dict[str, float]

    def fallback(self) -> list[Entry]:
        return [Scalars(self.time, self.step, self.values)]


class Params(Entry):
    """Settings under flat, dotted keys. Each value is None, a bool, a finite number, a string or a list."""

    lane = "values"
    has_values = True

    values: dict[str, Any]


class Summary(Logged):
    """Final numbers, which belong to no step."""

    lane = "values"
    has_values = True

    values: dict[str, float]

    def fallback(self) -> list[Entry]:
        # A param holds no NaN or infinity, so those go as text.
        plain = _finite_or_text(self.values)
        return [Params(self.time, {f"summary.{key}": value for key, value in plain.items()})]


class Axis(Entry):
    """The curves whose keys match the shell-style `pattern` are to be plotted against the curve `axis`."""

    lane = "values"
    merge = Merge.APPEND

    pattern: str
    axis: str

    @property
    def points(self) -> int:
        return 1

    def fallback(self) -> list[Entry]:
        return [Params(self.time, {f"axis.{self.pattern}": self.axis})]


class Labels(Entry):
    """All that a run is called and filed under, as it stands now."""

    lane = "media"

    name: str
    project: str | None = None
    group: str | None = None
    tags: list[str] = []
    notes: str | None = None

    @property
    def points(self) -> int:
        return 1

    def fallback(self) -> list[Entry]:
        shown = {"name": self.name, "project": self.project, "group": self.group}
        shown |= {"tags": ", ".join(self.tags), "notes": self.notes}
        listing = "\n".join(f"{label}: {value}" for label, value in shown.items() if value)
        return [Text(self.time, "trackhub/labels", 0, listing)]


class Provenance(Entry):
    """What made an attempt, with secrets masked.

    `values` may go to trackers. `private`, which has the diff and the host's details, goes only if `path` names a file
    with all of it, which is there when the user asked for that.
    """

    lane = "media"
    has_blob = True

    values: dict[str, Any]
    private: dict[str, Any] = {}
    path: str | None = None

    def shared(self) -> Self:
        return self if self.path else msgspec.structs.replace(self, private={})

    def fallback(self) -> list[Entry]:
        return [] if self.path is None else [Artifact(self.time, "trackhub/provenance", None, self.path)]


class Failure(Entry):
    """The exception that ended an attempt, with secrets masked."""

    lane = "values"

    type: str
    message: str
    traceback: str


class Text(Logged):
    """Text, which a tracker must not read as markup unless `markdown` says so."""

    lane = "media"
    collection = "texts"

    key: str
    step: Step
    text: str
    markdown: bool = False


class Histogram(Logged):
    """Counts between rising edges, and sums over the same values. NaN and infinities count in `non_finite` alone."""

    lane = "media"
    collection = "histograms"

    key: str
    step: Step
    edges: list[float]
    counts: list[int]
    sum: float
    sum_squares: float
    non_finite: int = 0

    def __post_init__(self) -> None:
        if not self.counts or len(self.edges) != len(self.counts) + 1:
            raise ValueError("a histogram has one more edge than counts")


class Image(Logged):
    """A PNG file at `path`."""

    lane = "media"
    has_blob = True
    collection = "images"

    key: str
    step: Step
    path: str
    width: int
    height: int
    caption: str | None = None


class Artifact(Logged):
    """A file or a folder at `path`."""

    lane = "media"
    has_blob = True
    collection = "artifacts"
    merge = Merge.APPEND

    key: str
    step: Step | None
    path: str


class FileMedia(Logged):
    """A record whose content is the file at `path`, and which falls back to that file."""

    lane = "media"
    has_blob = True

    key: str
    step: Step
    path: str

    def fallback(self) -> list[Entry]:
        return [Artifact(self.time, self.key, self.step, self.path)]


class Table(FileMedia):
    """Rows of cells, each None, a bool, a finite number or a string. The file at `path` has them as CSV."""

    collection = "tables"

    columns: list[str]
    rows: list[list[bool | int | float | str | None]]

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("each row of a table has a cell for each column")

    def to_pandas(self) -> pandas.DataFrame:
        """Return the table as a DataFrame. Needs pandas."""
        import pandas

        return pandas.DataFrame(self.rows, columns=self.columns)


class Audio(FileMedia):
    """A sound file at `path`. `sample_rate` is None for a file that was logged as it was."""

    collection = "audio"

    sample_rate: int | None = None


class Video(FileMedia):
    """A video file at `path`. `fps` is None for a file that was logged as it was."""

    collection = "videos"

    fps: float | None = None


KINDS: dict[str, type[Entry]] = {
    record_class.kind: record_class
    for record_class in (
        *(Start, End, Lost, Rewind, Restart, Provenance, Failure, Labels),
        *(Scalars, SystemMetrics, Params, Summary, Axis),
        *(Text, Histogram, Image, Artifact, Table, Audio, Video),
    )
}
"""Every kind, by the name that it has in the journal."""


def _finite_or_text(numbers: dict[str, float]) -> dict[str, float | str]:
    return {key: number if math.isfinite(number) else str(number) for key, number in numbers.items()}
