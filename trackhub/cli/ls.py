"""List runs, with each one's status, step and labels, and the points that each tracker is still owed."""

import argparse
import os
import time
from typing import Any

from trackhub.analysis.runs import read_overviews
from trackhub.cli.common import delivery_text, print_json, runs_at, status_text
from trackhub.cli.reading import add_selection_arguments, none_chosen, selection_of
from trackhub.cli.tables import print_table
from trackhub.delivery.backlog import read_backlogs
from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import read_labels
from trackhub.journal.reader import read_status
from trackhub.journal.tail import Tail
from trackhub.support.notices import tell

_COLUMNS_THAT_STAY = ("run", "status", "started")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_selection_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> int:
    """Print the runs. Returns the exit code."""
    folders = runs_at(arguments.runs)
    is_choosing = arguments.where or arguments.tag or arguments.status
    runs = _chosen(folders, arguments) if is_choosing else list(map(_describe, folders))
    if arguments.json:
        print_json(runs)
    elif runs:
        rows = list(map(_row, runs))
        shown = [name for name in rows[0] if name in _COLUMNS_THAT_STAY or any(row[name] for row in rows)]
        print_table([{name: row[name] for name in shown} for row in rows], name_column="run")
    else:
        tell(none_chosen(len(folders)))
    return 0


def _chosen(folders: list[RunFolder], arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Describe the runs that the flags choose. Only `--where` needs more of a run than its end."""
    selection = selection_of(arguments)
    if selection.where:
        paths = {run.path for run in selection.apply(read_overviews(folders, complain=tell)).values()}
        return [_describe(folder) for folder in folders if folder.path in paths]
    runs = []
    for run in map(_describe, folders):
        if "error" in run:
            tell(f"the run {run['path']} is left out: {run['error']}")
        elif selection.allows(run["tags"], run["status"], run["diverged"]):
            runs.append(run)
    return runs


def _describe(folder: RunFolder) -> dict[str, Any]:
    try:
        manifest = folder.read_manifest()
        labels = read_labels(folder, manifest)
        status, _ = read_status(folder)
        tail = Tail(folder)
        trackers = [backlog._asdict() for backlog in read_backlogs(folder, manifest, labels, status)]
    except (ValueError, OSError) as error:
        return {"path": str(folder.path), "status": "unreadable", "error": str(error)}
    return {
        "path": str(folder.path),
        "name": labels.name,
        "project": labels.project,
        "group": labels.group,
        "tags": labels.tags,
        "status": status,
        "status_is_guess": bool(tail.end and tail.end.guessed and tail.end.status == status),
        "diverged": bool(tail.diverged),
        "step": tail.step,
        "started": manifest.created,
        "trackers": trackers,
    }


def _row(run: dict[str, Any]) -> dict[str, str]:
    has_own_name = run.get("name") not in (None, os.path.basename(run["path"]))
    return {
        "run": os.path.relpath(run["path"]),
        "name": run["name"] if has_own_name else "",
        "status": status_text(run["status"], run.get("status_is_guess", False), run.get("diverged", False)),
        "started": time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"])) if "started" in run else "",
        "step": "" if run.get("step") is None else f"{run['step']:,}",
        "project": run.get("project") or "",
        "group": run.get("group") or "",
        "tags": ", ".join(run.get("tags", ())),
        "delivery": run.get("error") or "\n".join(map(delivery_text, run["trackers"])),
    }
