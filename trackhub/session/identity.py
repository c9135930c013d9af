"""Which run a logger records: its labels, and whether it may continue the one in its folder."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, Literal

from trackhub.capture.limits import MAX_TEXT_LENGTH, check_key, storable_text
from trackhub.journal.history import History
from trackhub.journal.labels import LabelChange
from trackhub.journal.records import Labels
from trackhub.journal.writer import JournalWriter
from trackhub.support.notices import tell, warn
from trackhub.support.secrets import Masker

IfExists = Literal["continue", "append", "error"]
Tags = Iterable[str] | str | None

MAX_TAGS = 1_000
CHANGES_SHOWN = 3
_CHANGES_IN_A_RESUME = re.compile(
    r"(?<![a-z])(epoch|step|iter|iteration|resume|ckpt|checkpoint|time|timestamp|date|dir|path|folder|worker|device|gpu"
    r"|rank|host|hostname|port|job|log|logging|logdir|eval)s?(?![a-z])",
    re.IGNORECASE,
)
"""Params that a job which is resumed or extended may well have changed."""


def label_change(
    name: str | None = None,
    project: str | None = None,
    group: str | None = None,
    notes: str | None = None,
    tags: Tags = None,
    untag: Tags = None,
) -> LabelChange:
    """Check and mask labels that a user has given. Tags in one string are parted by commas."""
    masker = Masker()

    def checked(label: str, text: str | None) -> str | None:
        if text is None:
            return None
        if not isinstance(text, str):
            raise TypeError(f"{label} must be a string, not {type(text).__name__}")
        if label == "notes" and len(text) <= MAX_TEXT_LENGTH:
            return masker.text(storable_text(text))
        if not text and label != "name":
            return text
        try:
            return masker.text(check_key(text))
        except ValueError as error:
            raise ValueError(f"{label} cannot be stored: {error}") from None

    def checked_tags(given: Tags) -> list[str]:
        return [tag for tag in (checked("a tag", tag) for tag in _tag_list(given)) if tag]

    return LabelChange(
        checked("name", name),
        checked("project", project),
        checked("group", group),
        checked("notes", notes),
        checked_tags(tags),
        checked_tags(untag),
    )


def announce(writer: JournalWriter) -> None:
    """Print where the run is recorded, and whether it is a new one."""
    path = writer.folder.path
    shown = str(path)
    with suppress(OSError):  # The working directory may be gone.
        shown = shown.removeprefix(os.getcwd() + os.sep)
    if writer.earlier_status is None:
        tell(f"recording a new run in {shown}")
    else:
        verb = "had" if writer.earlier_status in ("finished", "failed") else "was"
        tell(f"continuing the run {writer.labels.name!r} in {shown}, which {verb} {writer.earlier_status}")


def warn_if_another_run(
    writer: JournalWriter, before: Labels, history: History, params: Mapping[str, Any], script: str | None
) -> None:
    """Warn if the run that is being continued was given another name, project, script or settings."""
    pairs: dict[str, tuple[Any, Any]] = {
        "name": (before.name, writer.labels.name),
        "project": (before.project, writer.labels.project),
        "script": (_file_name(history.provenance.get("script")), _file_name(script)),
    }
    for key in sorted(params.keys() & history.params.keys()):
        if not _CHANGES_IN_A_RESUME.search(key):
            pairs[f"param {key}"] = history.params[key], params[key]
    changes = [f"{what} {old!r} is now {new!r}" for what, (old, new) in pairs.items() if _differ(old, new)]
    if changes:
        warn(
            f"{writer.folder.path} holds what looks like another run: {'; '.join(changes[:CHANGES_SHOWN])}. It is "
            "continued. For a run of its own, choose another run_dir; if this is meant, pass if_exists='continue'."
        )


def _tag_list(tags: Tags) -> list[str]:
    if tags is None:
        return []
    if isinstance(tags, str):
        tags = [tag.strip() for tag in tags.split(",")]
    if isinstance(tags, Mapping) or not isinstance(tags, Iterable):
        raise TypeError(f"tags must be a list of strings, not {type(tags).__name__}")
    listed = list(islice(tags, MAX_TAGS + 1))
    if len(listed) > MAX_TAGS:
        raise ValueError(f"there are more tags than the limit of {MAX_TAGS:,}")
    return listed


def _file_name(path: object) -> str | None:
    return os.path.basename(path) if isinstance(path, str) else None


def _differ(old: object, new: object) -> bool:
    return old is not None and new is not None and old != new
