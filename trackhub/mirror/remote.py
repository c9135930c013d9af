"""What a bucket holds of a run, by the heads of all its chains."""

import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import FORMAT, Manifest
from trackhub.journal.lock import LIVE_SECONDS
from trackhub.mirror.bucket import Bucket, in_parallel
from trackhub.mirror.files import LONGEST_FIRST_LINE, key_of
from trackhub.mirror.pieces import (
    OWNER,
    PIECES,
    Extent,
    Head,
    Index,
    Log,
    Note,
    decode_index,
    index_length,
    is_segment,
    parse_name,
    piece_name,
)

LARGEST_MANIFEST = 1 << 20
TAIL_BYTES = 1 << 16
"""So much of a head is fetched. That is mostly its index, its overview and its newest lines."""

Tails = dict[str, tuple[int, bytes]]
"""The last bytes of some pieces, each with where they start."""


class Remote(msgspec.Struct):
    """A run in a bucket, as it was at `seen_at`."""

    heads: dict[str, Head] = {}
    objects: dict[str, int] = {}
    """The size of each piece, and of whatever lies beside them."""
    seen_at: float = 0.0

    @property
    def owner(self) -> Head:
        return self.heads.get(OWNER) or Head(0, Index(FORMAT))

    @property
    def indexes(self) -> list[Index]:
        """The owner's comes first."""
        return [self.owner.index, *(head.index for chain, head in sorted(self.heads.items()) if chain != OWNER)]

    @property
    def runs(self) -> dict[str, str]:
        """Each run's id by the suffix of its folder. Until an owner has come, a guest says which there is."""
        return next((index.runs for index in self.indexes if index.runs), {})

    def logs(self) -> dict[str, Log]:
        """Return each log, with its extents in all chains."""
        logs: dict[str, Log] = {}
        for index in self.indexes:
            for key, log in index.logs.items():
                if index is self.owner.index or not is_segment(log.name):
                    logs.setdefault(key, Log(log.run, log.name, [])).extents += log.extents
        return logs

    def extents_of(self, key: str) -> Iterator[Extent]:
        """Yield the extents of one log."""
        return (extent for index in self.indexes if key in index.logs for extent in index.logs[key].extents)

    def notes(self) -> dict[tuple[str, str], Note]:
        """Return the latest version of each small file, by its run and its name."""
        runs, notes = self.runs, dict[tuple[str, str], Note]()
        for index in self.indexes:
            for run, named in index.notes.items():
                is_known = run in ("", *runs.values())
                for name, note in named.items():
                    # A guest that came first has made a run of its own, which the owner's then replaced.
                    key = (run if is_known else runs.get("", ""), name)
                    if (is_known or name.startswith("labels/")) and note.version > notes.get(key, (0,))[0]:
                        notes[key] = note
        return notes

    def has_lost(self, extent: Extent) -> bool:
        """Return whether somebody has deleted the piece that an extent of the owner's chain lies in."""
        return extent.piece.startswith(PIECES) and extent.piece not in self.objects

    @property
    def has_lost_pieces(self) -> bool:
        return any(self.has_lost(extent) for log in self.owner.index.logs.values() for extent in log.extents)

    def is_live(self, index: Index) -> bool:
        """Return whether the writer of a head had not been silent for long."""
        return self.seen_at < index.time + LIVE_SECONDS


def look(bucket: Bucket, before: Remote, *, only_owner: bool = False) -> tuple[Remote, Tails]:
    """List a run's pieces, and fetch the heads that are new."""
    try:
        return _look(bucket, before, only_owner)
    except FileNotFoundError:  # A head was replaced meanwhile.
        return _look(bucket, before, only_owner)


def _look(bucket: Bucket, before: Remote, only_owner: bool) -> tuple[Remote, Tails]:
    seen_at = time.time()
    objects = {f"{PIECES}/{name}": size for name, size in bucket.files(PIECES).items()}
    # SeaweedFS stores an empty object if its writer is cut off after the request's headers.
    numbers = dict(sorted(piece for name, size in objects.items() if size and (piece := parse_name(name))))
    heads = {chain: head for chain, head in before.heads.items() if chain in numbers}
    tails: Tails = {}

    def fetch(chain: str) -> None:
        name = piece_name(chain, numbers[chain])
        size = objects[name]
        tail = bucket.get(name, max(size - TAIL_BYTES, 0), size)
        if len(tail) < index_length(tail) <= size:
            tail = bucket.get(name, size - index_length(tail), size)
        index = decode_index(tail, f"{bucket.url}/{name}")
        if index.is_at_work and abs(seen_at - index.time) > LIVE_SECONDS / 2:  # It is silent, or a clock is wrong.
            index.time = time.time() - bucket.age(name)
        heads[chain] = Head(numbers[chain], index)
        tails[name] = size - len(tail), tail

    def is_new(chain: str) -> bool:
        name = piece_name(chain, numbers[chain])
        return chain not in heads or heads[chain].number != numbers[chain] or before.objects.get(name) != objects[name]

    in_parallel(fetch, [chain for chain in numbers if is_new(chain) and (chain == OWNER or not only_owner)])
    if OWNER not in heads and (uploaded := _uploaded_folder(bucket)):
        heads[OWNER] = Head(0, uploaded)
    return Remote(heads, objects, seen_at), tails


def _uploaded_folder(bucket: Bucket) -> Index | None:
    """Return an index of a run folder that was copied into the bucket as it is, if there is one."""
    try:
        manifest = bucket.get("run.json", 0, LARGEST_MANIFEST)
        run = msgspec.json.decode(manifest, type=Manifest).id
    except (FileNotFoundError, *UNREADABLE):
        return None
    sizes = {"run.json": len(manifest)}
    for part in ("journal", "labels", "delivery"):
        sizes |= {f"{part}/{name}": size for name, size in bucket.files(part).items()}
    logs, notes = {}, {}
    for name, size in sizes.items():
        if size and name.endswith(".jsonl"):
            key = key_of(name, bucket.get(name, 0, min(size, LONGEST_FIRST_LINE)))
            logs[key] = Log(run, name, [Extent(name, 0, size)])
        elif size and name.endswith(".json"):
            notes[name] = Note(1, bucket.get(name, 0, size).decode(errors="replace"))
    index = Index(FORMAT, runs={"": run}, logs={key: log for key, log in logs.items() if key}, notes={run: notes})
    with suppress(msgspec.ValidationError):  # This checks the names.
        return msgspec.convert(msgspec.to_builtins(index), Index)
    raise ValueError(f"{bucket.url} has files among those of its journal that belong to no run")
