"""What runs are judged by, and each run's value of it."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self, TypedDict

from trackhub.runs.overview import Overview
from trackhub.support.keys import Split, goal_direction, no_such_key, parse_key

MAX_GUESSES = 3
_GOAL = re.compile(r"(.+?):\s*(min|max|last|last:min|last:max)\s*", re.IGNORECASE | re.DOTALL)
# The split that judges a model best comes first.
_SPLIT_PREFERENCE = (Split.VALIDATION, Split.TEST, Split.NONE, Split.TRAINING)


class Goal(NamedTuple):
    """A key, and which of its values counts: "min", "max" or "last". "last:min" also says which way is better."""

    key: str
    mode: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `NAME:min`, `NAME:max` or `NAME:last`."""
        found = _GOAL.fullmatch(text)
        if found is None:
            raise ValueError(f"--metric takes NAME:min or NAME:max, or NAME:last, not {text!r}")
        return cls(found[1], found[2].lower())

    @property
    def direction(self) -> str | None:
        """Whether "min" or "max" is better. None if only the key's name could tell, and does not."""
        return goal_direction(self.key) if self.mode == "last" else self.mode.removeprefix("last:")

    def cost(self, value: float | None) -> float:
        """Return a value as a number of which lower is better."""
        if value is None:
            return math.inf
        return value if self.direction == "min" else -value

    def __str__(self) -> str:
        return f"{self.key}:{self.mode}"


class Best(TypedDict):
    """A run's value for a goal and its step, under the run's own key. A value that is not finite is None."""

    key: str
    mode: str
    value: float | None
    step: int | None


def best(run: Overview, goal: Goal) -> Best:
    """Return a run's value for a goal: that of its curve, or else of its summary."""
    key = own_key(run, goal.key)
    value, step = run.summary.get(key, math.nan), None
    if key in run.curves:
        curve = run.curves[key]
        value, step = {"min": curve.lowest, "max": curve.highest}.get(goal.mode, curve.last) or (math.nan, None)
    if not math.isfinite(value):
        return Best(key=key, mode=goal.mode, value=None, step=None)
    return Best(key=key, mode=goal.mode, value=value, step=step)


def own_key(run: Overview, key: str) -> str:
    """Return how a run spells a key: it may have `val_loss` for `validation/loss`."""
    if key in run.curves or key in run.summary:
        return key
    wanted = meaning(key)
    return min((other for other in (*run.curves, *run.summary) if meaning(other) == wanted), default=key)


def meaning(key: str) -> tuple[tuple[int, bool], str]:
    """Return what keys share that differ only in how they spell their split."""
    return _preference(key), parse_key(key)[1]


def keys_of(runs: Iterable[Overview]) -> set[str]:
    """Return the keys of all the runs' curves and summaries."""
    return {key for run in runs for key in (*run.curves, *run.summary)}


def settle_goals(keys: Collection[str], goals: Sequence[Goal]) -> list[Goal]:
    """Return the goals under their whole keys, or if there are none, those that the keys' names suggest."""
    return [Goal(full_key(goal.key, keys), goal.mode) for goal in goals] or guess_goals(keys)


def guess_goals(keys: Collection[str]) -> list[Goal]:
    """Return goals for the keys whose names say which way is better, from the best split. Scores come first."""
    spellings = {meaning(key): key for key in sorted(keys, reverse=True)}
    directions = {key: goal_direction(key) for key in spellings.values()}
    goals = [Goal(key, direction) for key, direction in directions.items() if direction]
    preferred = min((_preference(goal.key) for goal in goals), default=None)
    goals = [goal for goal in goals if _preference(goal.key) == preferred]
    # An epoch's mean says more than its luckiest batch.
    goals = [goal for goal in goals if "batch" not in goal.key] or goals
    goals.sort(key=lambda goal: (goal.mode != "max", len(parse_key(goal.key)[1]), goal.key))
    return goals[:MAX_GUESSES]


def full_key(name: str, keys: Collection[str]) -> str:
    """Return the key that a user means by a name, which may lack its split or spell it another way."""
    if name in keys:
        return name
    candidates = [key for key in keys if parse_key(key)[1] == name or parse_key(key) == parse_key(name)]
    if not candidates:
        raise no_such_key(name, keys)
    return min(candidates, key=lambda key: (_preference(key), key))


def _preference(key: str) -> tuple[int, bool]:
    """Return a sort key that puts first the keys that judge a model best."""
    split, _ = parse_key(key)
    # One checkpoint's evaluation must not unrank the training runs beside it.
    return _SPLIT_PREFERENCE.index(split), key.startswith("evaluation/")
