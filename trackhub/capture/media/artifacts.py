"""Copying a user's file or folder into the run folder."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from trackhub.capture.limits import MAX_ARTIFACT_BYTES, storable_text
from trackhub.journal.folder import PRIVATE_FOLDER
from trackhub.journal.log import LogWriter
from trackhub.support.notices import WarnOnce
from trackhub.support.waiting import StalledError, call_with_timeout

BLOCK_BYTES = 1 << 22
LINKS_SHOWN = 5


class MissingSourceError(FileNotFoundError):
    """The user has named a file that is not there, which is misuse and no fault of a disk."""


class Copier:
    """Copies files while the caller waits, since the caller may then change them.

    The work is done on another thread, so that a mount that hangs holds the caller once, for `timeout` seconds.
    """

    def __init__(self, writer: LogWriter, timeout: float) -> None:
        self._writer = writer
        self._timeout = timeout
        self._stalled: _Job | None = None
        self._warn = WarnOnce()

    def copy(self, source: Path, *, may_link: bool = False) -> str:
        """Return the copy's path within the run folder. Links to files are followed; links to folders are not.

        With `may_link`, for a file that is never changed in place, the copy is a hard link where there can be one.
        """
        job = _Copy(source, self._writer, may_link)
        blob = self._wait_for(job)
        if job.linked_folders:
            names = ", ".join(str(path.relative_to(source)) for path in sorted(job.linked_folders)[:LINKS_SHOWN])
            self._warn(f"the copy of {source} leaves out its links to folders ({names}); log each by itself", names)
        return blob

    def write(self, filename: str, write: Callable[[Any], object]) -> str:
        """Have `write` fill a new file, which it is given open, and return that file's path within the run folder."""
        return self._wait_for(_Write(filename, self._writer, write))

    def _wait_for(self, copy: "_Job") -> str:
        if self._stalled is not None and not self._stalled.has_ended:
            raise StalledError("the disk still does not answer")
        try:
            return call_with_timeout(copy.run, self._timeout, lambda: copy.progress)
        except StalledError:
            self._stalled = copy
            raise StalledError(f"the disk did not answer for {self._timeout:g} s") from None
        finally:
            copy.is_wanted = False


class _Job:
    """One blob under way. `run` is on its own thread; the caller reads `progress` and clears `is_wanted`."""

    def __init__(self, writer: LogWriter) -> None:
        self.progress = 0
        self.is_wanted = True
        self.has_ended = False
        self._writer = writer

    def run(self) -> str:
        try:
            return self._add_blob()
        finally:
            self.has_ended = True

    def _add_blob(self) -> str:
        raise NotImplementedError

    def _write_block(self, file: BinaryIO, block: bytes | memoryview) -> None:
        if not self.is_wanted:
            raise StalledError("nobody waits for this copy any more")
        file.write(block)
        self.progress += 1


class _Write(_Job):
    """A file that a function fills. It stands in for the open file, to see the progress."""

    def __init__(self, filename: str, writer: LogWriter, fill: Callable[[Any], object]) -> None:
        super().__init__(writer)
        self._filename = filename
        self._fill = fill

    def write(self, content: bytes | memoryview) -> int:
        view = memoryview(content).cast("B")
        _check_size(self._file.tell() + len(view))
        for start in range(0, len(view), BLOCK_BYTES):
            self._write_block(self._file, view[start : start + BLOCK_BYTES])
        return len(view)

    def flush(self) -> None:
        self._file.flush()

    def _add_blob(self) -> str:
        return self._writer.add_blob(storable_text(self._filename), self._write_file)

    def _write_file(self, path: Path) -> None:
        with path.open("wb") as self._file:
            self._fill(self)


class _Copy(_Job):
    """A copy of a file or folder."""

    def __init__(self, source: Path, writer: LogWriter, may_link: bool) -> None:
        super().__init__(writer)
        self.linked_folders: list[Path] = []
        self._source = source
        self._may_link = may_link

    def _add_blob(self) -> str:
        files = self._list_files()
        name = storable_text(self._source.name) or "root"
        return self._writer.add_blob(name, lambda destination: self._copy_all(files, destination))

    def _list_files(self) -> list[Path]:
        source = self._source
        if not (source.is_file() or source.is_dir()):
            raise MissingSourceError(f"there is no file or folder to log at {source}")
        if source.is_file():
            _check_size(source.stat().st_size)
            return [source]
        blobs = self._writer.folder.inside("blobs")  # A folder may hold the run folder, and so its own copy.
        files, size = [], 0
        for path in source.rglob("*"):
            self.progress += 1
            if PRIVATE_FOLDER in path.relative_to(source).parts:
                continue
            if path.is_file() and not path.resolve().is_relative_to(blobs):
                files.append(path)
                size += path.stat().st_size
                _check_size(size)
            elif path.is_symlink() and path.is_dir():
                self.linked_folders.append(path)
        return files

    def _copy_all(self, files: list[Path], destination: Path) -> None:
        if self._source.is_dir():
            destination.mkdir()
        for path in files:
            target = destination / path.relative_to(self._source)
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._copy_file(path, target)
            except FileNotFoundError:  # A file may go from a folder that is in use.
                if path == self._source or path.exists():
                    raise

    def _copy_file(self, source: Path, target: Path) -> None:
        if self._may_link:
            with suppress(OSError):  # Another file system, or one without links.
                os.link(source, target)
                return
        with source.open("rb") as reading, target.open("wb") as writing:
            while block := reading.read(BLOCK_BYTES):
                self._write_block(writing, block)
        self.progress += 1


def _check_size(size: int) -> None:
    if size > MAX_ARTIFACT_BYTES:
        raise ValueError(f"it has {size:,} bytes or more, and the limit is {MAX_ARTIFACT_BYTES:,}")
