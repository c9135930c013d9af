"""Rank runs, or groups of runs, by their best or last values, beside the params that differ."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from trackhub.analysis.goals import Best, Goal, judge, keys_of, own_key
from trackhub.analysis.ranking import RankedGroup, RankedRun, Spread, rank, rank_groups
from trackhub.analysis.runs import param_text
from trackhub.analysis.selection import between_commas
from trackhub.cli.common import print_json, status_text
from trackhub.cli.reading import add_metric_argument, add_selection_arguments, choose_runs, count
from trackhub.cli.tables import print_table
from trackhub.runs.overview import Overview
from trackhub.support.notices import tell

PARAM_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_selection_arguments(parser)
    add_metric_argument(parser)
    parser.add_argument(
        "--over", action="append", metavar="PARAM", help="average the runs that differ only in this param; repeatable"
    )
    parser.add_argument("--limit", type=count, metavar="N", help="only the best N")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> int:
    """Print the ranking. Returns the exit code."""
    asked = [Goal.parse(text) for text in arguments.metric or ()]
    chosen = choose_runs(arguments)
    keys = keys_of(chosen.runs.values())
    goals, reason = judge(chosen.runs.values(), asked)
    if keys and not goals:
        raise ValueError(f"no key is known as a loss or a score: name one, as in --metric {min(keys)}:max")
    if goals and reason:
        tell(f"ranking by {goals[0]}, {reason}")
    _tell_of_assumptions(chosen.runs, goals)
    ranking: Sequence[Mapping[str, Any]]
    if arguments.over:
        ranking = groups = rank_groups(chosen.runs, goals, between_commas(arguments.over))
        _tell_if_nothing_is_grouped(groups)
        rows = [_group_row(group, goals) for group in groups]
    else:
        ranking = runs = rank(chosen.runs, goals, diverged_last=not asked)
        has_tags = any(ranked["tags"] for ranked in runs)
        rows = [_run_row(ranked, goals, has_tags) for ranked in runs]
    ranking, rows = ranking[: arguments.limit], rows[: arguments.limit]
    if arguments.json:
        print_json(ranking)
    else:
        _add_params(rows, [ranked["params"] for ranked in ranking])
        print_table(rows, name_column=None if arguments.over else "run")
    return chosen.exit_code


def _tell_of_assumptions(runs: Mapping[str, Overview], goals: Sequence[Goal]) -> None:
    for goal in goals:
        others = sorted({own_key(run, goal.key) for run in runs.values()} - {goal.key})
        if others:
            tell(f"{', '.join(others)} is ranked together with {goal.key}")
        if goal.direction is None:
            tell(f"the highest {goal} comes first; for the lowest, give --metric {goal}:min")


def _tell_if_nothing_is_grouped(groups: Sequence[RankedGroup]) -> None:
    if len(groups) > 1 and all(len(group["runs"]) == 1 for group in groups):
        names = groups[0]["params"]
        unique = [name for name in names if len({repr(group["params"].get(name)) for group in groups}) == len(groups)]
        advice = f"; these differ in every run, and --over may need them too: {', '.join(unique)}" if unique else ""
        tell(f"each group has only one run{advice}")


def _run_row(ranked: RankedRun, goals: Sequence[Goal], with_tags: bool) -> dict[str, object]:
    status = status_text(ranked["status"], has_diverged=ranked["diverged"])
    values = {str(goal): _best_text(best) for goal, best in zip(goals, ranked["metrics"], strict=True)}
    tags = {"tags": ", ".join(ranked["tags"])} if with_tags else {}
    return {"rank": ranked["rank"] or "-", "run": ranked["run"], "status": status, **tags, **values}


def _best_text(best: Best) -> str:
    if best["value"] is None:
        return "-"
    return f"{best['value']:.6g}" if best["step"] is None else f"{best['value']:.6g} at step {best['step']}"


def _group_row(group: RankedGroup, goals: Sequence[Goal]) -> dict[str, object]:
    size = len(group["runs"])
    troubled = {"diverged": group["diverged"], "unfinished": group["unfinished"], "pruned": group["pruned"]}
    runs = ", ".join([str(size), *(f"{len(names)} {trouble}" for trouble, names in troubled.items() if names)])
    values = {str(goal): _spread_text(spread, size) for goal, spread in zip(goals, group["metrics"], strict=True)}
    return {"rank": group["rank"] or "-", "runs": runs, **values}


def _spread_text(spread: Spread, size: int) -> str:
    if spread["mean"] is None:
        return "-"
    deviation = "" if spread["deviation"] is None else f" ± {spread['deviation']:.2g}"
    count = f" (of {spread['count']})" if spread["count"] < size else ""
    return f"{spread['mean']:.6g}{deviation}{count}"


def _add_params(rows: list[dict[str, object]], params: Sequence[Mapping[str, Any]]) -> None:
    for name in sorted({name for values in params for name in values}):
        heading = f"{name} (param)" if name in rows[0] else name
        for row, values in zip(rows, params, strict=True):
            row[heading] = param_text(values[name], PARAM_WIDTH) if name in values else "-"
