"""Which checkpoints a handler has, and which of them a new one replaces."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

from trackhub.checkpoints.savers import find_files, read_note

_OPEN_FIELDS = {"global_step": r" *-?\d+", "score": r" *-?(?:\d+(?:\.\d+)?|inf)", "name": ".+"}


class Item(NamedTuple):
    """A kept checkpoint. Its priority is its score, or without scores its step."""

    priority: float
    filename: str


def names_matching(pattern: str, known: Mapping[str, Any]) -> re.Pattern[str]:
    """The names that a file name pattern gives. The fields that are not known become groups."""
    parts, seen = [], set()
    for literal, field, spec, _ in Formatter().parse(pattern):
        parts.append(re.escape(literal))
        if field is None:
            continue
        if field in known:
            parts.append(re.escape(format(known[field], spec or "")))
        elif field in _OPEN_FIELDS:
            parts.append(f"(?:{_OPEN_FIELDS[field]})" if field in seen else f"(?P<{field}>{_OPEN_FIELDS[field]})")
            seen.add(field)
        else:
            raise ValueError(f"filename_pattern has the field {field!r}; it may use {sorted({*known, *_OPEN_FIELDS})}")
    return re.compile("".join(parts))


def find_on_disk(folder: Path, names: re.Pattern[str], scored: bool, remembered: Iterable[Item]) -> list[Item]:
    """The whole checkpoints of one handler, from worst to best, or without scores from oldest to newest."""
    field = "score" if scored else "global_step"
    # A file's own note is exact. Another writer's file has only its name, or a restored list, to go by.
    priorities = {match.string: float(match.groupdict().get(field, -math.inf)) for match in find_files(folder, names)}
    priorities.update({item.filename: item.priority for item in remembered})
    ranked = []
    for filename, priority in priorities.items():
        note = read_note(folder / filename)
        if note is None or note.get("scored", scored) != scored:
            continue
        item, written = Item(note.get("priority", priority), filename), note.get("at", 0.0)
        if not math.isnan(item.priority):
            ranked.append(((item.priority, written) if scored else (written, item.priority), item))
    return [item for _, item in sorted(ranked)]


def admit_by_score(kept: list[Item], new: Item, n_saved: int | None, ties_win: bool) -> list[Item] | None:
    """The list with the new checkpoint in its place and none dropped yet; None if it is not good enough."""
    if any(item.filename == new.filename and item.priority > new.priority for item in kept):
        return None
    if n_saved is not None and len(kept) >= n_saved:
        bar = kept[-n_saved].priority
        if new.priority < bar or (new.priority == bar and not ties_win):
            return None
    return sorted([*(item for item in kept if item.filename != new.filename), new], key=lambda item: item.priority)


def admit_by_step(kept: list[Item], new: Item) -> list[Item]:
    """The list with the new checkpoint last. Later steps are another run's work: they leave the list, not the disk."""
    return [*(item for item in kept if item.filename != new.filename and item.priority <= new.priority), new]
