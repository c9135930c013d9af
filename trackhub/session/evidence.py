"""What an attempt's points say of it, if nothing else has said whether it starts over, resumes or adds."""

from enum import IntEnum
from typing import NamedTuple

from trackhub.journal.records import Scalars
from trackhub.runs.outlines import Outline
from trackhub.runs.overview import Overview


class Sign(IntEnum):
    """What a point shows of a curve of the training, the most telling first."""

    FROM_THE_START = 0
    """It is logged again from its first step, and not just as a baseline."""
    INSIDE = 1
    """It goes on from a step that it has passed."""
    FURTHER = 2
    """It is carried further."""


class Clue(NamedTuple):
    """A sign, with the curve that gave it and the step from which that goes on."""

    sign: Sign
    key: str
    step: int


class Evidence:
    """Compares the first points of each curve, from the record numbered `first_seq` on, with those that `run` has."""

    def __init__(self, run: Overview, first_seq: int = 0) -> None:
        self.run = run
        self.first_seq = first_seq
        self.after_baseline = first_seq
        """The number after the baseline that the attempt began with, if the run has that already."""
        self.first_steps: dict[str, int] = {}
        """The step from which each curve goes on."""
        self.first_items: set[tuple[str, int | None]] = set()
        """The same for media."""
        self.has_other_params = False
        """Set this if the same script has other params than before."""
        self.has_added = False
        """Whether anything was logged but a curve's first step again."""
        self.has_advanced = False
        """Whether any curve was logged at two steps."""
        self.mute_keys: set[str] = set()
        """Set these to have no clue taken from them."""
        self.signs: set[Sign] = set()
        """The signs so far."""
        self._curves = run.training_curves
        self._advanced: set[str] = set()

    @property
    def has_only_begun_again(self) -> bool:
        """Whether curves of the training were logged, and each only at its first step."""
        keys = self.first_steps.keys() & self._curves.keys()
        return (
            bool(keys) and not self.signs and all(self.first_steps[key] <= self._curves[key].first_step for key in keys)
        )

    def hear(self, record: Scalars) -> Clue | None:
        """Return the most telling clue in a record, if it has any."""
        if not self.has_added and all(self._is_baseline(key, record.step) for key in record.values):
            self.after_baseline = record.seq + 1
        clues = filter(None, (self._judge(key, record.step) for key in record.values))
        clue = min((clue for clue in clues if clue.key not in self.mute_keys), default=None)
        if clue is not None:
            self.signs.add(clue.sign)
        return clue

    def _is_baseline(self, key: str, step: int) -> bool:
        curve = self._curves.get(key)
        return curve is not None and key not in self.first_steps and step == curve.first_step and curve.has_own_steps

    def _judge(self, key: str, step: int) -> Clue | None:
        is_first = key not in self.first_steps
        first = self.first_steps.setdefault(key, step)
        is_second = step > first and key not in self._advanced
        if is_second:
            self._advanced.add(key)
            self.has_advanced = True
        curve = self._curves.get(key)
        if curve is None:
            self.has_added = True
            return None if self._curves else Clue(Sign.FURTHER, key, step)
        may_be_baseline = first <= curve.first_step
        if may_be_baseline and step <= first:
            return None
        if is_second and self._begins_anew(curve, first, step):
            return Clue(Sign.FROM_THE_START, key, first)
        self.has_added = True
        if step > curve.last.step:
            return Clue(Sign.FURTHER, key, step)
        if is_second and may_be_baseline:
            self.first_steps[key] = step
        elif not is_first:
            return None
        return Clue(Sign.INSIDE, key, step)

    def _begins_anew(self, curve: Outline, first: int, second: int) -> bool:
        """Judge a curve by the first two steps that it gets."""
        if Sign.FURTHER in self.signs:  # Then this one counts the batches of each epoch.
            return False
        if first > curve.first_step:  # Other params may have it logged at another interval.
            return self.has_other_params and first - curve.first_step <= second - first
        if curve.second_step is None or second <= curve.second_step:
            return True
        return self.run.status == "finished" and second <= curve.last.step and Sign.INSIDE not in self.signs
