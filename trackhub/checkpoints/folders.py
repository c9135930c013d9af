"""A folder of checkpoints, on a disk or in a bucket."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trackhub import distributed
from trackhub.checkpoints import files
from trackhub.checkpoints.background import BackgroundWrite
from trackhub.checkpoints.orders import INDEX, SERIALS_PER_TICKET, SHARDS_PREFIX, TAIL_BYTES, Order, take_ticket
from trackhub.checkpoints.outbox import Outbox, send_left
from trackhub.mirror.bucket import Bucket, in_parallel, is_plain_name
from trackhub.support.files import explain_disk_errors
from trackhub.support.paths import StrPath
from trackhub.support.urls import local_path, url_of

Note = dict[str, Any]

_MOST_LISTINGS = 5


class LocalFolder:
    """A folder on a disk. Each question goes to the disk, and each change is made at once."""

    least_number = 0
    """The saves of this job count on from here, at least."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def refresh(self, names: re.Pattern[str]) -> None:
        """Learn what others have saved under these names, or raise."""

    def catch_up(self, names: re.Pattern[str]) -> None:
        """Do as `refresh` does, if that can be done. For the middle of a training."""

    def find(self, names: re.Pattern[str]) -> list[re.Match[str]]:
        """Return a match for each entry with one of these names."""
        return list(files.find_files(self.path, names))

    def note(self, name: str) -> Note | None:
        """Return a checkpoint's note: empty for another writer's, and None for a missing or partial one."""
        return files.read_note(self.path / name)

    def delete(self, name: str) -> None:
        """Delete a checkpoint, if it is there."""
        files.delete_checkpoint(self.path / name)

    def discard_partial(self, names: re.Pattern[str]) -> None:
        """Delete what killed writers of these names have left."""
        files.discard_partial_files(self.path, names)

    def move(self, name: str, home: str) -> str:
        """Move a checkpoint into the subfolder `home`, or one named like it if that has one of its name already."""
        while (self.path / home / name).exists():
            home += "+"
        (self.path / home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).rename(self.path / home / name)
        return home


class BucketFolder:
    """A folder in a bucket, with the methods of `LocalFolder`. A process has one for each URL.

    It answers from what `refresh` has found and what was done since, and leaves the changes to an outbox. So only
    `open` and `refresh` need the bucket to be up. Whichever thread is saving calls the methods.
    """

    def __init__(self, path: Path, url: str) -> None:
        self.path = path
        self.outbox = Outbox(url)
        self._bucket = Bucket(url)
        self._notes: dict[str, Note | None] = {}
        self._subfolders: set[str] = set()
        self._serial = 0

    def __str__(self) -> str:
        return self._bucket.url

    @property
    def least_number(self) -> int:
        """It is above the numbers of all earlier jobs, whose last upload may yet arrive."""
        return self._serial

    def open(self) -> list[str]:
        """Get ready to write, and return the folder's entries. Raises if the bucket cannot be written to."""
        BackgroundWrite.join_latest()
        self._send_left()
        first = take_ticket(self._bucket, self._serial // SERIALS_PER_TICKET) * SERIALS_PER_TICKET
        if first > self._serial:  # Orders under an earlier ticket may be blocked for good.
            self._serial, self.outbox = first, Outbox(str(self))
        return list(self._bucket.entries())

    def refresh(self, names: re.Pattern[str]) -> None:
        BackgroundWrite.join_latest()
        self._send_left()
        unsent = self.outbox.orders.copy()
        for _ in range(_MOST_LISTINGS):  # Another job may replace a checkpoint between the listing and the reading.
            listed = self._list(names)
            found = dict(zip(listed, in_parallel(self._read_note, listed), strict=True))
            if None not in found.values() or listed == self._list(names):
                break
        self._notes = {name: note for name, note in self._notes.items() if not names.fullmatch(name)} | found
        for order in unsent:
            self._apply(order)

    def catch_up(self, names: re.Pattern[str]) -> None:
        with suppress(OSError):
            send_left(str(self))  # With several ranks, this is the first moment at which it is safe.
            self.refresh(names)

    def find(self, names: re.Pattern[str]) -> list[re.Match[str]]:
        return [match for match in map(names.fullmatch, sorted(self._notes)) if match]

    def note(self, name: str) -> Note | None:
        return self._notes.get(name)

    def write(self, name: str, state: Any, note: Note, save_options: Mapping[str, Any], **shards: Any) -> None:
        """Save a file, or with `shards` and `shard_files` an index. Waits for the upload, unless the bucket fails."""
        is_folder = bool(shards) or name in self._subfolders  # Some stores put no object in the place of a folder.
        order = self._order("put", name, note.get("series", name), note=note, is_folder=is_folder, **shards)
        with self._giving(order) as path:
            if is_folder:
                files.write_index(path, state, order.shards or None, note or None, save_options)
                self._subfolders.add(name)
            else:
                files.write_checkpoint(path, state, note or None, atomic=True, save_options=save_options)

    def plan_shards(self) -> tuple[str, set[str]]:
        """Return a name for a new subfolder of shards, and those of the subfolders whose index is yet to be sent."""
        wanted = {order.shards for order in self.outbox.orders.copy() if order.action == "put"}
        return f"{SHARDS_PREFIX}{self._next_serial():x}", wanted

    @contextmanager
    def writing_shards(self, name: str, series: str, shards: str, wanted: set[str]) -> Iterator[Path]:
        """Yield a local folder for this rank's shards, and then send them. The arguments are the writer's plan."""
        own = [order for order in self.outbox.orders.copy() if (order.action, order.series) == ("put_shards", series)]
        self.outbox.cancel([order for order in own if order.shards not in wanted])
        self._serial += 1
        order = Order(action="put_shards", url=str(self), name=name, series=series, serial=self._serial, shards=shards)
        with self._giving(order) as path:
            yield path

    def delete(self, name: str, series: str | None = None) -> None:
        with self._giving(self._order("delete", name, series or self._series_of(name))):
            pass

    def discard_partial(self, names: re.Pattern[str]) -> None:
        for match in self.find(names):
            if self.note(match.string) is None:
                self.delete(match.string, names.pattern)

    def move(self, name: str, home: str) -> str:
        with self._giving(self._order("move", name, self._series_of(name), home=home)):
            return home

    def _order(self, action: Any, name: str, series: str, **details: Any) -> Order:
        if not is_plain_name(name):
            raise ValueError(f"{name!r} is no name for a checkpoint inside {self}")
        return Order(action=action, url=str(self), name=name, series=series, serial=self._next_serial(), **details)

    def _next_serial(self) -> int:
        if self._serial < SERIALS_PER_TICKET:  # The saver was made in another process.
            self.open()
        self._serial += 1
        return self._serial

    def _series_of(self, name: str) -> str:
        return str((self.note(name) or {}).get("series", name))

    @contextmanager
    def _giving(self, order: Order) -> Iterator[Path]:
        with explain_disk_errors(self.outbox.path.parent, "XDG_CACHE_HOME"), self.outbox.giving(order) as path:
            yield path
        self._apply(order)
        if order.action in ("put", "delete"):
            self.outbox.cancel(self._outdated_by(order))
        self.outbox.wait()

    def _outdated_by(self, new: Order) -> list[Order]:
        """Return the unsent puts and deletions of the same checkpoint. What has been moved since is another."""
        earlier = [order for order in self.outbox.orders.copy() if order.name == new.name and order is not new]
        moved = max((order.serial for order in earlier if order.action == "move"), default=0)
        return [order for order in earlier if order.serial > moved and order.action != "put_shards"]

    def _apply(self, order: Order) -> None:
        if order.action == "put":
            self._notes[order.name] = order.note
        elif order.action != "put_shards":
            self._notes.pop(order.name, None)

    def _send_left(self) -> None:
        if distributed.get_world_size() == 1:  # Other ranks would be choosing their checkpoint meanwhile.
            send_left(str(self))

    def _list(self, names: re.Pattern[str]) -> list[str]:
        folders = [""]
        for _ in range(names.pattern.count("/")):
            inside = [(folder, entry) for folder in folders for entry in self._bucket.entries(folder).items()]
            folders = [f"{folder}{name}/" for folder, (name, size) in inside if size is None]
        entries = [(folder + name, size) for folder in folders for name, size in self._bucket.entries(folder).items()]
        self._subfolders.update(name for name, size in entries if size is None)
        return [name for name, size in entries if size != 0 and names.fullmatch(name)]

    def _read_note(self, name: str) -> Note | None:
        tail = self._bucket.tail(name, TAIL_BYTES) or self._bucket.tail(f"{name}/{INDEX}", TAIL_BYTES)
        return files.note_in(tail) if tail else None


Folder = LocalFolder | BucketFolder

_in_buckets: dict[tuple[int, Path], BucketFolder] = {}


def folder_at(path: Path) -> Folder:
    """Return the folder at an absolute path, which may stand for a URL."""
    key = os.getpid(), path
    if key not in _in_buckets and (url := url_of(path)):
        _in_buckets[key] = BucketFolder(path, url)
    return _in_buckets.get(key) or LocalFolder(path)


def read_checkpoint(place: StrPath, *, lazy: bool = False) -> Any:
    """Load a checkpoint by its path or URL, as `files.read_checkpoint` does. Nothing is downloaded to the disk."""
    path = local_path(place, "checkpoint")
    url = url_of(path)
    if url is None:
        return files.read_checkpoint(path, lazy=lazy)
    if unsent := _unsent_file(path):
        with suppress(FileNotFoundError):  # It has just been sent.
            return files.read_checkpoint(unsent)
    bucket, name = Bucket(url), _main_object(url)
    if name is None:
        raise FileNotFoundError(f"there is no checkpoint {url}")
    with bucket.open(name) as file:
        content = files.read_file(file, url, on_host=lazy)
    return files.state_of_index(content, path) if name == INDEX else content


def is_checkpoint(path: Path) -> bool:
    """Return whether there is a checkpoint, as a file or a whole folder, at a path that may stand for a URL."""
    url = url_of(path)
    return files.main_file(path).is_file() if url is None else _main_object(url) is not None


def _unsent_file(path: Path) -> Path | None:
    """Return where this process keeps a checkpoint that is not in the bucket yet, which may have an older one."""
    for folder in _in_buckets.copy().values():
        for order in reversed(folder.outbox.orders.copy()):
            if order.action == "put" and folder.path / order.name == path:
                if order.shards:
                    raise ConnectionError(f"{folder}/{order.name} has not reached the bucket yet")
                return order.content_in(folder.outbox.path)
    return None


def _main_object(url: str) -> str | None:
    """Return the name of a folder's index, or an empty one for a file, or None if there is neither."""
    return next((name for name in ("", INDEX) if Bucket(url).version(name) is not None), None)
