"""The files of a run that only their owner can read, and that git ignores: a folder for each attempt."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import PRIVATE_FOLDER, RunFolder
from trackhub.journal.records import Failure, Provenance
from trackhub.support.files import make_private
from trackhub.support.notices import WarnOnce

FACTS = "provenance.json"
FAILURE = "failure.json"
UNREAD_FACTS = "the command, the diff and the machine: only the run's owner can read them, and git does not copy them"
REWRITTEN_END = 4096
"""If a file has changed only in so many bytes at its end, the rest is not written again."""

_ATTEMPT_ID = re.compile("[0-9a-f]{8,32}")
_WRITING = os.O_WRONLY | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)

Stored = TypeVar("Stored")


class PrivateFiles:
    """One attempt's private files. They are held in memory, so they outlast a disk that is full or a deleted folder.

    Any thread may change `files`, which has each one's content by name. One thread calls the methods.
    """

    def __init__(self, folder: RunFolder, attempt_id: str) -> None:
        self.files: dict[str, bytes] = {}
        self.name = f"{PRIVATE_FOLDER}/{attempt_id[:8]}"
        """The attempt's folder, within the run folder."""
        self._folder = folder
        self._stored: dict[str, bytes] = {}
        self._warn = WarnOnce()

    @property
    def has_changed(self) -> bool:
        """Whether `store` has something to write."""
        return self.files.copy() != self._stored

    def keep_back(self, record: Provenance | Failure) -> Provenance | Failure:
        """Store what is private in a record, and return the record as the journal may have it."""
        shared = record._shared()
        if shared != record:
            if isinstance(record, Provenance):
                self.files[FACTS] = msgspec.json.encode(record.private)
            else:
                self.files[FAILURE] = msgspec.json.encode(record)
            self.store()
        return shared

    def store(self, *, anew: bool = False) -> None:
        """Write what has changed, or with `anew` everything. What the disk refuses is left for the next call."""
        if anew:
            self._stored = {}
        try:
            if self.has_changed:
                self._store(self.files.copy())
        except (PermissionError, ValueError) as error:
            self._warn(f"the console's output and the private part of the provenance cannot be kept: {error}", "denied")
        except OSError:  # The journal has the same trouble, and says so.
            pass

    def _store(self, files: dict[str, bytes]) -> None:
        home = self._folder.inside(self.name)
        if not (self._stored and home.exists()):
            self._stored = {}
            home.parent.mkdir(exist_ok=True)
            make_private(home)
        for name, content in files.items():
            old = self._stored.get(name)
            if content != old:
                self._stored[name] = b""  # In case the write fails halfway.
                _write(home / name, content, _unchanged_length(old or b"", content))
                self._stored[name] = content
        for name in self._stored.keys() - files.keys():
            (home / name).unlink(missing_ok=True)
            del self._stored[name]


def private_path(folder: RunFolder, attempt_id: str, *names: str) -> Path:
    """Return an attempt's private folder, or a file in it. Raises `ValueError` if the attempt can have none."""
    if not _ATTEMPT_ID.fullmatch(attempt_id):
        raise ValueError(f"{attempt_id!r} is no attempt's id")
    return folder.inside(PRIVATE_FOLDER, attempt_id[:8], *names)


def read_private(folder: RunFolder, attempt_id: str, name: str, form: type[Stored]) -> Stored | None:
    """Return what a private JSON file holds; None if it is missing, damaged or another user's."""
    with suppress(OSError, *UNREADABLE):
        return msgspec.json.decode(private_path(folder, attempt_id, name).read_bytes(), type=form)
    return None


def whole_provenance(folder: RunFolder, attempt_id: str, record: Provenance) -> dict[str, Any]:
    """Return all of an attempt's facts that this user can read. `missing` says if there are others."""
    facts = record.values | record.private
    if record.private or "started" not in facts:  # It is shared, of an earlier format, or imported.
        return facts
    private = read_private(folder, attempt_id, FACTS, dict[str, Any])
    if private is not None:
        return facts | private
    missing = facts.get("missing")
    return facts | {"missing": [*(missing if isinstance(missing, list) else ()), UNREAD_FACTS]}


def whole_failure(folder: RunFolder, attempt_id: str, record: Failure | None) -> Failure | None:
    """Return an attempt's exception with its paths, if this user can read them."""
    return record and (read_private(folder, attempt_id, FAILURE, Failure) or record)


def _unchanged_length(old: bytes, new: bytes) -> int:
    lengths = (len(old), max(len(old) - REWRITTEN_END, 0), 0)
    return next(length for length in lengths if new.startswith(old[:length]))


def _write(path: Path, content: bytes, start: int) -> None:
    with open(os.open(path, _WRITING, 0o600), "wb") as file:
        start = file.seek(min(start, os.fstat(file.fileno()).st_size))
        file.write(content[start:])
        file.truncate()
