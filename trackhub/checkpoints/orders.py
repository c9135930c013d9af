"""The changes that a job makes to a folder of checkpoints in a bucket, and what keeps an earlier job from making any.

A job takes a ticket when it starts, which is higher than all before. With each change it claims the names of one
handler, a series, for its ticket. A job that finds a higher claim changes nothing more.
"""

import hashlib
import re
import time
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from trackhub.mirror.bucket import Bucket
from trackhub.mirror.copy import copy_at
from trackhub.mirror.exchange import Exchange
from trackhub.session.lifetime import open_sessions
from trackhub.session.session import mirror_journals

INDEX = "index.pt"
SHARDS_PREFIX = "shards-"
SERIALS_PER_TICKET = 10**9
TAIL_BYTES = 4096
"""The end of a checkpoint that holds its note."""
_JOBS = ".jobs"
_SHARD = re.compile(rf"{SHARDS_PREFIX}([0-9a-f]+)/.+")


class BlockedError(OSError):
    """The bucket is in order, but a change cannot be made."""


def _open_runs() -> list[str]:
    """Return the local copies of the runs in buckets that this process owns."""
    return [str(session.mirror.copy.home) for session in open_sessions() if session.mirror and session.is_owner]


@dataclass(eq=False, kw_only=True)
class Order:
    """One change to the checkpoint `name` in the folder `url`. Carrying it out bears repeating."""

    action: Literal["put", "put_shards", "move", "delete"]
    url: str
    name: str
    series: str
    serial: int
    """Rises with each order, also from job to job. Shards are named by one, so an order can spare later shards."""
    note: dict[str, Any] = field(default_factory=dict)
    is_folder: bool = False
    """Whether what is put is the index of a folder."""
    shards: str = ""
    """The subfolder of shards that is put, or that the index which is put names."""
    shard_files: list[str] = field(default_factory=list)
    """What all ranks together put into that subfolder."""
    home: str = ""
    """The folder to move to."""
    runs: list[str] = field(default_factory=_open_runs)
    """Their points go first, also once their loggers have closed."""

    @property
    def has_content(self) -> bool:
        return self.action in ("put", "put_shards")

    def carry_out(self, content: Path) -> None:
        """Make the change, or raise. `content` is the file or the shards to put."""
        bucket = Bucket(self.url)
        if self.action == "put_shards":
            for file in sorted(content.iterdir()):
                bucket.upload(file, f"{self.name}/{self.shards}/{file.name}")
            return
        self._send_points()
        if self.action == "put":
            self._put(bucket, content)
            return
        objects = self._objects(bucket)
        self._claim(bucket)
        if self.action == "move" and objects:
            self._copy(bucket, objects)
        _delete(bucket, objects)

    def _send_points(self) -> None:
        if not mirror_journals():
            raise ConnectionError("the run's points must reach their bucket first, and have not")
        for home in set(self.runs) - set(_open_runs()):
            copy = copy_at(Path(home))
            Exchange(copy).make()
            if not copy.state.owns:
                raise BlockedError(f"another job has taken over the run {copy.bucket.url}")

    def _put(self, bucket: Bucket, content: Path) -> None:
        file, target = (content / INDEX, f"{self.name}/{INDEX}") if self.is_folder else (content, self.name)
        version = bucket.version(target)  # Before the claim: what a later job writes after that makes the upload fail.
        earlier = [name for name in self._objects(bucket) if name != target]
        self._claim(bucket)
        if self.shards and not set(self.shard_files) <= set(bucket.files(f"{self.name}/{self.shards}")):
            raise BlockedError("the shards of other ranks have not arrived")
        bucket.replace(file, target, version)
        _delete(bucket, [name for name in earlier if not name.startswith(f"{self.name}/{self.shards}/")])

    def _objects(self, bucket: Bucket) -> list[str]:
        """Return the objects under the checkpoint's name, but no later shards. The one that makes it whole is first."""
        inside = bucket.files(self.name)
        shards = [found[0] for found in map(_SHARD.fullmatch, inside) if found and int(found[1], 16) < self.serial]
        objects = [f"{self.name}/{name}" for name in (INDEX, *shards) if name in inside]
        return objects if bucket.version(self.name) is None else [self.name, *objects]

    def _copy(self, bucket: Bucket, objects: list[str]) -> None:
        home, whole = self.home, bucket.tail(objects[0], TAIL_BYTES)
        while bucket.tail(f"{home}/{objects[0]}", TAIL_BYTES) not in (None, whole):
            home += "+"
        for name in reversed(objects):
            bucket.copy(name, f"{home}/{name}")

    def _claim(self, bucket: Bucket) -> None:
        folder = f"{_JOBS}/{hashlib.sha256(self.series.encode()).hexdigest()[:16]}"
        own, claims = self.serial // SERIALS_PER_TICKET, _tickets_in(bucket, folder)
        if max(claims, default=0) > own:
            raise BlockedError("a job that started later saves there under the same names")
        if own not in claims:
            bucket.put(f"{folder}/{own}", b"")
            bucket.delete(f"{folder}/{ticket}" for ticket in claims)

    def content_in(self, outbox: Path) -> Path:
        """Return where the content is kept until it is sent."""
        return outbox / str(self.serial) / PurePosixPath(self.name).name


def take_ticket(bucket: Bucket, own: int) -> int:
    """Return a ticket above those of all other jobs: `own`, if it still is. This also shows that writing is allowed."""
    tickets = _tickets_in(bucket, _JOBS)
    if own == max(tickets, default=None):
        return own
    # The clock only keeps the order where checkpoints were copied here without their tickets.
    ticket = max(int(time.time()), own + 1, *(each + 1 for each in tickets))
    while not bucket.create(f"{_JOBS}/{ticket}", b""):
        ticket += 1
    bucket.delete(f"{_JOBS}/{each}" for each in tickets)
    return ticket


def _tickets_in(bucket: Bucket, folder: str) -> list[int]:
    objects = [name for name, size in bucket.entries(folder).items() if size is not None]
    return [int(name) for name in objects if re.fullmatch(r"[1-9][0-9]{0,17}", name)]


def _delete(bucket: Bucket, objects: list[str]) -> None:
    """Delete the first object before the others, so that no part of a checkpoint passes for a whole one."""
    bucket.delete(objects[:1])
    bucket.delete(objects[1:])
