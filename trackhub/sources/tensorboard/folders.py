"""Which folders of event files make up one run. Keras and torch both spread a run over several."""

import re
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from trackhub.support.framing.tensorboard import EventFile

KERAS_FOLDERS = ("train", "validation")
OWN_FILE = ".trackhub-"
EVENTS_TO_JUDGE_BY = 1_000
_NAMED_BY_TIME = re.compile(r"[0-9]{9,}\.[0-9]+")
_HOST_AND_PROCESS = re.compile(r"tfevents\.[0-9]+\.(.+?\.[0-9]+)\.[0-9]+")

EventFiles = dict[Path, list[Path]]
"""The event files in each folder."""


class Part(NamedTuple):
    """An event file of a run, and how its tags become the run's keys."""

    path: Path
    prefix: str = ""
    is_from_add_scalars: bool = False

    def key_for(self, tag: str) -> str:
        """Return the run's key for a tag in this file."""
        if not self.is_from_add_scalars:
            return self.prefix + tag
        folder = self.path.parent
        return _add_scalars_key(folder, tag) or f"{folder.name}/{tag}"

    @property
    def series(self) -> str:
        """What the files have in common that follow one another, as a run's attempts."""
        return self.path.parent.name if self.is_from_add_scalars else self.prefix


class RunFolders:
    """Groups folders into runs. It remembers what it had to read for that, since `--follow` asks every second."""

    def __init__(self) -> None:
        self._first_tags: dict[Path, set[str]] = {}

    def runs_among(self, files: EventFiles) -> dict[Path, list[Part]]:
        """Return the parts of each run, by the run's own folder."""
        runs: dict[Path, list[Part]] = {}
        for folder, paths in files.items():
            prefix = _prefix_in_parent(folder, files)
            is_from_add_scalars = False
            if not prefix and _may_be_from_add_scalars(folder, files):
                tags = self._first_tags.get(folder) or _read_first_tags(paths)
                if not tags:  # It holds nothing yet, so it can wait until it shows what it is.
                    continue
                self._first_tags[folder] = tags
                is_from_add_scalars = all(_add_scalars_key(folder, tag) for tag in tags)
            home = folder.parent if prefix or is_from_add_scalars else folder
            runs.setdefault(home, []).extend(Part(path, prefix, is_from_add_scalars) for path in paths)
        return runs


def _prefix_in_parent(folder: Path, files: EventFiles) -> str:
    """Return the prefix of the tags in a folder of Keras or `add_hparams`, and "" for any other."""
    if folder.name in KERAS_FOLDERS and folder.parent not in files:
        is_keras = all(path.name.endswith(".v2") for path in files[folder])
        if is_keras or all(folder.parent / name in files for name in KERAS_FOLDERS):
            return f"{folder.name}/"
    if _NAMED_BY_TIME.fullmatch(folder.name) and folder.parent in files:
        trials = [other for other in files if other.parent == folder.parent and _NAMED_BY_TIME.fullmatch(other.name)]
        if len(trials) == 1:
            return "hparams/"
    return ""


def _may_be_from_add_scalars(folder: Path, files: EventFiles) -> bool:
    """Return whether the folder has a fitting name, and was written by a process that wrote its parent too."""
    parents_files = files.get(folder.parent, [])
    if "_" not in folder.name or any(OWN_FILE in path.name for path in parents_files):  # Those have the curves already.
        return False
    return not _writers_of(files[folder]).isdisjoint(_writers_of(parents_files))


def _writers_of(paths: list[Path]) -> set[str]:
    return {writer for path in paths for writer in _HOST_AND_PROCESS.findall(path.name)}


def _add_scalars_key(folder: Path, tag: str) -> str | None:
    """`add_scalars("Loss", {"val": x})` writes the tag `Loss` in `Loss_val`. Return `Loss/val` for that, else None."""
    beginning = tag.replace("/", "_") + "_"
    if not tag or not folder.name.startswith(beginning):
        return None
    return f"{tag}/{folder.name.removeprefix(beginning)}"


def _read_first_tags(paths: list[Path]) -> set[str]:
    """Return the tags of a folder's first events. It is "" if the files cannot be read: `read` will say why."""
    with suppress(Exception):
        from tensorboard.compat.proto.event_pb2 import Event

        for path in paths:
            file = EventFile(path, 0)
            events = map(Event.FromString, islice(chain.from_iterable(file.batches()), EVENTS_TO_JUDGE_BY))
            tags = {value.tag for event in events for value in event.summary.value}
            if tags or file.trouble == "damaged":
                return tags or {""}
        return set()
    return {""}
