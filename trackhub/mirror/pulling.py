"""Bringing a copy's folders in line with the bucket. Logs only get their sizes; `holes.py` fetches their bytes."""

import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from trackhub.journal.folder import CACHE_FOLDER, RunFolder
from trackhub.journal.moving import move_run
from trackhub.mirror.files import Files, folder_of
from trackhub.mirror.pieces import Log, Note, is_segment
from trackhub.mirror.remote import Tails
from trackhub.support.files import atomic_write

MIRRORED_PARTS = ("run.json", "import.json", "journal", "blobs", "labels", "delivery", CACHE_FOLDER)
_ATTEMPT = re.compile(r'"id":"([0-9a-f]{8})')


def move_runs(home: Path, here: dict[str, str], there: dict[str, str]) -> None:
    """Put each of a copy's runs into the folder that it has in the bucket."""
    suffixes = {run: suffix for suffix, run in there.items()}
    misplaced = {suffix: run for suffix, run in here.items() if suffixes.get(run, suffix) != suffix}
    for suffix, run in misplaced.items():
        move_run(folder_of(home, suffix), folder_of(home, f"~{run}~"))
    for run in misplaced.values():
        move_run(folder_of(home, f"~{run}~"), folder_of(home, suffixes[run]))
    for suffix in [*filter(None, misplaced), *(f"~{run}~" for run in misplaced.values())]:
        _remove_if_empty(folder_of(home, suffix).path)


def size_logs(folders: dict[str, RunFolder], logs: dict[str, Log], files: Files, tails: Tails, *, moves: bool) -> None:
    """Give each log its file and its size, and the lines that are at hand. With `moves`, also its place."""
    attempts = {found[1]: log.run for key, log in logs.items() if (found := _ATTEMPT.search(key))}
    attempts |= {found[1]: log.run for key, log in files.logs.items() if (found := _ATTEMPT.search(key)) and not moves}
    for key, log in logs.items():
        run = log.run if is_segment(log.name) else attempts.get(log.name.split("/")[1], log.run)
        local = files.logs.get(key)
        if is_segment(log.name) and run not in folders:
            continue
        path = local.path if local and not moves else folders.get(run, folders[""]).inside(log.name)
        if local and local.path == path and local.size >= log.size:
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if local:
            local.path.replace(path)
        elif moves or not path.exists():
            with atomic_write(path, durable=False) as file:
                file.write(key.encode("latin-1", "replace") if is_segment(log.name) else b"")
        else:  # A live owner has just moved another log there.
            continue
        _grow(path, log, tails)


def _grow(path: Path, log: Log, tails: Tails) -> None:
    with path.open("r+b") as file:
        if file.seek(0, os.SEEK_END) < log.size:
            file.truncate(log.size)
        for extent in log.extents:
            start, tail = tails.get(extent.piece, (extent.start + extent.size, b""))
            skipped = max(start - extent.start, 0)
            if skipped < extent.size:
                file.seek(extent.offset + skipped)
                file.write(tail[extent.start + skipped - start : extent.start + extent.size - start])


def write_notes(folders: dict[str, RunFolder], notes: dict[tuple[str, str], Note], due: Collection[object]) -> None:
    """Store the small files that are `due` or missing. `run.json` comes last, since it makes the folder a run."""
    for (run, name), note in sorted(notes.items(), key=lambda item: item[0][1] == "run.json"):
        path = folders[run].inside(name) if run in folders else None
        if path is not None and (((run, name) in due and not name.endswith(".jsonl")) or not path.exists()):
            folders[run].inside("journal").mkdir(parents=True, exist_ok=True)
            write_file(path, note.text.encode(errors="replace"))


def write_file(path: Path, content: bytes) -> None:
    """Store a file that can be fetched again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, durable=False) as file:
        file.write(content)


def remove_run(folder: RunFolder) -> None:
    """Delete the parts of a run that a bucket holds. Whatever else is in the folder stays."""
    for path in map(folder.inside, MIRRORED_PARTS):
        with suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    _remove_if_empty(folder.path)


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        for name in ("journal", "blobs"):
            with suppress(FileNotFoundError):
                (path / name).rmdir()
        if os.listdir(path) == ["writer.lock"]:
            (path / "writer.lock").unlink()
        path.rmdir()
