"""The kinds of record.

A kind is declared here alone: its fields, the facts that `Entry` lists, and its fallback. Reading, superseding and
delivery go by those facts, so they need no change for a new kind. Their names begin with an underscore because the
records are public and the facts are not; all of trackhub may read them.
"""

from __future__ import annotations

import math
import os
from enum import Enum, auto
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

import msgspec

from trackhub.support.paths import without_machine
from trackhub.support.requirements import check_installed

if TYPE_CHECKING:
    import pandas

Status = Literal["running", "finished", "failed", "killed"]
"""How a run stands: "running" while its logger is open, and then "finished", "failed" or "killed".

A run has failed if an exception or a NaN ended it. It was killed if Ctrl-C, a signal or the loss of its machine did.
"""

MAX_STEP = 2**63 - 2
MAX_TIME = 1e11
Step = Annotated[int, msgspec.Meta(ge=-MAX_STEP, le=MAX_STEP)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_TIME)]
Seq = Annotated[int, msgspec.Meta(ge=-1, le=2**62)]
Lane = Literal["values", "media"]


class Place(NamedTuple):
    """A point in a run's past: an attempt, by the number of its segment, and a number that its records get."""

    attempt: int
    seq: Seq


class Merge(Enum):
    """How the records of a kind under one key are ordered."""

    BY_STEP = auto()
    """They are a series, with steps as a curve has."""
    APPEND = auto()
    """They are a list, the oldest first."""


class Entry(msgspec.Struct, tag_field="kind", tag=str.lower, gc=False, omit_defaults=True):
    """A line of the journal."""

    time: Seconds
    """When it was logged, in seconds since the epoch."""

    kind: ClassVar[str]
    """The name of the kind in the journal. A backend that takes the kind has the method `write_<kind>`."""
    _lane: ClassVar[Lane | None] = None
    """Which of delivery's two queues carries it. With None it stays in the run folder."""
    _has_blob: ClassVar[bool] = False
    """Whether `path` names a file or folder among the run's blobs."""
    _has_values: ClassVar[bool] = False
    """Whether `values` has a point under each of its keys, so that the record can be split."""
    _collection: ClassVar[str | None] = None
    """For a kind with a `key` and a `step`: the attribute of `Run` that lists such records by key."""
    _merge: ClassVar[Merge] = Merge.BY_STEP

    def __init_subclass__(cls) -> None:
        cls.kind = cls.__name__.lower()

    @property
    def _points(self) -> int:
        """How much the record counts for in messages: one for each value, or for a text or a file."""
        if self._has_values:
            return len(self.values)  # type: ignore[attr-defined]
        return 1 if self._collection else 0

    def _shared(self) -> Self:
        """Return the record as a tracker may see it."""
        return self

    def _fallback(self) -> list[Entry]:
        """Return what a backend gets that has no native form for this kind: a file, text, params or scalars."""
        return []


class Logged(Entry, kw_only=True):
    """A record of training, which a resume can supersede."""

    at: Step | None = None
    """The trainer's iteration when it was logged, if the logger follows a trainer."""
    seq: Seq = -1
    """Its number in its attempt, which it got at the call. A record without one is not in force."""


class Start(Entry):
    """A logger opened the run: an attempt begins."""

    id: str = ""
    """What checkpoints know the attempt by, wherever its folder goes."""
    script: int | None = None
    """A checksum of the script's file name."""


class Gap(NamedTuple):
    """The time between the owner's last point that is kept and its next. A checkpoint without a mark lies in it."""

    start: Place
    low: Step
    high: Step
    """What child processes logged in it is superseded if its step is above `low`, and not above `high`."""


class Resume(Entry):
    """From `start` on, training goes on from where it was at `to`, so what lies between the two is superseded.

    With the two equal, it says only that the attempt trains. A later one with the same `start` corrects it.
    """

    start: Place
    to: Place
    step: Step
    """The step that training had reached at `to`."""
    gap: Gap | None = None


class Parent(Entry):
    """The run that this one branches from."""

    _lane = "values"

    id: str
    """That run's id."""
    name: str
    """Its name at the time."""
    step: Step
    """The last step that the two have in common."""

    def _fallback(self) -> list[Entry]:
        return [Params(self.time, {"parent.name": self.name, "parent.id": self.id, "parent.step": self.step})]


class End(Logged):
    """The end of an attempt: its logger closed the run."""

    status: Literal["finished", "failed", "killed"]
    """How the attempt ended."""
    guessed: bool = False
    """Whether the status is a guess, because nothing showed how it went."""


class Lost(Entry):
    """The logger could not keep this many points."""

    count: int


class Rewind(Entry):
    """In format 2: training resumed after `step`, on the axis of `key`."""

    step: Step | None
    key: str | None = None


class Restart(Entry):
    """In format 2: another training begins, which unless `keep` replaces the steps that it logs."""

    keep: bool


class Scalars(Logged):
    """Numbers at one step, as `log_metrics` logs them."""

    _lane = "values"
    _has_values = True

    step: Step
    """The step at which they were logged."""
    values: dict[str, float]
    """A number for each key. It may be NaN or infinite."""


class SystemMetrics(Entry):
    """Readings of the machine. `step` is the run's age in whole seconds, which no resume turns back."""

    _lane = "values"
    _has_values = True

    step: Step
    values: dict[str, float]

    def _fallback(self) -> list[Entry]:
        return [Scalars(self.time, self.step, self.values)]


class Params(Entry):
    """Settings, as `log_params` logs them."""

    _lane = "values"
    _has_values = True

    values: dict[str, Any]
    """For each flat, dotted key: None, a bool, a finite number, a string or a list."""


class Summary(Logged):
    """Final numbers, which belong to no step."""

    _lane = "values"
    _has_values = True

    values: dict[str, float]
    """A number for each key. It replaces an earlier one under that key."""

    def _fallback(self) -> list[Entry]:
        # A param holds no NaN or infinity, so those go as text.
        plain = _finite_or_text(self.values)
        return [Params(self.time, {f"summary.{key}": value for key, value in plain.items()})]


class Axis(Entry):
    """The curves whose keys match the shell-style `pattern` are to be plotted against the curve `axis`."""

    _lane = "values"
    _merge = Merge.APPEND

    pattern: str
    axis: str

    @property
    def _points(self) -> int:
        return 1

    def _fallback(self) -> list[Entry]:
        return [Params(self.time, {f"axis.{self.pattern}": self.axis})]


class Goal(Entry):
    """What the run is judged by."""

    key: str
    mode: Literal["min", "max"]
    source: str = ""
    """What has said so, such as "early stopping". It is empty for the user, whom nothing else overrules."""


class Labels(Entry):
    """All that a run is called and filed under, as it stands now."""

    _lane = "media"

    name: str
    """The run's name."""
    project: str | None = None
    """The project that it belongs to, if any."""
    group: str | None = None
    """The group of runs that it belongs to, if any, such as the seeds of one setting."""
    tags: list[str] = []
    """Words to find it by."""
    notes: str | None = None
    """Free text about the run, if any."""

    @property
    def _points(self) -> int:
        return 1

    def _fallback(self) -> list[Entry]:
        shown = {"name": self.name, "project": self.project, "group": self.group}
        shown |= {"tags": ", ".join(self.tags), "notes": self.notes}
        listing = "\n".join(f"{label}: {value}" for label, value in shown.items() if value)
        return [Text(self.time, "trackhub/labels", 0, listing)]


class Provenance(Entry):
    """What made an attempt, with secrets masked.

    `values` may go to trackers. `private` has the command, the diff and the machine. It goes to trackers and into the
    journal only if `path` names a file with all the facts, which is there when the user asked for that.
    """

    _lane = "media"
    _has_blob = True

    values: dict[str, Any]
    private: dict[str, Any] = {}
    path: str | None = None

    def _shared(self) -> Self:
        return self if self.path else msgspec.structs.replace(self, private={})

    def _shared_facts(self) -> dict[str, Any]:
        if self.path:
            return self.values | self.private
        # Earlier formats have the command and the script's whole path among the values.
        facts = {name: fact for name, fact in self.values.items() if name != "command"}
        if isinstance(script := facts.get("script"), str) and os.path.isabs(script):
            facts["script"] = os.path.basename(script)
        return facts

    def _fallback(self) -> list[Entry]:
        return [] if self.path is None else [Artifact(self.time, "trackhub/provenance", None, self.path)]


class Failure(Entry):
    """The exception that ended an attempt, with secrets masked. Only the run's owner gets its paths in full."""

    _lane = "values"

    type: str
    """The name of the exception's class."""
    message: str
    """Its text."""
    traceback: str
    """The traceback, as Python prints it."""

    def _shared(self) -> Self:
        message, traceback = without_machine(self.message), without_machine(self.traceback)
        return msgspec.structs.replace(self, message=message, traceback=traceback)


class Console(Entry):
    """What an attempt printed, if the user asked to share that. `path` is a text file."""

    _lane = "media"
    _has_blob = True

    path: str

    def _fallback(self) -> list[Entry]:
        return [Artifact(self.time, "trackhub/console", None, self.path)]


class Text(Logged):
    """A text at one step."""

    _lane = "media"
    _collection = "texts"

    key: str
    """The name that it was logged under."""
    step: Step
    """The step at which it was logged."""
    text: str
    """The text, with secrets masked."""
    markdown: bool = False
    """Whether to render it as Markdown. Otherwise a tracker must show it as it is."""


class Histogram(Logged):
    """The distribution of some values at one step."""

    _lane = "media"
    _collection = "histograms"

    key: str
    """The name that it was logged under."""
    step: Step
    """The step at which it was logged."""
    edges: list[float]
    """The rising borders of the bins: one more than there are counts."""
    counts: list[int | float]
    """How many values fall into each bin. A drop-in or an import may give weights or densities."""
    sum: float
    """The sum of the finite values."""
    sum_squares: float
    """The sum of their squares."""
    non_finite: int = 0
    """How many values were NaN or infinite. They are in no bin."""

    def __post_init__(self) -> None:
        if not self.counts or len(self.edges) != len(self.counts) + 1:
            raise ValueError("a histogram has one more edge than counts")


class Image(Logged):
    """A picture at one step."""

    _lane = "media"
    _has_blob = True
    _collection = "images"

    key: str
    """The name that it was logged under."""
    step: Step
    """The step at which it was logged."""
    path: str
    """The PNG file."""
    width: int
    """Its width in pixels."""
    height: int
    """Its height in pixels."""
    caption: str | None = None
    """The text that goes with it, if any."""


class Artifact(Logged):
    """A file or a folder that was logged, such as a checkpoint."""

    _lane = "media"
    _has_blob = True
    _collection = "artifacts"
    _merge = Merge.APPEND

    key: str
    """The name that it was logged under."""
    step: Step | None
    """The step at which it was logged, if one was given."""
    path: str
    """The file or folder."""
    score: float | None = None
    """For a checkpoint that was saved by a score: that score, of which higher is better."""


class FileMedia(Logged):
    """A record whose content is the file at `path`, and which falls back to that file."""

    _lane = "media"
    _has_blob = True

    key: str
    """The name that it was logged under."""
    step: Step
    """The step at which it was logged."""
    path: str
    """The file: CSV for a table, and otherwise the sound or the video."""

    def _fallback(self) -> list[Entry]:
        return [Artifact(self.time, self.key, self.step, self.path)]


class Table(FileMedia):
    """A table at one step."""

    _collection = "tables"

    columns: list[str]
    """The names of the columns."""
    rows: list[list[bool | int | float | str | None]]
    """For each row, a cell for each column: None, a bool, a finite number or a string.

    Other numbers are the strings "nan", "inf" and "-inf".
    """
    _rows_path: str | None = msgspec.field(default=None, name="rows_path")
    """In the journal, the file that has the rows in their place, so that readers of curves need not pass them."""

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("each row of a table has a cell for each column")

    def to_pandas(self) -> pandas.DataFrame:
        """Return the table as a DataFrame, with NaN and infinities as numbers again. Needs pandas."""
        check_installed("a data frame", {"pandas": "pandas"})
        import pandas

        frame = pandas.DataFrame(self.rows, columns=self.columns)
        for index, cells in enumerate(zip(*self.rows, strict=True)):
            if _is_numbers_with_gaps(cells):
                frame.isetitem(index, [math.nan if cell is None else float(cell) for cell in cells])
        return frame


class Audio(FileMedia):
    """A sound at one step."""

    _collection = "audio"

    sample_rate: int | None = None
    """Samples a second; None for a file that was logged as it was."""


class Video(FileMedia):
    """A video at one step."""

    _collection = "videos"

    fps: float | None = None
    """Frames a second; None for a file that was logged as it was."""


KINDS: dict[str, type[Entry]] = {
    record_class.kind: record_class
    for record_class in (
        *(Start, Resume, Parent, End, Lost, Rewind, Restart, Provenance, Failure, Console, Labels),
        *(Scalars, SystemMetrics, Params, Summary, Axis, Goal),
        *(Text, Histogram, Image, Artifact, Table, Audio, Video),
    )
}
"""Every kind, by the name that it has in the journal."""


def _finite_or_text(numbers: dict[str, float]) -> dict[str, float | str]:
    return {key: number if math.isfinite(number) else str(number) for key, number in numbers.items()}


def _is_numbers_with_gaps(cells: tuple[object, ...]) -> bool:
    """Return whether a column holds numbers, some of which are text because they are not finite."""
    texts = {cell for cell in cells if isinstance(cell, str)}
    has_numbers = any(type(cell) in (int, float) for cell in cells)
    return has_numbers and bool(texts) and texts <= {"nan", "inf", "-inf"}
