"""The one writer of a run."""

import os
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from trackhub.journal.encoding import encode
from trackhub.journal.folder import FORMAT, Manifest, RunFolder, StoredTarget, write_json
from trackhub.journal.labels import LabelChange, change_labels, read_labels
from trackhub.journal.lock import Lock, is_same_file
from trackhub.journal.reader import Position, read_status
from trackhub.journal.records import Entry, Start
from trackhub.support.files import atomic_write
from trackhub.support.paths import StrPath

LOCK_WAIT = 2.0  # Readers hold the lock for an instant, to see whether a writer does.
SEGMENTS_KEPT_OPEN = 32
"""An open file outlives its deletion, so this many of the latest segments can be put back."""


class FolderInUseError(RuntimeError):
    """Another logger has the run folder open."""


class JournalWriter:
    """Creates or continues a run folder, and appends to a new segment of its journal.

    One thread calls the methods, except for `add_blob` and `sync_blob`. Any thread may read the attributes.
    """

    def __init__(
        self,
        path: StrPath,
        name: str | None,
        targets: Sequence[StoredTarget],
        run_id: str | None = None,
        *,
        start_time: float | None = None,
    ) -> None:
        """`start_time` is for a run that took place earlier, and is being imported."""
        self._start_time = start_time
        self.folder = RunFolder(path)
        self.unwritten = b""
        """What a failed write has left, which the next one begins with."""
        self._segments: dict[int, BinaryIO] = {}
        self._folder_descriptor: int | None = None
        self._blobs: list[str] = []
        self._labels_changed_at = 0.0
        self.earlier_status = None
        """The run's status before this attempt; None for a new run."""
        if self.folder.is_run():
            self.folder.read_manifest()  # Refuse a folder that we cannot read before touching it.
            self.earlier_status, _ = read_status(self.folder)
        self._lock_folder()
        try:
            self._write_manifest(run_id or uuid.uuid4().hex, name, targets)
            self.labels = read_labels(self.folder, self.manifest)
            earlier = self.folder.segments()
            for number in earlier[-SEGMENTS_KEPT_OPEN:]:
                self._segments[number] = self.folder.segment(number).open("rb", buffering=0)
            self._start_segment(max(earlier, default=0) + 1)
        except BaseException:
            self.close()
            raise

    @property
    def position(self) -> Position:
        """The position after the last whole record that was written."""
        return Position(self._number, self._size)

    def append(self, records: Sequence[Entry]) -> None:
        """Write records. After an OSError the rest stays in `unwritten`, and the next call goes on mid-line."""
        self.unwritten += encode(records)
        file = self._segments[self._number]
        while self.unwritten:
            self.unwritten = self.unwritten[file.write(self.unwritten) :]
        self._size = file.tell()

    def sync(self) -> None:
        os.fsync(self._segments[self._number].fileno())

    def label(self, change: LabelChange) -> None:
        self.labels = change_labels(self.folder, change)

    def add_blob(self, filename: str, write: Callable[[Path], object]) -> str:
        """Have `write` fill a new file or folder, and return its path within the run folder."""
        home = self.folder.inside("blobs", uuid.uuid4().hex[:16])
        try:
            home.mkdir(parents=True)
            write(home / filename)
        except BaseException:
            shutil.rmtree(home, ignore_errors=True)
            raise
        self._blobs.append(home.name)
        return f"blobs/{home.name}/{filename}"

    def sync_blob(self, name: str) -> None:
        for path in (self.folder.path / name).parent.rglob("*"):
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())

    def restore_manifest(self) -> None:
        """Forget this writer's targets."""
        self.manifest = self._manifest_before
        write_json(self.folder.inside("run.json"), self.manifest)

    def is_in_place(self) -> bool:
        """Return whether the folder still holds this run, which it does not once it is deleted or moved."""
        path = self.folder.path / "journal" / f"{self._number:04d}.jsonl"
        file = self._segments.get(self._number)
        return file is not None and is_same_file(file, path) and self.folder.is_run()

    def refresh_labels(self) -> None:
        """Learn of changes that were made from outside, so that `rebuild` can bring them back."""
        with suppress(OSError, ValueError):
            changed_at = (self.folder.path / "labels").stat().st_mtime
            if changed_at != self._labels_changed_at:
                self._labels_changed_at = changed_at
                self.labels = read_labels(self.folder, self.manifest)

    def rebuild(self) -> int:
        """Make the folder again from the files that are still open. If another run has its place, make it beside.

        Returns how many of this attempt's blobs are gone.
        """
        self._lock.release()
        if self._is_taken():
            self.folder.path = self.folder.path.with_name(f"{self.folder.path.name}-{self.manifest.id[:8]}")
        moved_folder = self._folder_descriptor
        self._lock_folder()
        if moved_folder is not None:
            self._link_moved_parts(moved_folder)
        for number, file in list(self._segments.items()):
            self._put_back(number, file)
        write_json(self.folder.inside("run.json"), self.manifest)
        if not self.folder.inside("labels").exists():
            old = self.labels
            self.label(LabelChange(old.name, old.project, old.group, old.notes, old.tags))
        if self._number not in self._segments:
            self.unwritten = self.unwritten.partition(b"\n")[2]
            self._start_segment(self._number + 1)
        gone = {name for name in self._blobs.copy() if not (self.folder.path / "blobs" / name).exists()}
        self._blobs = [name for name in self._blobs if name not in gone]
        return len(gone)

    def close(self) -> None:
        for file in self._segments.values():
            with suppress(OSError):
                file.close()
        if self._folder_descriptor is not None:
            os.close(self._folder_descriptor)
            self._folder_descriptor = None
        self._lock.release()

    def _lock_folder(self) -> None:
        self.folder.inside("journal").mkdir(parents=True, exist_ok=True)
        self._lock = Lock(self.folder.inside("writer.lock"))
        if not self._lock.acquire(LOCK_WAIT):
            raise FolderInUseError(
                f"another logger is writing to {self.folder.path}: close it, or choose another run_dir"
            )
        with suppress(OSError):  # Windows opens no folder.
            self._folder_descriptor = os.open(self.folder.path, os.O_RDONLY)

    def _write_manifest(self, new_id: str, name: str | None, targets: Sequence[StoredTarget]) -> None:
        if self.folder.is_run():
            before = replace(self.folder.read_manifest(), format=FORMAT)
        else:
            before = Manifest(FORMAT, new_id, name or self.folder.path.name, self._start_time or time.time(), [])
            # Git must not change the line ends of an artifact.
            self.folder.inside("blobs").mkdir(exist_ok=True)
            self.folder.inside("blobs", ".gitattributes").write_text("* -text\n")
        named = {target.backend for target in targets}
        others = [old for old in before.backends if old.backend not in named]
        self._manifest_before = before
        self.manifest = replace(before, backends=[*others, *targets])
        write_json(self.folder.inside("run.json"), self.manifest)

    def _start_segment(self, number: int) -> None:
        self._segments[number] = self.folder.segment(number).open("x+b", buffering=0)
        self._number, self._size = number, 0
        self.unwritten = encode([Start(self._start_time or time.time())]) + self.unwritten
        self.append([])

    def _is_taken(self) -> bool:
        if self.folder.has_writer():
            return True
        try:
            return self.folder.is_run() and self.folder.read_manifest().id != self.manifest.id
        except ValueError:
            return True

    def _link_moved_parts(self, descriptor: int) -> None:
        """On Linux a moved folder can still be reached, and hard links bring its files back at no cost."""
        for part in ("blobs", "labels"):
            with suppress(OSError):
                source = f"/proc/self/fd/{descriptor}/{part}"
                shutil.copytree(source, self.folder.inside(part), copy_function=os.link, dirs_exist_ok=True)
        if descriptor != self._folder_descriptor:
            os.close(descriptor)

    def _put_back(self, number: int, file: BinaryIO) -> None:
        path = self.folder.segment(number)
        if is_same_file(file, path):
            return
        try:
            file.seek(0)
            file.read(1)
        except OSError:  # NFS keeps nothing of a file that another machine has deleted.
            del self._segments[number]
            return
        try:
            with atomic_write(path, only_writer=True) as copy:
                file.seek(0)
                shutil.copyfileobj(file, copy)
        finally:
            file.seek(0, os.SEEK_END)
        self._segments[number] = path.open("a+b", buffering=0)
        file.close()
