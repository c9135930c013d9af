"""Which checkpoints a handler has, and which of them a new one replaces."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from trackhub.checkpoints.folders import Folder


class Item(NamedTuple):
    """A kept checkpoint. Its priority is its score, or without scores its step."""

    priority: float
    filename: str


class Admission(NamedTuple):
    """A checkpoint that is to be saved, and the kept ones with it in its place and none dropped yet."""

    new: Item
    ranked: list[Item]


def find_in(folder: Folder, names: re.Pattern[str], scored: bool, remembered: Iterable[Item]) -> list[Item]:
    """Return the whole checkpoints of one handler, from worst to best, or without scores from oldest to newest."""
    # A file's own note is exact. Another writer's file has only a restored list, or else its name, to go by.
    field = "score" if scored else "global_step"
    priorities = {match.string: float(match.groupdict().get(field, -math.inf)) for match in folder.find(names)}
    priorities.update({item.filename: item.priority for item in remembered})
    ranked = []
    for filename, priority in priorities.items():
        note = folder.note(filename)
        if note is None or note.get("scored", scored) != scored:
            continue
        item = Item(note.get("priority", priority), filename)
        if math.isnan(item.priority):
            continue
        number = note.get("number", 0)
        rank = (item.priority, number) if scored else (number, item.priority)
        ranked.append((rank, item))
    return [item for _, item in sorted(ranked)]


def last_number(folder: Folder, names: re.Pattern[str]) -> int:
    """Return a number that no earlier save under these names is above."""
    notes = [folder.note(match.string) or {} for match in folder.find(names)]
    return max([folder.least_number, *(int(note.get("number", 0)) for note in notes)])


def admit_by_score(kept: list[Item], new: Item, n_saved: int | None, ties_win: bool) -> list[Item] | None:
    """Return the list with the new checkpoint in its place and none dropped yet; None if it is not good enough."""
    would_overwrite_better = any(item.filename == new.filename and item.priority > new.priority for item in kept)
    if would_overwrite_better:
        return None
    if n_saved is not None and len(kept) >= n_saved:
        worst_kept = kept[-n_saved].priority
        if new.priority < worst_kept or (new.priority == worst_kept and not ties_win):
            return None
    others = [item for item in kept if item.filename != new.filename]
    return sorted([*others, new], key=lambda item: item.priority)


def admit_by_step(kept: list[Item], new: Item) -> list[Item]:
    """Return the list with the new checkpoint last. Later steps are another run's, and stay only on disk."""
    earlier = [item for item in kept if item.filename != new.filename and item.priority <= new.priority]
    return [*earlier, new]
