"""What every writer of a run does: append to a log of its own, and store the files that its records name."""

import os
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec.structs import replace

from trackhub.journal.encoding import encode
from trackhub.journal.folder import RunFolder
from trackhub.journal.records import Entry, Table
from trackhub.support.files import atomic_write


class LogWriter(ABC):
    """One thread calls the methods, except for those on blobs. Any thread may read the attributes."""

    _file: BinaryIO

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.unwritten = b""
        """What a failed write has left, which the next one begins with."""
        self.begun = b""
        """The part of its first line that has been written."""
        self.written_at = 0.0
        """When a write last worked, by the monotonic clock."""
        self._size = 0
        self._blobs: list[str] = []

    @property
    @abstractmethod
    def attempt_key(self) -> str:
        """Begins the names of the folders for the files of the attempt that is written to."""

    @abstractmethod
    def check_folder(self) -> bool:
        """Return whether the log is still there. If not, call `rebuild`."""

    @abstractmethod
    def rebuild(self) -> int:
        """Make the folder again from the files that are still open. Returns how many of its blobs are gone."""

    @abstractmethod
    def close(self) -> None:
        """Let go of every file."""

    def append(self, records: Sequence[Entry]) -> None:
        """Write records. After an OSError the rest stays in `unwritten`, and the next call goes on mid-line."""
        self.unwritten += encode(records)
        while self.unwritten:
            size = self._file.write(self.unwritten)
            line_start = self.unwritten.rfind(b"\n", 0, size) + 1
            self.begun = (b"" if line_start else self.begun) + self.unwritten[line_start:size]
            self.unwritten = self.unwritten[size:]
            self.written_at = time.monotonic()
        self._size = self._file.tell()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def add_blob(self, filename: str, write: Callable[[Path], object]) -> str:
        """Have `write` fill a new file or folder, and return its path within the run folder."""
        name = f"blobs/{self.attempt_key}-{uuid.uuid4().hex[:16]}"
        home = self.folder.inside(name)
        try:
            home.mkdir(parents=True)
            write(home / filename)
        except BaseException:
            shutil.rmtree(home, ignore_errors=True)
            raise
        self._blobs.append(name)
        return f"{name}/{filename}"

    def seal_blob(self, record: Any) -> Entry:
        """Put a record's files on disk, and return it as the journal has it: a table's rows are a file too."""
        home = (self.folder.path / record.path).parent
        if isinstance(record, Table):
            (home / "rows.json").write_bytes(msgspec.json.encode(record.rows))
            record = replace(record, rows=[], _rows_path=f"{record.path.rpartition('/')[0]}/rows.json")
        for path in home.rglob("*"):
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        sealed: Entry = record
        return sealed

    def _forget_lost_blobs(self) -> int:
        gone = {name for name in self._blobs.copy() if not (self.folder.path / name).exists()}
        self._blobs = [name for name in self._blobs if name not in gone]
        return len(gone)


def put_back(file: BinaryIO, path: Path) -> BinaryIO:
    """Copy a log that was deleted while it was open to `path`, and return the copy in its place."""
    try:
        with atomic_write(path, only_writer=True) as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy)
    finally:
        file.seek(0, os.SEEK_END)
    restored = path.open("a+b", buffering=0)
    file.close()
    return restored
