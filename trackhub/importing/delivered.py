"""Which of a tracker's runs are trackhub's own copies of a run folder that is still there."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from trackhub.delivery.successors import id_on_tracker
from trackhub.journal.folder import RunFolder, find_runs
from trackhub.journal.moving import runs_set_aside
from trackhub.journal.whereabouts import noted_attempts

SHORT_ID_LENGTH = 8
SUCCESSORS = 32


class RunsAtHand:
    """The run folders in some places, and those that this user has recorded anywhere. Each is looked for once."""

    def __init__(self, places: Iterable[Path]) -> None:
        self._places = list(places)

    def __contains__(self, origin: str) -> bool:
        """Whether one has this id on a tracker. The drop-in's id for W&B is its folder's name."""
        if origin in self._nearby:
            return True
        folders = map(RunFolder, self._noted.get(origin[:SHORT_ID_LENGTH], []) + self._noted.get(origin, []))
        return any(origin in _ids_of(each) for folder in folders for each in (folder, *runs_set_aside(folder)))

    @cached_property
    def _nearby(self) -> set[str]:
        return {known for place in self._places for folder in find_runs(place) for known in _ids_of(folder)}

    @cached_property
    def _noted(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {}
        for attempt_id, path in noted_attempts():
            for name in (attempt_id[:SHORT_ID_LENGTH], os.path.basename(path)):
                paths.setdefault(name, []).append(path)
        return paths


def _ids_of(folder: RunFolder) -> set[str]:
    with suppress(OSError, ValueError):
        run_id = folder.read_manifest().id
        ids = {id_on_tracker(run_id, generation) for generation in range(SUCCESSORS)}
        return ids | {known[:SHORT_ID_LENGTH] for known in ids} | {folder.path.name}
    return set()
