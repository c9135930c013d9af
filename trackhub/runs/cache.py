"""The files in a run's cache folder. They hold only data, each has a checksum, and none is ever needed."""

import os
import zlib
from contextlib import suppress
from typing import TypeVar

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import CACHE_FOLDER, RunFolder
from trackhub.journal.records import KINDS
from trackhub.support.files import atomic_write

VERSION = 5
"""Raise it with any change to what a cache holds, or to what is in force."""

# A trackhub that knows other kinds or fields reads the same journal differently.
_SEED = zlib.crc32(repr([VERSION, *((kind, cls.__struct_fields__) for kind, cls in KINDS.items())]).encode())

Stored = TypeVar("Stored")


def load(folder: RunFolder, name: str, form: type[Stored]) -> Stored | None:
    """Return what `save` stored, or None if that is missing, damaged or another version's."""
    with suppress(OSError, ValueError):
        return parse(folder.read_bytes(CACHE_FOLDER, name), form)
    return None


def parse(stored: bytes, form: type[Stored]) -> Stored | None:
    """Return what is in one of the files, or None if that is damaged or another version's."""
    with suppress(*UNREADABLE):
        checksum, _, content = stored.partition(b"\n")
        if int(checksum) == zlib.crc32(content, _SEED):
            return msgspec.msgpack.decode(content, type=form)
    return None


def save(folder: RunFolder, name: str, value: object) -> None:
    """Store a value, if the folder allows it."""
    home = folder.path / CACHE_FOLDER
    with suppress(OSError, OverflowError, RecursionError):
        is_foreign = hasattr(os, "getuid") and folder.path.stat().st_uid != os.getuid()
        if is_foreign or home.is_symlink():  # The owner might be unable to delete what we left.
            return
        if not home.exists():
            home.mkdir()
            (home / ".gitignore").write_text("*\n")
        content = msgspec.msgpack.encode(value)
        with atomic_write(home / name, durable=False) as file:
            file.write(b"%d\n%b" % (zlib.crc32(content, _SEED), content))
