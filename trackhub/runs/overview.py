"""A run without its points: what it takes to list, watch, rank and continue runs."""

from pathlib import Path
from typing import Any

import msgspec

from trackhub.journal.folder import attempt_key
from trackhub.journal.lineage import END, Lineage
from trackhub.journal.records import End, Failure, Goal, Parent, Place, Resume, Status
from trackhub.runs.outlines import Outline, Point
from trackhub.support.keys import diverged_keys, is_system_key


class Attempt(msgspec.Struct):
    """One opening of a run, and how it ended."""

    number: int
    trains: bool
    """Whether it began or resumed the training, or carried it further. Only then has it a say in the run's status."""
    id: str = ""
    script: int | None = None
    has_provenance: bool = False
    start_time: float | None = None
    last_time: float | None = None
    """The time of its last record."""
    point_time: float | None = None
    """The time of its last point."""
    end: End | None = None
    failure: Failure | None = None
    step: int | None = None
    """The step of its last point."""
    not_finite: dict[str, Point] = {}
    """The first NaN or infinity that it or a guest logged under each key, even if that is superseded."""
    nans: dict[str, Point] = {}
    """The same for NaN alone, since an infinity is no trouble in every curve."""


class Overview(msgspec.Struct, kw_only=True):
    """Has the fields of `Run` that are small, and an outline of each curve."""

    folder: str = ""
    id: str = ""
    name: str = ""
    project: str | None = None
    group: str | None = None
    tags: list[str] = []
    notes: str | None = None
    is_live: bool = False
    """Whether its owner has the run open."""
    parent: Parent | None = None
    goal: Goal | None = None
    attempts: list[Attempt] = []
    resumes: list[Resume] = []
    params: dict[str, Any] = {}
    summary: dict[str, float] = {}
    axes: dict[str, str] = {}
    own_curves: dict[str, Outline] = {}
    """The curves as the owner alone has logged them."""
    logged: dict[str, Outline] = {}
    """The same with the guests' points."""
    guests: dict[str, bool] = {}
    """For each guest's log, whether the guest has closed it."""
    readings: dict[str, Outline] = {}
    """The curves that are trackhub's readings of the machine."""
    curves: dict[str, Outline] = {}
    """These and the logged ones, by the keys that `Run` has."""
    keys_ever_logged: dict[str, None] = {}
    media: int = 0
    """How many texts, histograms and files were logged."""
    other_records: int = 0
    """How many records are not curves' points. It changes when there are new media."""
    lost_points: int = 0
    damaged_lines: int = 0
    unknown_lines: int = 0

    @property
    def path(self) -> Path:
        return Path(self.folder)

    @property
    def training(self) -> Attempt:
        """The latest attempt that trains."""
        return next((attempt for attempt in reversed(self.attempts) if attempt.trains), Attempt(0, trains=True))

    @property
    def training_curves(self) -> dict[str, Outline]:
        """The curves that an attempt which trains has begun."""
        trains = {attempt.number for attempt in self.attempts if attempt.trains}
        return {key: curve for key, curve in self.own_curves.items() if curve.attempt in trains}

    @property
    def status(self) -> Status:
        if self.guests and not self.attempts:  # No owner has come.
            return "finished" if all(self.guests.values()) else "running"
        return self.status_of(self.training)

    def status_of(self, attempt: Attempt) -> Status:
        """Return how one attempt has ended."""
        if attempt.end is not None:
            return attempt.end.status
        is_open = self.is_live and (not self.attempts or attempt is self.attempts[-1])
        return "running" if is_open else "killed"

    @property
    def status_is_guess(self) -> bool:
        return self.training.end is not None and self.training.end.guessed

    @property
    def end_time(self) -> float | None:
        if self.training.end is not None:
            return self.training.end.time
        return None if self.status == "running" else self.training.last_time

    @property
    def error(self) -> Failure | None:
        return self.training.failure

    @property
    def start_times(self) -> list[float]:
        return [attempt.start_time for attempt in self.attempts if attempt.start_time is not None]

    @property
    def branched(self) -> float:
        """When it left its parent, or 0 if it is no fork. A point with an earlier time is the parent's."""
        return self.parent.time if self.parent else 0

    @property
    def step(self) -> int | None:
        """The highest step of training."""
        curves = self.own_curves or self.logged
        return max((curve.last.step for key, curve in curves.items() if not is_system_key(key)), default=None)

    @property
    def diverged(self) -> list[str]:
        """The keys which show that the run has diverged: at their highest step, or in what was logged last."""
        at_the_end = diverged_keys({key: curve.last.value for key, curve in self.logged.items()})
        return at_the_end or diverged_keys({key: curve.latest.value for key, curve in self.logged.items()})

    @property
    def superseded_keys(self) -> list[str]:
        """The keys of which no point is left."""
        return [key for key in self.keys_ever_logged if key not in self.logged]

    def key_of_reading(self, key: str) -> str:
        """Return the key that a reading of the machine is shown under: the user may have taken its own."""
        while key in self.keys_ever_logged:
            key = f"{key} (sampled)"
        return key

    def lineage(self, end: Place = END, *, resumes: int | None = None) -> Lineage:
        """Return what says which records are in force: now, at an earlier place, or after the first few `resumes`."""
        made = self.resumes[:resumes]
        training = {place.attempt for resume in made for place in (resume.start, resume.to)}
        adding = {attempt.number for attempt in self.attempts[1:]} - training
        numbers = {attempt_key(attempt.id, attempt.number): attempt.number for attempt in self.attempts}
        return Lineage(made, adding, numbers, end)
