"""What the page says of a run besides its points: its labels, final values, provenance and error."""

import json
import os
from collections import Counter
from typing import Any

from trackhub.analysis.runs import clipped
from trackhub.journal.folder import RunFolder
from trackhub.journal.private import whole_failure
from trackhub.provenance.machine import main_packages
from trackhub.report.content import valid_unicode
from trackhub.runs import Run
from trackhub.runs.overview import Attempt, Overview
from trackhub.support.urls import named

LONGEST_FACT = 2000
LONGEST_TRACEBACK = 20_000
_GUESTS = {"child": "child process(es)", "rank": "other rank(s)", "job": "joined job(s)"}
_PRIVATE_FACTS = {
    "Command": "command",
    "Directory": "directory",
    "Host": "host",
    "Platform": "platform",
    "GPUs": "gpus",
    "CUDA": "cuda",
    "Job": "job",
}


def describe_about(number: int, run: Run, overview: Overview, private: bool) -> dict[str, Any]:
    """Return the facts of a run and its attempts. Pages get passed on, so paths and hosts need `private`."""
    made = run.provenance[-1] if run.provenance else {}
    git = _git_of(made)
    commits = dict.fromkeys(filter(None, map(_commit_of, run.provenance)))
    attempts = overview.attempts if len(overview.attempts) > 1 else []
    packages = made["packages"] if isinstance(made.get("packages"), list) else []
    error = run.error if private else run.error and run.error._shared()
    facts = {
        "Folder": valid_unicode(named(run.path)) if private else None,
        "Project": run.project,
        "Group": run.group,
        "Tags": run.tags,
        "Notes": run.notes,
        "Parent": run.parent and f"{run.parent.name}, after step {run.parent.step:,}",
        "Guests": _guests_of(overview),
        "Commit": "\nthen ".join(commits),
        "Branch": git.get("branch"),
        "Script": os.path.basename(_text(made.get("script") or "")),
        "Python": made.get("python"),
        "Packages": main_packages(map(str, packages)),
        **{title: made.get(name) for title, name in _PRIVATE_FACTS.items() if private},
        "Error": error and f"{error.type}: {error.message}",
    }
    return {
        "run": number,
        "attempts": [_describe_attempt(attempt, overview, private) for attempt in attempts],
        "facts": [(name, clipped(_text(fact), LONGEST_FACT)) for name, fact in facts.items() if fact],
        "traceback": clipped(run.error.traceback, LONGEST_TRACEBACK) if run.error and private else None,
        # As text, since JSON has no NaN or infinity.
        "summary": [(key, json.dumps(value)) for key, value in run.summary.items()],
    }


def _guests_of(run: Overview) -> list[str]:
    """Return how many other writers have logged to the run, by their role."""
    roles = Counter(log.split(".")[-2] for log in run.guests)
    return [f"{roles[role]:,} {noun}" for role, noun in _GUESTS.items() if role in roles]


def _git_of(made: dict[str, Any]) -> dict[str, Any]:
    return made["git"] if isinstance(made.get("git"), dict) else {}


def _commit_of(made: dict[str, Any]) -> str | None:
    git = _git_of(made)
    return git.get("commit") and f"{git['commit']}{', with uncommitted changes' if git.get('dirty') else ''}"


def _describe_attempt(attempt: Attempt, run: Overview, private: bool) -> dict[str, Any]:
    error = attempt.failure and attempt.failure._shared()
    if private:
        error = whole_failure(RunFolder(run.folder), attempt.id, attempt.failure)
    is_earlier = attempt.number != run.training.number  # The run's own traceback is shown with its facts.
    return {
        "status": run.status_of(attempt),
        "started": attempt.start_time,
        "step": attempt.step,
        "error": error and clipped(f"{error.type}: {error.message}", LONGEST_FACT),
        "traceback": clipped(error.traceback, LONGEST_TRACEBACK) if error and private and is_earlier else None,
    }


def _text(fact: object) -> str:
    if isinstance(fact, dict):
        return ", ".join(f"{name} {_text(part)}" for name, part in fact.items() if part is not None)
    return ", ".join(map(_text, fact)) if isinstance(fact, list) else str(fact)
