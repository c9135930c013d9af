"""The files in a run's cache folder. They hold only data, every part has a checksum, and none is ever needed."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import RunFolder
from trackhub.journal.records import KINDS
from trackhub.support.files import atomic_write

FOLDER = ".trackhub-cache"
MIN_JOURNAL_BYTES = 1 << 17
"""A smaller journal is read about as quickly as its cache would be."""
VERSION = 1
"""Raise it with any change to what a cache holds, or to what is superseded."""

# A trackhub that knows other kinds or fields reads the same journal differently.
_SEED = zlib.crc32(repr([VERSION, *((kind, cls.__struct_fields__) for kind, cls in KINDS.items())]).encode())
_COLUMNS = "columns.bin"

Stored = TypeVar("Stored")


class DamagedCacheError(ValueError):
    """A block is not as it was written, or is gone."""


class Block(NamedTuple):
    """Where an array's bytes lie in the file of columns."""

    offset: int
    size: int
    checksum: int


class Cache:
    """One run's cache."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def load(self, name: str, form: type[Stored]) -> Stored | None:
        """Return what `save` stored, or None if that is missing, damaged or another version's."""
        with suppress(OSError, *UNREADABLE):
            checksum, _, text = self._folder.inside(FOLDER, name).read_bytes().partition(b"\n")
            if int(checksum) == zlib.crc32(text, _SEED):
                return msgspec.convert(json.loads(text), form, str_keys=True)
        return None

    def save(self, name: str, value: object) -> None:
        """Store a value, if the folder allows it."""
        with suppress(OSError, ValueError), self._writing(name) as file:
            text = json.dumps(msgspec.to_builtins(value)).encode()  # Unlike msgspec, `json` keeps NaN.
            file.write(b"%d\n%b" % (zlib.crc32(text, _SEED), text))

    def read_block(self, block: Block, dtype: type[np.generic]) -> NDArray[Any]:
        """Return an array from the file of columns. Raises `DamagedCacheError`."""
        with suppress(OSError, ValueError), self._columns_path.open("rb", buffering=0) as file:
            if 0 <= block.offset <= block.offset + block.size <= file.seek(0, os.SEEK_END):
                file.seek(block.offset)
                content = np.empty(block.size, np.uint8)
                if file.readinto(content.data) == block.size and zlib.crc32(content.data) == block.checksum:
                    return content.view(dtype)
        raise DamagedCacheError(f"the cache of {self._folder.path} is damaged")

    @contextmanager
    def writing_blocks(self) -> Iterator["BlockWriter"]:
        """Replace the file of columns. Raises `OSError` or `ValueError` if the folder does not allow it."""
        with self._writing(_COLUMNS) as file:
            yield BlockWriter(file)

    @cached_property
    def _columns_path(self) -> Path:
        return self._folder.inside(FOLDER, _COLUMNS)

    @contextmanager
    def _writing(self, name: str) -> Iterator[BinaryIO]:
        home = self._folder.path / FOLDER
        is_foreign = hasattr(os, "getuid") and self._folder.path.stat().st_uid != os.getuid()
        if is_foreign or home.is_symlink():  # The owner might be unable to delete what we left.
            raise PermissionError(f"{home} is not ours to write")
        if not home.exists():
            home.mkdir()
            (home / ".gitignore").write_text("*\n")
        with atomic_write(home / name, durable=False) as file:
            yield file


class BlockWriter:
    """Appends arrays to the file of columns."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, array: NDArray[Any]) -> Block:
        content = np.ascontiguousarray(array).data
        block = Block(self._file.tell(), content.nbytes, zlib.crc32(content))
        self._file.write(content)
        return block
