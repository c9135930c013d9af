"""What the subcommands share: finding runs, and printing."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from trackhub.analysis.runs import folders_at
from trackhub.delivery.backlog import read_backlogs
from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import read_labels
from trackhub.journal.records import Status
from trackhub.settings import read_settings


def runs_at(paths: Iterable[str]) -> list[RunFolder]:
    """Return the runs at or below these paths, each once; with no paths, in the root. A path with none is a mistake."""
    return folders_at(list(paths) or read_settings().root.value, with_inner=True)


def trackers_of(folder: RunFolder, status: Status) -> list[dict[str, Any]]:
    """Return what each of a run's trackers has yet to get."""
    manifest = folder.read_manifest()
    return [backlog._asdict() for backlog in read_backlogs(folder, manifest, read_labels(folder, manifest), status)]


def print_lines(lines: Iterable[str]) -> None:
    """Print lines at once, also into a pipe."""
    print("\n".join(lines), flush=True)


def print_json(value: object) -> None:
    """Print a value as JSON, in ASCII."""
    print(json.dumps(value, indent=2, default=str))


def status_text(status: str, is_guess: bool = False, has_diverged: bool = False) -> str:
    """Return a run's status in words."""
    text = f"{status} (a guess)" if is_guess else status
    return f"{text}, diverged" if has_diverged else text


def artifact_text(key: str, step: int | None, size: int) -> str:
    """Return in words which version of an artifact it is, and its size."""
    at_step = "" if step is None else f" of step {step}"
    return f"{key}{at_step} ({size:,} bytes)"


def delivery_text(tracker: Mapping[str, Any]) -> str:
    """Return in words what a tracker has yet to get."""
    missing = []
    if tracker["points"]:
        missing.append(f"{tracker['points']:,} points to send")
    elif tracker["owes_status"]:
        missing.append("the status to send")
    elif tracker["owes_labels"]:
        missing.append("the labels to send")
    if tracker["rejected"]:
        missing.append(f"{tracker['rejected']:,} rejected")
    if tracker["unsupported"]:
        missing.append(f"{tracker['unsupported']:,} that it has no form for")
    return f"{tracker['target']}: {', '.join(missing) or 'up to date'}"
