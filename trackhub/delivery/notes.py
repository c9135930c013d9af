"""Notes of the attempts that are open below a root, so that a later job finds the dead ones without reading any run."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import RunFolder

PREFIX = ".trackhub-open-"


class Note(msgspec.Struct):
    """An attempt that has yet to tell its trackers how it ended."""

    folder: str
    """The run folder, from the note's own folder."""
    attempt: str
    destinations: list[str]
    """Those of its targets."""
    inode: int
    """That of the note's own file. In a copy of the root, a run looks dead while the original is live."""


def note_path(folder: Path, attempt: str, root: Path) -> Path:
    """Return where an attempt's note goes: into the root, or beside a run folder that lies elsewhere."""
    home = root if root in folder.parents else folder.parent
    return home / f"{PREFIX}{attempt}"


def note_of(folder: Path, attempt: str) -> Path | None:
    """Return the note of an attempt that was made in a folder, if it has one."""
    paths = (home / f"{PREFIX}{attempt}" for home in folder.parents)
    return next(filter(os.path.exists, paths), None)


def write_note(path: Path, folder: Path, attempt: str, destinations: list[str]) -> None:
    """Store a note, which only this user can read."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        note = Note(os.path.relpath(folder, path.parent), attempt, destinations, os.fstat(file.fileno()).st_ino)
        json.dump(msgspec.to_builtins(note), file)
        file.flush()
        os.fsync(file.fileno())


def read_note(path: Path) -> tuple[RunFolder, Note] | None:
    """Return a note with its run folder, if this user's job has written it in this very place."""
    with suppress(OSError, *UNREADABLE):
        status = path.lstat()
        if is_own(path) and path.is_file() and not path.is_symlink():
            note = msgspec.convert(json.loads(path.read_bytes()), Note)
            if note.inode == status.st_ino:
                return RunFolder(path.parent / note.folder), note
    return None


def notes_in(home: Path) -> Iterator[Path]:
    """Yield the files in a folder that are named as notes."""
    with suppress(OSError):
        yield from (home / name for name in os.listdir(home) if name.startswith(PREFIX))


def is_own(path: Path) -> bool:
    """Return whether this user owns a file. On Windows every file counts."""
    return not hasattr(os, "getuid") or path.lstat().st_uid == os.getuid()
