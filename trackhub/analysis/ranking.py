"""Runs, or groups of runs, in the order of their values."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from trackhub.analysis.goals import Best, Goal, best
from trackhub.analysis.runs import differing_params, no_such_name, params_named
from trackhub.runs.overview import Overview
from trackhub.support.keys import matches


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
    """The mean and the sample standard deviation of the `count` runs of a group that have a value."""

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


def rank(runs: Mapping[str, Overview], goals: Sequence[Goal]) -> list[RankedRun]:
    """Return the runs, best first. One with no finite value of the first goal comes last, and has no rank."""
    differing = differing_params(runs.values())
    rows = [
        RankedRun(
            rank=None,
            run=label,
            path=run.folder,
            status=run.status,
            diverged=bool(run.diverged),
            tags=run.tags,
            metrics=[best(run, goal) for goal in goals],
            params={name: run.params[name] for name in differing if name in run.params},
        )
        for label, run in runs.items()
    ]
    return _ranked(rows, goals, lambda row: [found["value"] for found in row["metrics"]])


def rank_groups(runs: Mapping[str, Overview], goals: Sequence[Goal], over: Sequence[str]) -> list[RankedGroup]:
    """Group the runs that differ only in the params that `over` names, and return the groups, best mean first."""
    ignored = _params_among(over, {name for run in runs.values() for name in run.params})
    members = defaultdict(list)
    for row in rank(runs, goals):
        row["params"] = {name: value for name, value in row["params"].items() if name not in ignored}
        members[json.dumps({name: _plain(value) for name, value in row["params"].items()})].append(row)
    groups = [
        RankedGroup(
            rank=None,
            runs=[row["run"] for row in rows],
            diverged=[row["run"] for row in rows if row["diverged"]],
            unfinished=[row["run"] for row in rows if row["status"] != "finished"],
            pruned=[row["run"] for row in rows if "pruned" in row["tags"]],
            metrics=[_spread(goal, [row["metrics"][index] for row in rows]) for index, goal in enumerate(goals)],
            params=rows[0]["params"],
        )
        for rows in members.values()
    ]
    return _ranked(groups, goals, lambda group: [spread["mean"] for spread in group["metrics"]])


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


def _ranked(rows: list[Row], goals: Sequence[Goal], values_of: Callable[[Row], list[float | None]]) -> list[Row]:
    def costs_of(row: Row) -> tuple[float, ...]:
        return tuple(map(Goal.cost, goals, values_of(row)))

    rows = sorted(rows, key=costs_of)
    ranks: dict[tuple[float, ...], int] = {}
    for position, row in enumerate(rows, 1):
        costs = costs_of(row)
        if costs and costs[0] < math.inf:
            row["rank"] = ranks.setdefault(costs, position)  # Equal runs share a rank.
    return rows
