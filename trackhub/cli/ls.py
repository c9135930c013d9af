"""List runs, with each one's status and the points that each tracker is still owed."""

import argparse
import os
import time
from typing import TYPE_CHECKING, Any

from trackhub.cli.common import delivery_text, print_json, print_table, runs_at, status_text
from trackhub.cli.reading import add_runs_argument

if TYPE_CHECKING:
    from trackhub.journal.folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_runs_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> int:
    runs = [_describe(folder) for folder in runs_at(arguments.runs)]
    if arguments.json:
        print_json(runs)
    else:
        print_table([_row(run) for run in runs])
    return 0


def _describe(folder: "RunFolder") -> dict[str, Any]:
    from trackhub.delivery.backlog import read_backlogs
    from trackhub.journal.labels import read_labels
    from trackhub.journal.reader import is_status_guessed, read_status

    try:
        manifest = folder.read_manifest()
        labels = read_labels(folder, manifest)
        status, _ = read_status(folder)
        is_guess = is_status_guessed(folder)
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
        "status_is_guess": is_guess,
        "started": manifest.created,
        "trackers": trackers,
    }


def _row(run: dict[str, Any]) -> dict[str, str]:
    return {
        "run": os.path.relpath(run["path"]),
        "status": status_text(run["status"], run.get("status_is_guess", False)),
        "started": time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"])) if "started" in run else "",
        "delivery": run.get("error") or "\n".join(map(delivery_text, run["trackers"])),
    }
