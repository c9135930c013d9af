"""What an attempt's points say of it, if nothing else has said whether it starts over, resumes or adds."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from trackhub.journal.records import Scalars
from trackhub.runs.outlines import Outline
from trackhub.runs.overview import Overview


class Sign(Enum):
    """What a point shows."""

    FROM_THE_START = auto()
    """A curve of the training is logged again from its first step, and not just as a baseline."""
    INSIDE = auto()
    """A curve of the training goes on from a step that it has passed."""
    FURTHER = auto()
    """A curve of the training is carried further."""


class Clue(NamedTuple):
    """A sign, with the curve and the step that gave it."""

    sign: Sign
    key: str
    step: int


def training_curves(run: Overview) -> dict[str, Outline]:
    """Return the curves that an attempt which trains has begun."""
    trains = {attempt.number for attempt in run.attempts if attempt.trains}
    return {key: curve for key, curve in run.logged.items() if curve.attempt in trains}


class Evidence:
    """Compares the first points of each curve that an attempt logs with what the run has."""

    def __init__(self, run: Overview, *, is_same_script: bool) -> None:
        self.curves: Mapping[str, Outline] = training_curves(run)
        self.first_steps: dict[str, int] = {}
        """The first step that the attempt has logged under each of the run's keys."""
        self.has_other_params = False
        self.has_added = False
        """Whether it has logged anything but a curve's first step again."""
        self.has_advanced = False
        """Whether it has logged any curve at two steps."""
        self.after_baseline = 0
        """The number after the baseline that the attempt began with, if the run has that already."""
        self._known = run.logged.keys()
        self._new_steps: dict[str, int] = {}
        self._is_same_script = is_same_script
        self._is_finished = run.status == "finished"
        self._has_gone_inside = False
        self._judged: set[str] = set()

    def hear(self, record: Scalars) -> list[Clue]:
        """Return what a record shows, with at most one clue for each sign."""
        if record.values.keys() <= self._judged:
            return []
        if not self.has_added and all(self._is_baseline(key, record.step) for key in record.values):
            self.after_baseline = record.seq + 1
        clues = [self._judge(key, record.step) for key in record.values if key not in self._judged]
        return list({clue.sign: clue for clue in reversed(clues) if clue}.values())

    def _is_baseline(self, key: str, step: int) -> bool:
        curve = self.curves.get(key)
        if curve is None or key in self.first_steps:
            return False
        repeats_steps = curve.points > curve.last.step - curve.first_step + 1
        return step == curve.first_step and not repeats_steps

    def _judge(self, key: str, step: int) -> Clue | None:
        curve = self.curves.get(key)
        if curve is None:
            return self._judge_other_curve(key, step)
        is_first = key not in self.first_steps
        first = self.first_steps.setdefault(key, step)
        self.has_advanced |= step > first
        is_from_the_start = first <= curve.first_step
        if is_from_the_start and step <= first:
            return None
        if step > first or step > curve.last.step:
            self._judged.add(key)
        if step > first and self._begins_anew(curve, first, step):
            return Clue(Sign.FROM_THE_START, key, first)
        self.has_added = True
        if step > curve.last.step:
            return Clue(Sign.FURTHER, key, step)
        self._has_gone_inside = True
        self._judged.discard(key)  # It may yet be carried further.
        if is_from_the_start:  # That was a baseline.
            self.first_steps[key] = step
        return Clue(Sign.INSIDE, key, step) if is_first or is_from_the_start else None

    def _begins_anew(self, curve: Outline, first: int, second: int) -> bool:
        """Judge a curve by the attempt's first two steps on it."""
        if first > curve.first_step:  # Other settings may log at another interval.
            is_near_the_start = first - curve.first_step <= second - first <= first
            return is_near_the_start and self.has_other_params and self._is_same_script
        if curve.second_step is None or second <= curve.second_step:
            return True
        return self._is_finished and second <= curve.last.step and not self._has_gone_inside

    def _judge_other_curve(self, key: str, step: int) -> Clue | None:
        self.has_added = True
        if key in self._known:
            self.first_steps.setdefault(key, step)
        if self.has_advanced or step != self._new_steps.setdefault(key, step):
            self.has_advanced = True
            self._judged.add(key)
        return None if self.curves else Clue(Sign.FURTHER, key, step)
