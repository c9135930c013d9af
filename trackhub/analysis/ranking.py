"""Each run's best values, and the order that they put the runs in."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypedDict

import numpy as np

from trackhub.analysis.runs import differing_params
from trackhub.journal.run import Run
from trackhub.support.keys import Split, better_direction, no_such_key, parse_key

MAX_GUESSES = 3
MODES = ("min", "max")
# The split that judges a model best comes first.
_SPLIT_PREFERENCE = (Split.VALIDATION, Split.TEST, Split.NONE, Split.TRAINING)


class Goal(NamedTuple):
    """A key to rank by, and whether its "min" or its "max" is best."""

    key: str
    mode: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `NAME:min` or `NAME:max`."""
        key, _, mode = text.rpartition(":")
        mode = mode.strip().lower()
        if not key or mode not in MODES:
            raise ValueError(f"--metric takes NAME:min or NAME:max, not {text!r}")
        return cls(key, mode)


class Best(TypedDict):
    """A run's best finite value for a goal, and the first step that reached it. Both are None if it has none."""

    key: str
    mode: str
    value: float | None
    step: int | None


class RankedRun(TypedDict):
    """A row of the ranking. `metrics` has an entry for each goal, and `params` those that differ between the runs."""

    rank: int | None
    run: str
    path: str
    status: str
    metrics: list[Best]
    params: dict[str, Any]


def rank(runs: Mapping[str, Run], goals: Sequence[Goal]) -> list[RankedRun]:
    """Return the runs, best first. One with no finite value of the first goal comes last, and has no rank."""
    keys = {key for run in runs.values() for key in run.scalars}
    goals = [Goal(_full_key(goal.key, keys), goal.mode) for goal in goals] or guess_goals(keys)
    if keys and not goals:
        raise ValueError(f"no key is known as a loss or a score: name one, as in --metric {min(keys)}:max")
    differing = differing_params(runs.values())
    rows = [
        RankedRun(
            rank=None,
            run=label,
            path=str(run.path),
            status=run.status,
            metrics=[best(run, goal) for goal in goals],
            params={name: run.params[name] for name in differing if name in run.params},
        )
        for label, run in runs.items()
    ]
    rows.sort(key=_costs)
    ranks: dict[tuple[float, ...], int] = {}
    for position, row in enumerate(rows, 1):
        if goals and row["metrics"][0]["value"] is not None:
            row["rank"] = ranks.setdefault(_costs(row), position)  # Equal runs share a rank.
    return rows


def best(run: Run, goal: Goal) -> Best:
    """Return a run's best finite value for a goal."""
    series = run.scalars.get(goal.key)
    if series is None or not np.isfinite(series.values).any():
        return Best(key=goal.key, mode=goal.mode, value=None, step=None)
    costs = series.values if goal.mode == "min" else -series.values
    index = np.where(np.isfinite(costs), costs, np.inf).argmin()
    return Best(key=goal.key, mode=goal.mode, value=float(series.values[index]), step=int(series.steps[index]))


def guess_goals(keys: Collection[str]) -> list[Goal]:
    """Return goals for the keys whose names say which way is better, from the best split. Scores come first."""
    goals = []
    for key in keys:
        _, name = parse_key(key)
        mode = better_direction(name.rpartition("/")[2])
        if mode:
            goals.append(Goal(key, mode))
    preferred = min((_preference(goal.key) for goal in goals), default=None)
    goals = [goal for goal in goals if _preference(goal.key) == preferred]
    # An epoch's mean says more than its luckiest batch.
    goals = [goal for goal in goals if "batch" not in goal.key] or goals
    goals.sort(key=lambda goal: (goal.mode != "max", len(goal.key), goal.key))
    return goals[:MAX_GUESSES]


def _full_key(name: str, keys: Collection[str]) -> str:
    """Return the key that a user means by a name, which may lack its split."""
    if name in keys:
        return name
    candidates = [key for key in keys if parse_key(key)[1] == name]
    if not candidates:
        raise no_such_key(name, keys)
    return min(candidates, key=lambda key: (_preference(key), key))


def _preference(key: str) -> tuple[int, bool]:
    """Return a sort key that puts first the keys that judge a model best."""
    split, _ = parse_key(key)
    # One checkpoint's evaluation must not unrank the training runs beside it.
    return _SPLIT_PREFERENCE.index(split), key.startswith("evaluation/")


def _costs(row: RankedRun) -> tuple[float, ...]:
    """Return a run's best values as numbers of which lower is better."""
    return tuple(_cost(found) for found in row["metrics"])


def _cost(found: Best) -> float:
    if found["value"] is None:
        return math.inf
    return found["value"] if found["mode"] == "min" else -found["value"]
