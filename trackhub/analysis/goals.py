"""What runs are judged by, and each run's value of it."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import NamedTuple, Self, TypedDict

from trackhub.runs.overview import Overview
from trackhub.support.keys import Split, goal_direction, natural_order, no_such_key, parse_key, standing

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
        value, step = run.curves[key].best(goal.mode) or (math.nan, None)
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


def direction_of(run: Overview, key: str) -> str | None:
    """Return which way is better for one of a run's keys: as its goal says, or else by the name."""
    goal = run.goal
    is_goal = goal is not None and goal.key in (key, parse_key(key)[1])
    return goal.mode if goal is not None and is_goal else goal_direction(key)


def keys_of(runs: Iterable[Overview]) -> set[str]:
    """Return the keys of all the runs' curves and summaries."""
    return {key for run in runs for key in (*run.curves, *run.summary)}


class Judgement(NamedTuple):
    """The goals that order some runs, and in words why the first was chosen. That is empty if the user has named it."""

    goals: list[Goal]
    reason: str


def judge(runs: Collection[Overview], asked: Sequence[Goal] = ()) -> Judgement:
    """Return the goals that were `asked` for, or else the one that most runs have recorded, or else go by names."""
    keys = keys_of(runs)
    if asked:
        return Judgement([Goal(key, goal.mode) for goal in asked for key in _keys_for(goal.key, keys)], "")
    guesses = guess_goals(keys)
    whole_key = cache(partial(full_key, keys=keys))
    sources = defaultdict(list)
    for recorded in (run.goal for run in runs if run.goal is not None):
        with suppress(ValueError):  # Nothing has been logged under it yet.
            sources[Goal(whole_key(recorded.key), recorded.mode)].append(recorded.source)
    if not sources:
        return Judgement(guesses, "going by its name, since no run has recorded a goal")
    goal = max(sources, key=lambda goal: len(sources[goal]))
    named = " and ".join(sorted({source or "set_goal" for source in sources[goal]}))
    others = [guess for guess in guesses if meaning(guess.key) != meaning(goal.key)]
    reason = f"the goal of {len(sources[goal]):,} of {len(runs):,} run(s), from {named}"
    return Judgement([goal, *others][:MAX_GUESSES], reason)


def _keys_for(name: str, keys: Collection[str]) -> list[str]:
    matching = [] if name in keys else [key for key in keys if fnmatchcase(key, name)]
    return sorted(matching, key=natural_order) or [full_key(name, keys)]


def guess_goals(keys: Collection[str]) -> list[Goal]:
    """Return goals for the keys whose names say which way is better: the most telling, and others of its split."""

    def order(goal: Goal) -> tuple[object, ...]:
        tier, is_lesser = standing(goal.key)
        is_strictest = "50-95" in goal.key  # Of a detector's mAPs.
        name = parse_key(goal.key)[1]
        return tier, _preference(goal.key), is_lesser, goal.mode != "max", not is_strictest, len(name), goal.key

    spellings = {meaning(key): key for key in sorted(keys, reverse=True)}
    directions = {key: goal_direction(key) for key in spellings.values()}
    goals = sorted((Goal(key, direction) for key, direction in directions.items() if direction), key=order)
    goals = [goal for goal in goals if _preference(goal.key) == _preference(goals[0].key)]
    # An epoch's mean says more than its luckiest batch.
    return ([goal for goal in goals if "batch" not in goal.key] or goals)[:MAX_GUESSES]


def full_key(name: str, keys: Collection[str]) -> str:
    """Return the key that a user means by a name, which may lack its tag or split, or spell it another way."""
    if name in keys:
        return name
    candidates = [key for key in keys if parse_key(key)[1] == name or parse_key(key) == parse_key(name)]
    candidates = candidates or [key for key in keys if key.endswith(f"/{name}")]
    if not candidates:
        raise no_such_key(name, keys)
    return min(candidates, key=lambda key: (_preference(key), key))


def _preference(key: str) -> tuple[int, bool]:
    """Return a sort key that puts first the keys that judge a model best."""
    split, _ = parse_key(key)
    # One checkpoint's evaluation must not unrank the training runs beside it.
    return _SPLIT_PREFERENCE.index(split), key.startswith("evaluation/")
