"""Runs, or groups of runs, in the order of their values."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from trackhub.analysis.goals import Best, Goal, best
from trackhub.analysis.runs import differing_params, no_such_name, params_named
from trackhub.runs.overview import Overview
from trackhub.support.keys import matches
from trackhub.support.urls import named


class RankedRun(TypedDict):
    """A row of the ranking. `metrics` has an entry for each goal, and `params` those that differ between the runs."""

    rank: int | None
    run: str
    path: str
    status: str
    diverged: bool
    tags: list[str]
    metrics: list[Best]
    params: dict[str, Any]


class Spread(TypedDict):
    """The mean and the sample standard deviation of the `count` runs of a group that count and have a value."""

    key: str
    mode: str
    mean: float | None
    deviation: float | None
    count: int


class RankedGroup(TypedDict):
    """A row of the ranking of groups. `diverged`, `unfinished` and `pruned` name some of its `runs`."""

    rank: int | None
    runs: list[str]
    diverged: list[str]
    unfinished: list[str]
    pruned: list[str]
    metrics: list[Spread]
    params: dict[str, Any]


Row = TypeVar("Row", RankedRun, RankedGroup)


def rank(runs: Mapping[str, Overview], goals: Sequence[Goal], *, diverged_last: bool = False) -> list[RankedRun]:
    """Return the runs, best first. One with no finite value of the first goal comes last, and has no rank."""
    differing = differing_params(runs.values())
    rows = [
        RankedRun(
            rank=None,
            run=label,
            path=named(run.folder),
            status=run.status,
            diverged=bool(run.diverged),
            tags=run.tags,
            metrics=[best(run, goal) for goal in goals],
            params={name: run.params[name] for name in differing if name in run.params},
        )
        for label, run in runs.items()
    ]
    values = [[found["value"] for found in row["metrics"]] for row in rows]
    return _ranked(rows, goals, values, [diverged_last and row["diverged"] for row in rows])


def rank_groups(runs: Mapping[str, Overview], goals: Sequence[Goal], over: Sequence[str]) -> list[RankedGroup]:
    """Group the runs that differ only in the params that `over` names, and return the groups, best mean first.

    A mean is that of the runs which have finished well, unless none at all has. The groups with the smallest share of
    diverged runs come first.
    """
    ignored = _params_among(over, {name for run in runs.values() for name in run.params})
    members = defaultdict(list)
    for row in rank(runs, goals):
        row["params"] = {name: value for name, value in row["params"].items() if name not in ignored}
        members[json.dumps({name: _plain(value) for name, value in row["params"].items()})].append(row)
    has_results = any(_is_complete(row) for rows in members.values() for row in rows)

    def spreads(rows: list[RankedRun]) -> list[Spread]:
        counted = [row for row in rows if (_is_complete(row) if has_results else not row["diverged"])]
        return [_spread(goal, [row["metrics"][index] for row in counted]) for index, goal in enumerate(goals)]

    groups = [
        RankedGroup(
            rank=None,
            runs=[row["run"] for row in rows],
            diverged=[row["run"] for row in rows if row["diverged"]],
            unfinished=[row["run"] for row in rows if row["status"] != "finished"],
            pruned=[row["run"] for row in rows if "pruned" in row["tags"]],
            metrics=spreads(rows),
            params=rows[0]["params"],
        )
        for rows in members.values()
    ]
    means = [[spread["mean"] for spread in group["metrics"]] for group in groups]
    return _ranked(groups, goals, means, [len(group["diverged"]) / len(group["runs"]) for group in groups])


def _is_complete(row: RankedRun) -> bool:
    return row["status"] == "finished" and not row["diverged"] and "pruned" not in row["tags"]


def _params_among(patterns: Sequence[str], params: Collection[str]) -> set[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        found = params_named(pattern, params) or [name for name in params if matches(name, [pattern])]
        if not found:
            raise no_such_name(pattern, "param", params)
        chosen.update(found)
    return chosen


def _plain(value: object) -> object:
    """Return 1.0 as 1, since the two are the same setting."""
    if isinstance(value, list):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _spread(goal: Goal, results: Sequence[Best]) -> Spread:
    values = [found["value"] for found in results if found["value"] is not None]
    mean = statistics.mean(values) if values else None
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return Spread(key=goal.key, mode=goal.mode, mean=mean, deviation=deviation, count=len(values))


def _ranked(
    rows: list[Row], goals: Sequence[Goal], values: Sequence[Sequence[float | None]], handicaps: Sequence[float]
) -> list[Row]:
    """Sort the rows that have a value by their handicap, and then by their values."""
    costs = [tuple(map(Goal.cost, goals, own)) for own in values]
    orders = [
        (not cost or cost[0] == math.inf, handicap, cost) for cost, handicap in zip(costs, handicaps, strict=True)
    ]
    ranked = sorted(zip(orders, rows, strict=True), key=lambda pair: pair[0])
    ranks: dict[object, int] = {}
    for position, (order, row) in enumerate(ranked, 1):
        if not order[0]:
            row["rank"] = ranks.setdefault(order, position)  # Equal runs share a rank.
    return [row for _, row in ranked]
