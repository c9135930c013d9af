"""A run's media and artifacts, which lie in the bucket under the names that they have in the run folder."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from trackhub.journal.folder import PrunedError, RunFolder
from trackhub.journal.lock import Lock
from trackhub.journal.moving import runs_set_aside
from trackhub.mirror.bucket import LISTING_TIMEOUT, Bucket, in_parallel
from trackhub.mirror.pieces import Index
from trackhub.mirror.remote import Remote
from trackhub.support.files import PARTIAL_SUFFIX

PARALLEL_UPLOADS = 4


class UnsentError(PrunedError):
    """A live writer has yet to upload a blob. Lines never wait for their blobs."""


class Blobs:
    """Uploads and fetches a copy's blobs. `known` gives the bucket's heads and the copy's id."""

    def __init__(self, bucket: Bucket, home: Path, state_folder: Path, known: Callable[[], tuple[Remote, str]]) -> None:
        self.progress = 0
        """It grows while this process uploads."""
        self._bucket = bucket
        self._home = home
        self._known = known
        self._receipts = state_folder / "uploaded"
        """An empty file for each blob that is uploaded, and that a head still lists."""

    def unsent(self) -> dict[str, Path]:
        """Return the folder of each blob that this machine has yet to upload."""
        return self._waiting(self._listed())

    def account(self, index: Index, before: Index, new: Iterable[str]) -> None:
        """Have an index say which blobs the bucket lacks. `new` are those that its new lines name."""
        counts = before.unsent_blobs
        waiting = self._waiting([*self._listed(), *counts, *new])
        index.unsent_blobs = {name: counts.get(name) or len(_files_in(home)) for name, home in waiting.items()}
        gone = [name for name in counts if name not in waiting and not self._receipt(name).exists()]
        arrived = in_parallel(lambda name: self._has_arrived(name, before), gone)
        index.lost_blobs = [*before.lost_blobs, *(name for name, has in zip(gone, arrived, strict=True) if not has)]

    def upload(self) -> None:
        """Send the unsent blobs, unless another process is doing so."""
        self._receipts.mkdir(parents=True, exist_ok=True)
        lock = Lock(self._receipts.with_suffix(".lock"))
        if lock.try_acquire():
            try:
                listed = self._listed()
                for name in {*os.listdir(self._receipts)} - {self._receipt(name).name for name in listed}:
                    (self._receipts / name).unlink()
                in_parallel(self._upload, list(self._waiting(listed).items()), PARALLEL_UPLOADS)
            finally:
                lock.release()

    def lost(self) -> set[str]:
        """Return the blobs that went with their machine."""
        return {name for index in self._known()[0].indexes for name in index.lost_blobs}

    def fetch(self, name: str, path: Path) -> None:
        """Store the file or folder that a record names, if the bucket has it. It appears whole."""
        draft = path.parent.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
        try:
            with suppress(FileNotFoundError, IsADirectoryError):
                self._bucket.download(name, draft)
            if not draft.is_file() or not draft.stat().st_size:  # Some stores give a folder as an empty object.
                self._fetch_folder(name, draft)
            if draft.exists():
                path.parent.mkdir(exist_ok=True)
                with suppress(OSError):  # Another reader was first.
                    draft.rename(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True) if draft.is_dir() else draft.unlink(missing_ok=True)

    def sizes(self, name: str) -> dict[str, int]:
        """Return the size of each object of the file or folder that a record names."""
        home, _, own = name.rpartition("/")
        parts = self._bucket.files(home, LISTING_TIMEOUT).items()
        return {f"{home}/{part}": size for part, size in parts if part.partition("/")[0] == own}

    def _fetch_folder(self, name: str, draft: Path) -> None:
        self._check_whole(name)
        parts = list(self._bucket.files(name, LISTING_TIMEOUT))
        if parts:
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)
            in_parallel(lambda part: self._bucket.download(f"{name}/{part}", draft / part), parts)

    def _check_whole(self, name: str) -> None:
        remote, home = self._known()[0], "/".join(name.split("/")[:2])
        owing = [index for index in remote.indexes if home in index.unsent_blobs and not self._has_arrived(home, index)]
        if any(map(remote.is_live, owing)):
            raise UnsentError(f"{name!r} has yet to reach {self._bucket.url}")
        if owing or home in self.lost():
            raise PrunedError(f"{name!r} never reached {self._bucket.url}")

    def _has_arrived(self, name: str, index: Index) -> bool:
        """An upload may have ended after its writer's last piece."""
        return len(self._bucket.files(name)) >= index.unsent_blobs[name]

    def _listed(self) -> list[str]:
        remote, own_id = self._known()
        return [name for index in remote.indexes if index.writer == own_id for name in index.unsent_blobs]

    def _waiting(self, names: Iterable[str]) -> dict[str, Path]:
        names = [name for name in dict.fromkeys(names) if not self._receipt(name).exists()]
        folders = [RunFolder(self._home), *runs_set_aside(RunFolder(self._home))] if names else []
        # A run that is set aside meanwhile takes its blobs from an earlier folder to a later one.
        return {name: folder.path / name for folder in folders for name in names if (folder.path / name).is_dir()}

    def _upload(self, blob: tuple[str, Path]) -> None:
        name, home = blob
        for path in _files_in(home):
            self._bucket.upload(path, f"{name}/{path.relative_to(home).as_posix()}", self._note_progress)
        if home.is_dir():
            self._receipt(name).touch()

    def _note_progress(self) -> None:
        self.progress += 1

    def _receipt(self, name: str) -> Path:
        return self._receipts / name.removeprefix("blobs/")


def _files_in(home: Path) -> list[Path]:
    return [path for path in sorted(home.rglob("*")) if path.is_file() and not path.is_symlink()]
