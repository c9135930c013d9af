"""Copying a user's file or folder into the run folder."""

from pathlib import Path

from trackhub.capture.limits import MAX_ARTIFACT_BYTES, storable_text
from trackhub.journal.writer import JournalWriter
from trackhub.support.waiting import StalledError, call_with_timeout

BLOCK_BYTES = 1 << 22


class MissingSourceError(FileNotFoundError):
    """The user has named a file that is not there, which is misuse and no fault of a disk."""


class Copier:
    """Copies files while the caller waits, since the caller may then change them.

    The work is done on another thread, so that a mount that hangs holds the caller once, for `timeout` seconds.
    """

    def __init__(self, writer: JournalWriter, timeout: float) -> None:
        self._writer = writer
        self._timeout = timeout
        self._stalled: _Copy | None = None

    def copy(self, source: Path) -> str:
        """Return the copy's path within the run folder. Links to files are followed; links to folders are not."""
        if self._stalled is not None and not self._stalled.has_ended:
            raise StalledError("the disk still does not answer")
        copy = _Copy(source, self._writer)
        try:
            return call_with_timeout(copy.run, self._timeout, lambda: copy.progress)
        except StalledError:
            self._stalled = copy
            raise StalledError(f"the disk did not answer for {self._timeout:g} s") from None
        finally:
            copy.is_wanted = False


class _Copy:
    """One copy under way. `run` is on its own thread; the caller reads `progress` and clears `is_wanted`."""

    def __init__(self, source: Path, writer: JournalWriter) -> None:
        self.progress = 0
        self.is_wanted = True
        self.has_ended = False
        self._source = source
        self._writer = writer

    def run(self) -> str:
        try:
            files = self._list_files()
            name = storable_text(self._source.name) or "root"
            return self._writer.add_blob(name, lambda destination: self._copy_all(files, destination))
        finally:
            self.has_ended = True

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
            if path.is_file() and not path.resolve().is_relative_to(blobs):
                files.append(path)
                size += path.stat().st_size
                _check_size(size)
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
        with source.open("rb") as reading, target.open("wb") as writing:
            while block := reading.read(BLOCK_BYTES):
                if not self.is_wanted:
                    raise StalledError("nobody waits for this copy any more")
                writing.write(block)
                self.progress += 1
        self.progress += 1


def _check_size(size: int) -> None:
    if size > MAX_ARTIFACT_BYTES:
        raise ValueError(f"it has {size:,} bytes or more, and the limit is {MAX_ARTIFACT_BYTES:,}")
