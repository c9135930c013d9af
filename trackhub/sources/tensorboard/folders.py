"""Which event files make up one run. Keras and torch spread a run over folders, and a folder may hold several."""

import math
import os
import re
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from trackhub.sources.trainings import Beginning, note_steps, starts_over
from trackhub.support.framing.tensorboard import EventFile

KERAS_FOLDERS = ("train", "validation")
OWN_FILE = ".trackhub-"
EVENTS_TO_JUDGE_BY = 3_000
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


class _Head(NamedTuple):
    """What a file's first events show. `steps` is None if they cannot be read: `read` will say why."""

    size: int
    began_at: float
    first_point_at: float
    last_point_at: float
    steps: Beginning | None


class RunFolders:
    """Groups files into runs. It remembers what it had to read for that, since `--follow` asks every second."""

    def __init__(self) -> None:
        self._heads: dict[Path, _Head] = {}

    def trainings_among(self, parts: list[Part]) -> list[list[Part]]:
        """Return the parts of each training in a run's folders, in order. Those that trackhub wrote come last."""
        own = [part for part in parts if OWN_FILE in part.path.name]
        others = [part for part in parts if part not in own]
        if not own and len({part.series for part in others}) == len(others):
            return [others]
        trainings: list[list[Part]] = []
        earlier: Beginning = {}
        logged_until = 0.0
        for process in self._processes_among(others):
            heads = {part: self._head_of(part.path) for part in process}
            if own and [head.steps for part, head in heads.items() if not part.series] == [{}]:
                continue  # It is what the drop-in writes itself, beside the files that trackhub delivers.
            steps = {
                part.key_for(tag): each for part, head in heads.items() for tag, each in (head.steps or {}).items()
            }
            is_another_rank = min(head.first_point_at for head in heads.values()) < logged_until
            if not trainings or (starts_over(earlier, steps) and not is_another_rank):
                trainings.append([])
                earlier = {}
            trainings[-1] += process
            earlier = steps | {key: each for key, each in earlier.items() if len(each) > 1 or key not in steps}
            logged_until = max(head.last_point_at for head in heads.values())
        return [[part for part in parts if part in training] for training in (*trainings, own) if training]

    def _processes_among(self, parts: list[Part]) -> list[list[Part]]:
        """A process begins one file in each series, so a second file there is the next process's."""
        processes: list[list[Part]] = []
        for part in sorted(parts, key=lambda part: self._head_of(part.path).began_at):
            if not processes or part.series in [other.series for other in processes[-1]]:
                processes.append([])
            processes[-1].append(part)
        return processes

    def _head_of(self, path: Path) -> _Head:
        known = self._heads.get(path)
        if known is None or (known.size >= 0 and known.size != os.path.getsize(path)):
            known = self._heads[path] = _read_head(path)
        return known

    def runs_among(self, files: EventFiles) -> dict[Path, list[Part]]:
        """Return the parts of each run, by the run's own folder."""
        runs: dict[Path, list[Part]] = {}
        for folder, paths in files.items():
            prefix = _prefix_in_parent(folder, files)
            is_from_add_scalars = False
            if not prefix and _may_be_from_add_scalars(folder, files):
                steps = (self._head_of(path).steps for path in paths)
                tags = next(filter(None, ([""] if each is None else list(each) for each in steps)), None)
                if not tags:  # It holds nothing yet, so it can wait until it shows what it is.
                    continue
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
    return "_" in folder.name and not _writers_of(files[folder]).isdisjoint(_writers_of(files.get(folder.parent, [])))


def _writers_of(paths: list[Path]) -> set[str]:
    return {writer for path in paths for writer in _HOST_AND_PROCESS.findall(path.name)}


def _add_scalars_key(folder: Path, tag: str) -> str | None:
    """`add_scalars("Loss", {"val": x})` writes the tag `Loss` in `Loss_val`. Return `Loss/val` for that, else None."""
    beginning = tag.replace("/", "_") + "_"
    if not tag or not folder.name.startswith(beginning):
        return None
    return f"{tag}/{folder.name.removeprefix(beginning)}"


def _read_head(path: Path) -> _Head:
    """Read a file's first events. The size is -1 once more of them would show nothing new."""
    size = os.path.getsize(path)
    with suppress(Exception):
        from tensorboard.compat.proto.event_pb2 import Event

        file, count, times, point_times = EventFile(path, 0), 0, [], []
        steps: Beginning = {}
        for data in islice(chain.from_iterable(file.batches()), EVENTS_TO_JUDGE_BY):
            event, count = Event.FromString(data), count + 1
            tags = [value.tag for value in event.summary.value if not value.tag.startswith("_hparams_/")]
            note_steps(steps, tags, event.step)
            times.append(event.wall_time)
            point_times += [event.wall_time] if tags else []
        if steps or file.trouble != "damaged":
            span = min(point_times, default=math.inf), max(point_times, default=0.0)
            return _Head(-1 if count == EVENTS_TO_JUDGE_BY else size, times[0] if times else math.inf, *span, steps)
    return _Head(size, math.inf, math.inf, 0.0, None)
