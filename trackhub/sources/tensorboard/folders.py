"""Which folders of event files make up one run. Keras and torch both spread a run over several."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trackhub.sources.tensorboard.framing import EventFile

KERAS_FOLDERS = ("train", "validation")
OWN_FILE = ".trackhub-"
_NAMED_BY_TIME = re.compile(r"[0-9]{9,}\.[0-9]+")
_HOST_AND_PROCESS = re.compile(r"tfevents\.[0-9]+\.(.+?\.[0-9]+)\.[0-9]+")

EventFiles = dict[Path, list[Path]]
"""The event files in each folder."""


class Part(NamedTuple):
    """An event file of a run, and what goes before and after its tags."""

    path: Path
    prefix: str = ""
    suffix: str = ""

    def key_for(self, tag: str) -> str:
        """Return the run's key for a tag in this file."""
        return f"{self.prefix}{tag}{self.suffix}"

    @property
    def series(self) -> str:
        """What the files have in common that follow one another, as a run's attempts."""
        return self.path.parent.name if self.suffix else self.prefix


class RunFolders:
    """Groups folders into runs. It remembers what it had to read for that, since `--follow` asks every second."""

    def __init__(self) -> None:
        self._first_tags: dict[Path, str] = {}

    def runs_among(self, files: EventFiles) -> dict[Path, list[Part]]:
        """Return the parts of each run, by the run's own folder."""
        runs: dict[Path, list[Part]] = {}
        for folder, paths in files.items():
            prefix = _prefix_in_parent(folder, files)
            suffix = ""
            if not prefix and _may_be_from_add_scalars(folder, files):
                tag = self._first_tag(folder, paths)
                if tag is None:  # It holds nothing yet, so it can wait until it shows what it is.
                    continue
                suffix = _suffix_in_parent(folder, tag)
            home = folder.parent if prefix or suffix else folder
            runs.setdefault(home, []).extend(Part(path, prefix, suffix) for path in paths)
        return runs

    def _first_tag(self, folder: Path, paths: list[Path]) -> str | None:
        if folder not in self._first_tags:
            tag = _read_first_tag(paths)
            if tag is not None:
                self._first_tags[folder] = tag
        return self._first_tags.get(folder)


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


def _suffix_in_parent(folder: Path, tag: str) -> str:
    """`add_scalars("Loss", {"val": x})` writes the tag `Loss` in `Loss_val`. Return "/val" for that, or else ""."""
    beginning = tag.replace("/", "_") + "_"
    return "/" + folder.name.removeprefix(beginning) if tag and folder.name.startswith(beginning) else ""


def _read_first_tag(paths: list[Path]) -> str | None:
    """Return None if there is no tag yet, and "" if the files cannot be read: `read` will say why."""
    with suppress(Exception):
        from tensorboard.compat.proto.event_pb2 import Event

        for path in paths:
            file = EventFile(path, 0)
            for events in file.batches():
                for event in map(Event.FromString, events):
                    if event.summary.value:
                        return str(event.summary.value[0].tag)
            if file.trouble == "damaged":
                return ""
        return None
    return ""
