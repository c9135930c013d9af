"""The one writer of a run."""

import os
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec.structs import replace

from trackhub.journal.folder import FORMAT, Manifest, RunFolder, StoredTarget, new_run_dir, write_json
from trackhub.journal.reader import read_status
from trackhub.journal.records import Record, Start, encode
from trackhub.support.paths import StrPath

LOCK_WAIT = 2.0  # Readers hold the lock for an instant, to see whether a writer does.


class JournalWriter:
    """Creates or continues a run folder, and appends to a new segment of its journal."""

    def __init__(self, path: StrPath | None, name: str | None, targets: Sequence[StoredTarget]) -> None:
        new_id = uuid.uuid4().hex
        self.folder = RunFolder(path or new_run_dir(new_id))
        if self.folder.is_run():
            self.folder.read_manifest()  # Refuse a folder that we cannot read before touching it.
        self.earlier_status = read_status(self.folder)[0] if self.folder.is_run() else None
        self.folder.inside("journal").mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.folder.inside("writer.lock"), thread_local=False)
        try:
            self._lock.acquire(timeout=LOCK_WAIT)
        except Timeout:
            raise RuntimeError(
                f"another logger is writing to {self.folder.path}: close it, or choose another run_dir"
            ) from None
        try:
            self._write_manifest(new_id, name, targets)
            self._file = self.folder.segment(max(self.folder.segments(), default=0) + 1).open("xb", buffering=0)
            self.unwritten = b""
            self.append([Start(time.time())])
        except BaseException:
            self._lock.release()
            raise

    def _write_manifest(self, new_id: str, name: str | None, targets: Sequence[StoredTarget]) -> None:
        self._earlier = Manifest(FORMAT, new_id, name or self.folder.path.name, time.time(), [])
        if self.folder.is_run():
            self._earlier = self.folder.read_manifest()
        named = {target.backend for target in targets}
        backends = [old for old in self._earlier.backends if old.backend not in named] + list(targets)
        write_json(self.folder.inside("run.json"), replace(self._earlier, backends=backends))

    def restore_manifest(self) -> None:
        """Forget this writer's targets."""
        write_json(self.folder.inside("run.json"), self._earlier)

    def append(self, records: Sequence[Record]) -> None:
        """Write records. After an OSError the rest stays in `unwritten`, and the next call goes on mid-line."""
        self.unwritten += encode(records)
        while self.unwritten:
            self.unwritten = self.unwritten[self._file.write(self.unwritten) :]

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def add_blob(self, filename: str, write: Callable[[Path], object]) -> str:
        """Have `write` fill a new file or folder, and return its path within the run folder. For any thread."""
        home = self.folder.inside("blobs", uuid.uuid4().hex[:16])
        try:
            home.mkdir(parents=True)
            write(home / filename)
        except BaseException:
            shutil.rmtree(home, ignore_errors=True)
            raise
        return f"blobs/{home.name}/{filename}"

    def sync_blob(self, name: str) -> None:
        for path in (self.folder.path / name).parent.rglob("*"):
            if path.is_file():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())

    def close(self) -> None:
        try:
            self._file.close()
        finally:
            self._lock.release()
