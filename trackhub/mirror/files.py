"""The files of a run's copy on this machine, as far as they are mirrored."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trackhub.journal.folder import MOVE_NOTE, PLACE_NOTE, PRUNED_SUFFIX, RunFolder, segment_name
from trackhub.journal.lock import is_locked
from trackhub.journal.moving import runs_set_aside
from trackhub.mirror.pieces import WRITER_LOCK, is_segment

LONGEST_FIRST_LINE = 1000
LOCAL_SUFFIX = ".local"
"""A cursor that has a file with this suffix beside it is for a tracker whose files are in the run folder."""
MOVE_WAIT = 5.0


class LocalLog(NamedTuple):
    """A log's file."""

    run: str
    name: str
    path: Path
    size: int


class Files(NamedTuple):
    """The logs and the small files in a copy's folders. The keys are those of an index."""

    runs: dict[str, str]
    logs: dict[str, LocalLog]
    notes: dict[tuple[str, str], str]
    locks: list[str]

    @property
    def layout(self) -> object:
        return self.runs, {key: log.path for key, log in self.logs.items()}


def key_of(name: str, beginning: bytes) -> str:
    """Return a log's key in an index. It is empty for a segment that has yet to get its first line."""
    if not is_segment(name):
        return name
    line, end, _ = beginning.partition(b"\n")
    return (line + end).decode("latin-1") if end else ""


def folder_of(home: Path, suffix: str) -> RunFolder:
    """Return the copy's first folder, or one that was set aside from it."""
    return RunFolder(f"{home}{suffix}")


def read_files(home: Path, *, with_pruned: bool = False) -> Files:
    """Return what a copy holds, at a moment when its owner is not setting a run aside."""
    deadline = time.monotonic() + MOVE_WAIT
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            files = _read(home, with_pruned)
            if WRITER_LOCK not in files.locks:
                return files
            if "" in files.runs and not (home / MOVE_NOTE).exists() and files.layout == _read(home, False).layout:
                return files
        time.sleep(0.05)
    raise TimeoutError(f"the run in {home} is being moved")


def _read(home: Path, with_pruned: bool) -> Files:
    files = Files({}, {}, {}, [])
    for folder in (RunFolder(home), *runs_set_aside(RunFolder(home))) if home.exists() else ():
        suffix = folder.path.name.removeprefix(home.name)
        cursors = _mirrored_cursors(folder)
        locks = ["writer.lock", *(f"{cursor.removesuffix('.json')}.lock" for cursor in cursors)]
        files.locks.extend(f"{suffix}/{lock}" for lock in locks if is_locked(folder.inside(lock)))
        if not folder.is_run():
            continue
        run = files.runs[suffix] = folder.read_manifest().id
        notes = [
            "run.json",
            "import.json",
            *cursors,
            *(f"labels/{name}" for name in folder.names_in("labels", ".json")),
        ]
        if with_pruned:  # There may be millions of blobs to look through.
            notes += [f"blobs/{name}" for name in folder.names_in("blobs", PRUNED_SUFFIX)]
        for name in notes if suffix else [*notes, PLACE_NOTE]:
            with suppress(FileNotFoundError):
                files.notes["" if name == PLACE_NOTE else run, name] = folder.read_bytes(name).decode(errors="replace")
        _add_logs(files, folder, run, is_set_aside=bool(suffix))
    return files


def _mirrored_cursors(folder: RunFolder) -> list[str]:
    names = folder.names_in("delivery")
    cursors = (name for name in names if name.endswith(".json"))
    return [f"delivery/{name}" for name in cursors if name.removesuffix(".json") + LOCAL_SUFFIX not in names]


def _add_logs(files: Files, folder: RunFolder, run: str, *, is_set_aside: bool) -> None:
    for log, size in folder.guest_logs().items():
        files.logs[log.name] = LocalLog(run, log.name, folder.inside(log.name), size)
    for name in map(segment_name, folder.segments()):
        path = folder.inside(name)
        with path.open("rb", buffering=0) as file:
            key, size = key_of(name, file.read(LONGEST_FIRST_LINE)), file.seek(0, os.SEEK_END)
        if key:
            files.logs[key] = LocalLog(run, name, path, size)
        elif is_set_aside:  # It keeps its number from being used again.
            files.notes[run, name] = ""
