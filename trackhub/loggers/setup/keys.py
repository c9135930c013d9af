"""Keeping each key of a set-up to one thing: one engine's values, and one data set's."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass
class _Curves:
    """The results on one data set."""

    data: object
    iteration: int
    """Of the last result."""
    is_settled: bool = False
    """Whether other data can be told from this. Data that is made afresh for each evaluation cannot."""


class DataSets:
    """Tags one evaluator's results by the data that it ran on: the given tags in turn, and then `other_data`."""

    def __init__(self, tags: Sequence[str]) -> None:
        self._tags = tags
        self._curves: list[_Curves] = []
        self._results = Counter[tuple[int, int]]()  # How many each set has had at the latest iteration.
        self._is_training = False
        self._started_at: int | None = None
        self._settled_by_training: list[_Curves] = []

    def note_start(self, iteration: int) -> None:
        """Hear that the trainer starts."""
        self._is_training, self._started_at = True, iteration
        self._results.clear()

    def note_end(self, iteration: int) -> None:
        """Hear that the trainer has ended: other data than it was validated on is now a test set."""
        if iteration and iteration == self._started_at and not self._curves:  # An earlier job has done it all.
            self._curves.append(_Curves(None, iteration, is_settled=True))
        for curves in self._settled_by_training:
            curves.is_settled = True
        self._is_training, self._settled_by_training = False, []

    def tag_for(self, loader: object, iteration: int) -> str:
        """Return the tag for a result. One that follows another with no training between is `repeat_<n>/<tag>`."""
        index = self._index_of(getattr(loader, "dataset", loader), iteration)
        if self._is_training and not any(curves is self._curves[index] for curves in self._settled_by_training):
            self._settled_by_training.append(self._curves[index])
        others = index - len(self._tags)
        tag = self._tags[index] if others < 0 else "other_data" + (f"_{others + 1}" if others else "")
        self._results = Counter({key: n for key, n in self._results.items() if key[1] == iteration})
        repeats = self._results[index, iteration] if self._started_at is not None else 0
        self._results[index, iteration] += 1
        return f"repeat_{repeats}/{tag}".rstrip("/") if repeats else tag

    def _index_of(self, data: object, iteration: int) -> int:
        for index, curves in enumerate(self._curves):
            if curves.data is data:
                curves.is_settled |= curves.iteration != iteration
                curves.iteration = iteration
                return index
        for index, curves in enumerate(self._curves):
            if not curves.is_settled and curves.iteration != iteration:
                curves.data, curves.iteration = data, iteration
                return index
        self._curves.append(_Curves(data, iteration))
        return len(self._curves) - 1
