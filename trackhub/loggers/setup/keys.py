"""Keeping each key of a set-up to one thing: one engine's values, and one data set's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

TRAINER = "trainer"


class KeyOwners:
    """Gives each key to whoever logs it first. `training/loss` is always the trainer's."""

    def __init__(self) -> None:
        self._owners: dict[str, object] = {"training/loss": TRAINER}

    def name_for(self, owner: object, prefix: str, name: Any) -> Any:
        """Return the name to log after `prefix`: this one, or if its key is another's, one that says whose it is."""
        while self._owners.setdefault(f"{prefix}{name}", owner) is not owner:
            name = f"{TRAINER if owner is TRAINER else 'evaluation'}/{name}"
        return name


@dataclass(eq=False)
class _Curves:
    """The results on one data set."""

    tag: str
    data: object
    iteration: int
    """Of the last result."""
    results: int = 0
    """How many it has had at that iteration."""
    is_settled: bool = False
    """Whether other data can be told from this. Data that is made afresh for each evaluation cannot."""


class DataSets:
    """Tags one evaluator's results by the data that it ran on: the given tags in turn, and then `other_data`."""

    def __init__(self, tags: Sequence[str]) -> None:
        self._unused_tags = chain(tags, ["other_data"], (f"other_data_{number}" for number in count(2)))
        self._curves: list[_Curves] = []
        self._is_training = False
        self._started_at: int | None = None
        self._used_in_training: set[_Curves] = set()
        self._loaded_count: int | None = None
        self._loaded_turns: Sequence[int] = ()

    def count(self) -> dict[str, int]:
        """Return how many tags are taken, for a job that finds the training done."""
        return {"tags": max(len(self._curves), self._loaded_count or 0)}

    def load_count(self, saved: Mapping[str, int]) -> None:
        """Take what `count` returned."""
        self._loaded_count = saved.get("tags")

    def turns(self) -> list[int]:
        """Return the iteration of each tag's last result, for a resume between two evaluations."""
        return [curves.iteration for curves in self._curves]

    def load_turns(self, iterations: Sequence[int]) -> None:
        """Take what `turns` returned, so that the tags that have had their turn at this iteration are passed over."""
        self._loaded_turns = iterations

    def note_start(self, iteration: int) -> None:
        """Hear that the trainer starts."""
        self._is_training, self._started_at = True, iteration
        for last_result in self._loaded_turns[len(self._curves) :]:
            self._add(None, last_result)
        for curves in self._curves:
            curves.results = 0

    def note_end(self, iteration: int) -> None:
        """Hear that the trainer has ended: other data than it was validated on is now a test set."""
        was_done_by_earlier_job = iteration and iteration == self._started_at
        taken = 1 if self._loaded_count is None else self._loaded_count
        while was_done_by_earlier_job and len(self._curves) < taken:
            self._add(None, iteration)
        for curves in self._curves:
            curves.is_settled |= curves in self._used_in_training or curves.data is None
        self._is_training, self._used_in_training = False, set()

    def tag_for(self, loader: object, iteration: int) -> str:
        """Return the tag for a result. One that follows another with no training between is `repeat_<n>/<tag>`."""
        curves = self._curves_for(getattr(loader, "dataset", loader), iteration)
        if self._is_training:
            self._used_in_training.add(curves)
        repeats = curves.results if curves.iteration == iteration else 0
        curves.iteration, curves.results = iteration, repeats + 1
        if repeats and self._started_at is not None:
            return f"repeat_{repeats}/{curves.tag}".rstrip("/")
        return curves.tag

    def _curves_for(self, data: object, iteration: int) -> _Curves:
        for curves in self._curves:
            if curves.data is data:
                curves.is_settled |= curves.iteration != iteration
                return curves
        for curves in self._curves:
            if not curves.is_settled and curves.iteration != iteration:
                curves.data = data
                return curves
        return self._add(data, iteration)

    def _add(self, data: object, iteration: int) -> _Curves:
        self._curves.append(_Curves(next(self._unused_tags), data, iteration))
        return self._curves[-1]
