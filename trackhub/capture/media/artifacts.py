"""Copying a user's file or folder into the run folder."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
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
        job = _Job(self._writer)
        blob = self._wait_for(job, partial(job.copy, source, may_link))
        if job.linked_folders:
            names = ", ".join(str(path.relative_to(source)) for path in sorted(job.linked_folders)[:LINKS_SHOWN])
            self._warn(f"the copy of {source} leaves out its links to folders ({names}); log each by itself", names)
        return blob

    def write(self, filename: str, write: Callable[[Any], object]) -> str:
        """Have `write` fill a new file, which it is given open, and return that file's path within the run folder."""
        job = _Job(self._writer)
        return self._wait_for(job, partial(self._writer.add_blob, storable_text(filename), partial(job.fill, write)))

    def _wait_for(self, job: "_Job", work: Callable[[], str]) -> str:
        if self._stalled is not None and not self._stalled.has_ended:
            raise StalledError("the disk still does not answer")
        try:
            return call_with_timeout(partial(job.run, work), self._timeout, lambda: job.progress)
        except StalledError:
            self._stalled = job
            raise StalledError(f"the disk did not answer for {self._timeout:g} s") from None
        finally:
            job.is_wanted = False


class _Job:
    """One blob under way. Its methods run on its own thread; the caller reads `progress` and clears `is_wanted`."""

    def __init__(self, writer: LogWriter) -> None:
        self.progress = 0
        self.is_wanted = True
        self.has_ended = False
        self.linked_folders: list[Path] = []
        self._writer = writer

    def run(self, work: Callable[[], str]) -> str:
        try:
            return work()
        finally:
            self.has_ended = True

    def fill(self, write: Callable[[Any], object], path: Path) -> None:
        """Have `write` fill a file. It gets a stand-in for that, which shows the progress."""
        with path.open("wb") as file:
            write(SimpleNamespace(write=partial(self._write_blocks, file), flush=file.flush))
        self.progress += 1

    def _write_blocks(self, file: BinaryIO, content: bytes | memoryview) -> int:
        view = memoryview(content).cast("B")
        _check_size(file.tell() + len(view))
        for start in range(0, len(view), BLOCK_BYTES):
            if not self.is_wanted:
                raise StalledError("nobody waits for this copy any more")
            file.write(view[start : start + BLOCK_BYTES])
            self.progress += 1
        return len(view)

    def copy(self, source: Path, may_link: bool) -> str:
        """Copy a file or folder, and return the copy's path within the run folder."""
        files = self._files_in(source)
        name = storable_text(source.name) or "root"
        return self._writer.add_blob(name, partial(self._copy_all, source, files, may_link))

    def _files_in(self, source: Path) -> list[Path]:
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

    def _copy_all(self, source: Path, files: list[Path], may_link: bool, destination: Path) -> None:
        if source.is_dir():
            destination.mkdir()
        for path in files:
            target = destination / path.relative_to(source)
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._copy_file(path, target, may_link)
            except FileNotFoundError:  # A file may go from a folder that is in use.
                if path == source or path.exists():
                    raise

    def _copy_file(self, source: Path, target: Path, may_link: bool) -> None:
        if may_link:
            with suppress(OSError):  # Another file system, or one without links.
                os.link(source, target)
                return
        with source.open("rb") as file:
            self.fill(partial(shutil.copyfileobj, file, length=BLOCK_BYTES), target)


def _check_size(size: int) -> None:
    if size > MAX_ARTIFACT_BYTES:
        raise ValueError(f"it has {size:,} bytes or more, and the limit is {MAX_ARTIFACT_BYTES:,}")
