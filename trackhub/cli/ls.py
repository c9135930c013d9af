"""List runs, with each one's status, step and labels, and the points that each tracker is still owed."""

import argparse
import os
import time
from typing import Any

from trackhub.analysis.runs import read_overviews
from trackhub.cli.common import delivery_text, print_json, runs_at, status_text, trackers_of
from trackhub.cli.reading import add_selection_arguments, count, none_chosen, selection_of
from trackhub.cli.tables import print_table
from trackhub.journal.folder import RunFolder
from trackhub.runs.overview import Overview
from trackhub.runs.overview_reader import read_overview
from trackhub.support.notices import tell
from trackhub.support.urls import named, typed_path

_COLUMNS_THAT_STAY = ("run", "status", "started")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_selection_arguments(parser)
    parser.add_argument("--limit", type=count, metavar="N", help="only the N that were started last")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> int:
    """Print the runs. Returns the exit code."""
    folders = runs_at(arguments.runs)
    selection = selection_of(arguments)
    shown, overviews = folders, {}
    if selection:
        overviews = {run.path: run for run in selection.apply(read_overviews(folders, complain=tell)).values()}
        shown = [folder for folder in folders if folder.path in overviews]
    if arguments.limit:
        shown = sorted(shown, key=_created)[-arguments.limit :]
    runs = [_describe(folder, overviews.get(folder.path)) for folder in shown]
    if arguments.json:
        print_json(runs)
    elif runs:
        rows = list(map(_row, runs))
        columns = [name for name in rows[0] if name in _COLUMNS_THAT_STAY or any(row[name] for row in rows)]
        print_table([{name: row[name] for name in columns} for row in rows], name_column="run")
    else:
        tell(none_chosen(len(folders)))
    return 0


def _created(folder: RunFolder) -> float:
    try:
        return folder.read_manifest().created
    except (ValueError, OSError):
        return 0


def _describe(folder: RunFolder, run: Overview | None) -> dict[str, Any]:
    try:
        run = run or read_overview(folder)
        created, trackers = folder.read_manifest().created, trackers_of(folder, run.status)
    except (ValueError, OSError) as error:
        return {"path": named(folder.path), "status": "unreadable", "error": str(error)}
    return {
        "path": named(folder.path),
        "name": run.name,
        "project": run.project,
        "group": run.group,
        "tags": run.tags,
        "status": run.status,
        "status_is_guess": run.status_is_guess,
        "diverged": bool(run.diverged),
        "step": run.step,
        "started": created,
        "trackers": trackers,
    }


def _row(run: dict[str, Any]) -> dict[str, str]:
    has_own_name = run.get("name") not in (None, os.path.basename(run["path"]))
    return {
        "run": typed_path(run["path"]),
        "name": run["name"] if has_own_name else "",
        "status": status_text(run["status"], run.get("status_is_guess", False), run.get("diverged", False)),
        "started": time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"])) if "started" in run else "",
        "step": "" if run.get("step") is None else f"{run['step']:,}",
        "project": run.get("project") or "",
        "group": run.get("group") or "",
        "tags": ", ".join(run.get("tags", ())),
        "delivery": run.get("error") or "\n".join(map(delivery_text, run["trackers"])),
    }
