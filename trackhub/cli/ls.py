"""List runs, with each one's status and the points that each tracker is still owed."""

import argparse
import os
import time
from typing import TYPE_CHECKING, Any

from trackhub.cli.common import print_json, print_table, runs_at

if TYPE_CHECKING:
    from trackhub.journal.folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="*", default=["runs"], metavar="RUN", help="run folders, or folders that hold some"
    )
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
    from trackhub.journal.reader import read_status

    try:
        manifest, (status, _) = folder.read_manifest(), read_status(folder)
        trackers = [backlog._asdict() for backlog in read_backlogs(folder, manifest, status)]
    except (ValueError, OSError) as error:
        return {"path": str(folder.path), "status": "unreadable", "error": str(error)}
    return {
        "path": str(folder.path),
        "name": manifest.name,
        "status": status,
        "started": manifest.created,
        "trackers": trackers,
    }


def _row(run: dict[str, Any]) -> dict[str, str]:
    return {
        "run": os.path.relpath(run["path"]),
        "status": run["status"],
        "started": time.strftime("%Y-%m-%d %H:%M", time.localtime(run["started"])) if "started" in run else "",
        "delivery": run.get("error") or "\n".join(map(_delivery, run["trackers"])),
    }


def _delivery(tracker: dict[str, Any]) -> str:
    owed = f"{tracker['points']:,} points to send" if tracker["points"] else "the status to send"
    rejected = f", {tracker['rejected']:,} rejected" if tracker["rejected"] else ""
    return f"{tracker['target']}: {'up to date' if tracker['complete'] else owed}{rejected}"
