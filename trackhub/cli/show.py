"""Show what a run is: its labels and status, what made it and what ended it, its params and its delivery."""

import argparse
import math
import os
import sys
from typing import Any

from msgspec.structs import asdict

from trackhub.analysis.goals import direction_of
from trackhub.analysis.runs import clipped, folders_at, read_overviews, shown_name, warn_of_damage
from trackhub.cli.common import print_json, print_lines, trackers_of
from trackhub.cli.layout import run_lines
from trackhub.journal.console import console_of
from trackhub.journal.folder import RunFolder, find_runs
from trackhub.journal.private import whole_failure, whole_provenance
from trackhub.journal.pruning import read_pruned
from trackhub.journal.reader import Position, read_chunks
from trackhub.journal.records import Failure, Provenance
from trackhub.mirror.trees import fetch_runs
from trackhub.runs.outlines import Point
from trackhub.runs.overview import Overview
from trackhub.runs.overview_reader import read_overview
from trackhub.settings import read_settings
from trackhub.support.keys import by_importance
from trackhub.support.notices import printable, tell
from trackhub.support.suggestions import hint
from trackhub.support.urls import local_path, named, typed_path, url_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("run", metavar="RUN", help="a run folder, or the name of a run in the root")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print JSON, with all packages and each diff")
    forms.add_argument("--console", action="store_true", help="print only what the attempts printed")
    forms.add_argument(
        "--diff",
        nargs="?",
        type=int,
        const=-1,
        metavar="ATTEMPT",
        help="print only the uncommitted edits, for `git apply`: those of the last attempt, or of this one",
    )


def run(arguments: argparse.Namespace) -> int:
    """Print the run. Returns the exit code."""
    folder = _only_run_at(arguments.run)
    shown = read_overview(folder)
    warn_of_damage([shown])
    if arguments.diff is not None:
        _print_diff(shown, arguments.diff)
    elif arguments.console:
        _print_console(folder)
    elif arguments.json:
        print_json(_describe(shown, folder))
    else:
        print_lines(run_lines(_describe(shown, folder)))
    return 0


def _only_run_at(path: str) -> RunFolder:
    place = local_path(path, "RUN")
    folders = folders_at(path) if url_of(place) or os.path.lexists(place) else _runs_named(path)
    if len(folders) > 1:
        raise ValueError(f"{path} holds {len(folders)} runs: name one of those that `trackhub ls` lists")
    return folders[0]


def _runs_named(name: str) -> list[RunFolder]:
    root = read_settings().root_folder
    fetch_runs(root)
    folders = list(find_runs(root))
    runs = read_overviews(folders, complain=lambda problem: None).values() if folders else []
    found = [RunFolder(run.path) for run in runs if name in (shown_name(run), run.path.name, run.id)]
    if not found:
        names = [shown_name(run) for run in runs]
        raise FileNotFoundError(
            f"there is no run folder {name}, and no run of that name{clipped(hint(name, names), 400)}"
        )
    if len(found) > 1:
        paths = ", ".join(typed_path(folder.path) for folder in found)
        raise ValueError(f"{len(found):,} runs are called {name!r}: give the folder of one ({clipped(paths, 400)})")
    return found


def _curves(run: Overview) -> dict[str, dict[str, Any]]:
    """Return each curve's last point, and its best if it is known which way is better."""

    def described(point: Point | None) -> dict[str, Any] | None:
        return point and {"value": point.value if math.isfinite(point.value) else str(point.value), "step": point.step}

    curves = {}
    for key in sorted(run.curves, key=by_importance):
        curve, direction = run.curves[key], direction_of(run, key)
        curves[key] = {
            "points": curve.points,
            "last": described(curve.last),
            "best": described(curve.best(direction)),
            "mode": direction,
        }
    return curves


def _provenance(run: Overview) -> list[dict[str, Any]]:
    """Return what made each attempt that recorded it, with the attempt's number, from 1."""
    folder, facts = RunFolder(run.path), []
    for number, attempt in enumerate(run.attempts, 1):
        chunks = read_chunks(folder, Position(attempt.number), scalars=False) if attempt.has_provenance else ()
        record = next((line for chunk in chunks for line in chunk.lines if type(line) is Provenance), None)
        if record is not None:
            facts.append(whole_provenance(folder, attempt.id, record) | {"attempt": number})
    return facts


def _attempts(run: Overview) -> list[dict[str, Any]]:
    """Return how each attempt has ended."""
    described = []
    for number, attempt in enumerate(run.attempts, 1):
        status = run.status_of(attempt)
        end_time = attempt.end.time if attempt.end else attempt.last_time
        described.append(
            {
                "attempt": number,
                "trains": attempt.trains,
                "status": status,
                "status_is_guess": attempt.end is not None and attempt.end.guessed,
                "was_closed": attempt.end is not None,
                "start_time": attempt.start_time,
                "end_time": None if status == "running" else end_time,
                "error": _error(whole_failure(RunFolder(run.path), attempt.id, attempt.failure)),
            }
        )
    return described


def _error(error: Failure | None) -> dict[str, str] | None:
    return None if error is None else {"type": error.type, "message": error.message, "traceback": error.traceback}


def _describe(run: Overview, folder: RunFolder) -> dict[str, Any]:
    return {
        "path": named(run.path),
        "id": run.id,
        "name": run.name,
        "project": run.project,
        "group": run.group,
        "tags": run.tags,
        "notes": run.notes,
        "parent": run.parent and {"id": run.parent.id, "name": run.parent.name, "step": run.parent.step},
        "status": run.status,
        "status_is_guess": run.status_is_guess,
        "diverged": bool(run.diverged),
        "step": run.step,
        "start_times": run.start_times,
        "end_time": run.end_time,
        "error": _error(whole_failure(folder, run.training.id, run.error)),
        "attempts": _attempts(run),
        "provenance": _provenance(run),
        "params": run.params,
        "summary": {key: value if math.isfinite(value) else str(value) for key, value in run.summary.items()},
        "goal": run.goal and {"key": run.goal.key, "mode": run.goal.mode, "source": run.goal.source or "set_goal"},
        "metrics": _curves(run),
        "curves": len(run.curves),
        "points": sum(curve.points for curve in run.curves.values()),
        "lost_points": run.lost_points,
        "damaged_lines": run.damaged_lines,
        "pruned": [asdict(note) for note in read_pruned(folder)],
        "trackers": trackers_of(folder, run.status),
    }


def _print_console(folder: RunFolder) -> None:
    text = console_of(folder)
    if not text:
        tell("there is no output: the run printed none, had console=False, or is another user's or a copy made by git")
        return
    print_lines("\t".join(map(printable, line.split("\t"))) for line in text.split("\n")[:-1])


def _print_diff(run: Overview, attempt: int) -> None:
    attempts = {facts["attempt"]: facts for facts in _provenance(run)}
    if not attempts:
        raise ValueError(f"{named(run.path)} has no provenance")
    facts = attempts.get(max(attempts) if attempt == -1 else attempt)
    if facts is None:
        raise ValueError(f"--diff takes an attempt that has provenance: {', '.join(map(str, attempts))}")
    diff = facts.get("diff")
    if not isinstance(diff, str):
        missing = facts["missing"] if isinstance(facts.get("missing"), list) else []
        reason = f"it lacks {'; '.join(map(str, missing))}" if missing else "git was not asked, or found no repository"
        raise ValueError(f"that attempt has no diff: {reason}")
    if not diff:
        tell("that attempt had no uncommitted edits")
    elif diff.startswith("#"):
        tell("some files are left out of the diff; the comments at its top say which")
    if sys.stdout.isatty():
        print("\n".join(printable(line.expandtabs()) for line in diff.split("\n")), end="")
    else:  # A patch must keep every byte.
        sys.stdout.flush()
        sys.stdout.buffer.write(diff.encode())
        sys.stdout.buffer.flush()
