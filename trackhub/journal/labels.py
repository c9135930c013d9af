"""A run's labels, which anyone may change at any time.

Each change is a numbered file of its own in `labels/`. So changes need no lock, lose no other change, and are no
attempt of the run.
"""

import time
import uuid
from collections.abc import Iterable

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import Manifest, RunFolder, write_json
from trackhub.journal.records import Labels, Seconds
from trackhub.support.notices import WarnOnce

_TEXT_LABELS = ("name", "project", "group", "notes")
_warn = WarnOnce()


class LabelChange(msgspec.Struct, omit_defaults=True):
    """What to change. None leaves a label as it is, and an empty string removes it."""

    name: str | None = None
    project: str | None = None
    group: str | None = None
    notes: str | None = None
    add_tags: list[str] = []
    remove_tags: list[str] = []
    time: Seconds = 0.0
    by_logger: bool = False


def first_labels(manifest: Manifest) -> Labels:
    """Return the labels of a run that nobody has labelled."""
    return Labels(manifest.created, manifest.name)


def read_labels(folder: RunFolder, manifest: Manifest, *, only_by_loggers: bool = False) -> Labels:
    """Return the labels as they stand. A damaged change costs only itself, and warns."""
    labels = first_labels(manifest)
    for name in folder.names_in("labels", ".json"):
        try:
            change = msgspec.json.decode(folder.read_bytes("labels", name), type=LabelChange)
        except UNREADABLE as error:
            path = folder.path / "labels" / name
            _warn(f"skipped the damaged label change {path}: {error}", path)
            continue
        if change.by_logger or not only_by_loggers:
            labels = _changed(labels, change)
    return labels


def change_labels(folder: RunFolder, change: LabelChange) -> Labels:
    """Store a change, unless it changes nothing, and return the labels after it."""
    manifest = folder.read_manifest()
    before = read_labels(folder, manifest)
    if change.by_logger:
        change = _news_in(change, read_labels(folder, manifest, only_by_loggers=True))
    if _changed(before, msgspec.structs.replace(change, time=before.time)) == before:
        return before
    change = msgspec.structs.replace(change, time=time.time())
    number = len(folder.names_in("labels", ".json")) + 1
    folder.inside("labels").mkdir(exist_ok=True)
    write_json(folder.inside("labels", f"{number:06d}-{uuid.uuid4().hex[:8]}.json"), change)
    return _changed(before, change)


def _news_in(change: LabelChange, given: Labels) -> LabelChange:
    """Leave out what a logger has given before, so that a resumed script does not undo a change made by hand."""
    repeated = [label for label in _TEXT_LABELS if getattr(change, label) == getattr(given, label)]
    new_tags = _without(change.add_tags, given.tags)
    return msgspec.structs.replace(change, add_tags=new_tags, **dict.fromkeys(repeated))


def _changed(labels: Labels, change: LabelChange) -> Labels:
    return Labels(
        time=change.time,
        name=change.name or labels.name,
        project=_changed_text(labels.project, change.project),
        group=_changed_text(labels.group, change.group),
        tags=_without([*labels.tags, *change.add_tags], change.remove_tags),
        notes=_changed_text(labels.notes, change.notes),
    )


def _changed_text(old: str | None, new: str | None) -> str | None:
    return old if new is None else new or None


def _without(tags: Iterable[str], removed: list[str]) -> list[str]:
    return [tag for tag in dict.fromkeys(tags) if tag not in removed]
