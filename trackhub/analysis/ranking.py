"""Each run's best values, and the order that they put the runs in."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from trackhub.analysis.runs import differing_params
from trackhub.journal.run import Run
from trackhub.support.keys import Split, no_such_key, parse_key

MAX_GUESSES = 3
_JUDGES = (Split.VALIDATION, Split.TEST, Split.NONE, Split.TRAINING)
_TELLING_WORDS = {
    "min": {"loss", "error", "err", "nll", "perplexity", "ppl", "mse", "rmse", "mae", "wer", "cer", "fid"},
    "max": {"accuracy", "acc", "f1", "auc", "auroc", "iou", "miou", "map", "dice", "bleu", "psnr", "reward"},
}


class Goal(NamedTuple):
    key: str
    mode: str

    @classmethod
    def parse(cls, text: str) -> Self:
        key, _, mode = text.rpartition(":")
        if not key or mode not in _TELLING_WORDS:
            raise ValueError(f"a metric is NAME:min or NAME:max, not {text!r}")
        return cls(key, mode)


def rank(runs: Mapping[str, Run], goals: Sequence[Goal]) -> list[dict[str, Any]]:
    """The runs, best first. One with no finite value of the first goal comes last, and has no rank."""
    keys = {key for run in runs.values() for key in run.scalars}
    goals = [Goal(_resolve(key, keys), mode) for key, mode in goals] or guess_goals(keys)
    if keys and not goals:
        raise ValueError(f"no key is known as a loss or a score: name one, as in --metric {min(keys)}:max")
    differing = differing_params(runs.values())
    entries: list[dict[str, Any]] = [
        {
            "run": label,
            "path": str(run.path),
            "status": run.status,
            "metrics": [best(run, goal) for goal in goals],
            "params": {name: run.params[name] for name in differing if name in run.params},
        }
        for label, run in runs.items()
    ]
    entries.sort(key=_costs)
    costs = [_costs(entry) for entry in entries]
    return [
        {"rank": costs.index(cost) + 1 if cost and cost[0] < math.inf else None, **entry}
        for cost, entry in zip(costs, entries, strict=True)
    ]


def best(run: Run, goal: Goal) -> dict[str, Any]:
    """The best finite value and the first step that reached it; both are None where there is none."""
    series = run.scalars.get(goal.key)
    if series is None or not (finite := np.isfinite(series.values)).any():
        return {**goal._asdict(), "value": None, "step": None}
    index = np.where(finite, series.values if goal.mode == "min" else -series.values, np.inf).argmin()
    return {**goal._asdict(), "value": float(series.values[index]), "step": int(series.steps[index])}


def guess_goals(keys: Collection[str]) -> list[Goal]:
    """The keys whose names say which way is better, from the split that judges a model best. Scores come first."""
    goals = []
    for key in keys:
        words = set(re.findall(r"f1|[a-z]+", parse_key(key)[1].rpartition("/")[2].lower()))
        goals += [Goal(key, mode) for mode, telling in _TELLING_WORDS.items() if words & telling][:1]
    judge = min((_authority(goal.key) for goal in goals), default=None)
    goals = [goal for goal in goals if _authority(goal.key) == judge]
    # An epoch's mean says more than its luckiest batch.
    goals = [goal for goal in goals if "batch" not in goal.key] or goals
    return sorted(goals, key=lambda goal: (goal.mode, len(goal.key), goal.key))[:MAX_GUESSES]


def _resolve(name: str, keys: Collection[str]) -> str:
    if name in keys:
        return name
    if candidates := [key for key in keys if parse_key(key)[1] == name]:
        return min(candidates, key=lambda key: (_authority(key), key))
    raise no_such_key(name, keys)


def _authority(key: str) -> tuple[int, bool]:
    """Lower judges better. One checkpoint's evaluation must not unrank the training runs beside it."""
    return _JUDGES.index(parse_key(key)[0]), key.startswith("evaluation/")


def _costs(entry: dict[str, Any]) -> list[float]:
    return [
        math.inf if found["value"] is None else found["value"] * (1 if found["mode"] == "min" else -1)
        for found in entry["metrics"]
    ]
