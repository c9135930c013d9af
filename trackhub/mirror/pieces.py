"""The objects that hold a run in a bucket.

A **piece** is some bytes of logs, followed by an index of all that its writer knows of the run. Pieces are numbered in
**chains**: the owners of a run share one, and each other machine that writes has its own. A chain's last piece is its
**head**, and says where everything else lies.
"""

import re
import zlib
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import msgspec

from trackhub.journal.folder import decode_versioned

PIECES = ".trackhub"
SCRATCH = f"{PIECES}/_"
"""Begins the names of objects that are of use only while a run is opened."""
OWNER = "owner"
WRITER_LOCK = "/writer.lock"
LARGEST_PIECE = 1 << 24
LARGEST_INDEX = 1 << 26
LENGTH_BYTES = 4

_PIECE_NAME = re.compile(rf"{re.escape(PIECES)}/(owner|[0-9a-f]{{16}})-([0-9]{{10}})")
_SEGMENT = r"journal/[0-9]{4,9}\.jsonl"
_GUEST_LOG = r"journal/[0-9a-f]{8}/[0-9]{1,9}-[0-9a-f]{1,32}\.[a-z]{1,9}\.jsonl"
_NOTE = r"run\.json|import\.json|journal/place\.json|(labels|delivery)/\w[\w.-]{0,200}\.json|blobs/[\w-]{1,99}\.pruned"


def _matching(pattern: str) -> msgspec.Meta:
    return msgspec.Meta(pattern=rf"\A(?:{pattern})\Z")


# Anyone may have written an index, so each name in it that becomes a path has a fixed form.
Size = Annotated[int, msgspec.Meta(ge=0, le=2**40)]
RunId = Annotated[str, _matching("([0-9a-f]{8,32})?")]
Suffix = Annotated[str, _matching("(~[0-9]{1,9})?")]
NoteName = Annotated[str, _matching(f"{_NOTE}|{_SEGMENT}")]
BlobName = Annotated[str, _matching(r"blobs/[\w-]{1,99}")]


class Extent(NamedTuple):
    """Bytes that lie in an object from `start` on, and in their log from `offset` on."""

    piece: Annotated[str, _matching(f"{_PIECE_NAME.pattern}|{_SEGMENT}|{_GUEST_LOG}")]
    start: Size
    size: Size
    offset: Size = 0

    @property
    def end(self) -> int:
        return self.offset + self.size


class Log(msgspec.Struct):
    """A segment or a guest's log: where it belongs, and where its bytes are."""

    run: RunId
    name: Annotated[str, _matching(f"{_SEGMENT}|{_GUEST_LOG}")]
    extents: list[Extent]

    @property
    def size(self) -> int:
        return max((extent.end for extent in self.extents), default=0)


class Note(NamedTuple):
    """A small file. Of the chains that have it, the one with the highest version is right."""

    version: int
    text: str


class Index(msgspec.Struct, omit_defaults=True):
    """What a piece says of a run, and of those that were set aside from it."""

    format: int
    writer: str = ""
    """The id of the copy that has written it."""
    first: int = 0
    """The number of the first piece that this writer has added to the chain."""
    time: float = 0.0
    """When it was written. A reader whose clock may differ puts its own time here."""
    locks: list[str] = []
    """Those that live processes held, each after the suffix of its folder."""
    runs: dict[Suffix, RunId] = {}
    """Which run each folder holds, by what follows the name of the first: nothing, `~1`, and so on."""
    logs: dict[str, Log] = {}
    """By what a move leaves as it is: a segment's first line, or the name of a guest's log."""
    notes: dict[RunId, dict[NoteName, Note]] = {}
    """By run. Those with no run belong to the first folder, whichever it holds."""
    overviews: dict[RunId, list[Extent]] = {}
    """Each run's overview as it was at several times, the latest last, compressed."""
    unsent_blobs: dict[BlobName, Size] = {}
    """Those that the logs name, and that the writer has yet to upload, each with the number of its files."""
    lost_blobs: list[BlobName] = []
    """Those that went with an earlier writer's machine."""

    @property
    def is_at_work(self) -> bool:
        """Whether its writer had more to do, and so was to write another."""
        return bool(self.locks or self.unsent_blobs)


class Head(msgspec.Struct):
    """A chain's last piece."""

    number: int
    index: Index


def piece_name(chain: str, number: int) -> str:
    """Return a piece's name below the run's URL."""
    return f"{PIECES}/{chain}-{number:010d}"


def parse_name(name: str) -> tuple[str, int] | None:
    """Return the chain and the number of a piece, or None for any other object."""
    match = _PIECE_NAME.fullmatch(name)
    return match and (match[1], int(match[2]))


def is_segment(name: str) -> bool:
    """Return whether a log's name is that of one of the owner's."""
    return name.count("/") == 1


def encode_index(index: Index) -> bytes:
    """Return what a piece ends in: the index, and then its length."""
    packed = zlib.compress(msgspec.json.encode(index))
    return packed + len(packed).to_bytes(LENGTH_BYTES)


def index_length(tail: bytes) -> int:
    """Return how many of a piece's last bytes `decode_index` needs."""
    return min(int.from_bytes(tail[-LENGTH_BYTES:]), LARGEST_INDEX) + LENGTH_BYTES


def decode_index(tail: bytes, url: str) -> Index:
    """Return the index in a piece's last bytes. Raises `ValueError` if it is damaged or too new."""
    return decode_versioned(inflated(tail[-index_length(tail) : -LENGTH_BYTES]), Index, url)


def inflated(packed: bytes) -> bytes:
    """Undo zlib's compression. What is damaged or too large comes out cut short."""
    try:
        return zlib.decompressobj().decompress(packed, LARGEST_INDEX)
    except zlib.error:
        return b""


def pieces_to_absorb(sizes: Mapping[str, int], new: int, growth: int) -> set[str]:
    """Return the latest pieces of a chain that the next one, with `new` bytes of its own, is to replace.

    It replaces a piece only if it is `growth` times as large. So a chain has few pieces, and a byte is sent few times.
    """
    names, total, count = sorted(sizes, reverse=True), new, 0
    for seen, name in enumerate(names, 1):
        total += sizes[name]
        if total > LARGEST_PIECE:
            break
        if total >= sizes[name] * (2 if total > LARGEST_PIECE // 2 else growth):
            count = seen
    return set(names[:count])
