"""Rank runs by their best values, beside the params that differ."""

import argparse
from typing import Any

from trackhub.cli.common import print_json, print_table, runs_at

PARAM_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders, or folders that hold some")
    parser.add_argument(
        "--metric",
        action="append",
        metavar="NAME:min|max",
        help="repeatable: the first ranks, and the others break ties (default: losses and scores, known by name)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> int:
    from trackhub.analysis.ranking import Goal, rank
    from trackhub.analysis.runs import read_runs

    goals = [Goal.parse(text) for text in arguments.metric or ()]
    entries = rank(read_runs(folder.path for folder in runs_at(arguments.runs)), goals)
    if arguments.json:
        print_json(entries)
    else:
        params = sorted({name for entry in entries for name in entry["params"]})
        print_table([_row(entry, params) for entry in entries])
    return 0


def _row(entry: dict[str, Any], params: list[str]) -> dict[str, object]:
    from trackhub.analysis.runs import param_text

    row = {"rank": entry["rank"] or "-", "run": entry["run"], "status": entry["status"]}
    for best in entry["metrics"]:
        found = best["value"] is not None
        row[f"{best['key']}:{best['mode']}"] = f"{best['value']:.6g} at step {best['step']}" if found else "-"
    for name in params:
        heading = f"{name} (param)" if name in row else name
        row[heading] = param_text(entry["params"][name], PARAM_WIDTH) if name in entry["params"] else "-"
    return row
