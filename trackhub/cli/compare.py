"""Rank runs by their best values, beside the params that differ."""

import argparse
from typing import TYPE_CHECKING

from trackhub.cli.common import print_json, print_table
from trackhub.cli.reading import add_runs_argument, read_runs_at

if TYPE_CHECKING:
    from trackhub.analysis.ranking import Best, RankedRun

PARAM_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_runs_argument(parser)
    parser.add_argument(
        "--metric",
        action="append",
        metavar="NAME:min|max",
        help="repeatable: the first ranks, and the others break ties (default: losses and scores, known by name)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> int:
    """Print the ranking. Returns the exit code."""
    from trackhub.analysis.ranking import Goal, rank

    goals = [Goal.parse(text) for text in arguments.metric or ()]
    runs, exit_code = read_runs_at(arguments.runs)
    ranking = rank(runs, goals)
    if arguments.json:
        print_json(ranking)
    else:
        param_names = sorted({name for ranked in ranking for name in ranked["params"]})
        print_table([_table_row(ranked, param_names) for ranked in ranking])
    return exit_code


def _table_row(ranked: "RankedRun", param_names: list[str]) -> dict[str, object]:
    from trackhub.analysis.runs import param_text

    row: dict[str, object] = {"rank": ranked["rank"] or "-", "run": ranked["run"], "status": ranked["status"]}
    for best in ranked["metrics"]:
        row[f"{best['key']}:{best['mode']}"] = _best_text(best)
    params = ranked["params"]
    for name in param_names:
        heading = f"{name} (param)" if name in row else name
        row[heading] = param_text(params[name], PARAM_WIDTH) if name in params else "-"
    return row


def _best_text(best: "Best") -> str:
    if best["value"] is None:
        return "-"
    return f"{best['value']:.6g} at step {best['step']}"
