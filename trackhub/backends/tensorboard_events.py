"""The bytes of a TensorBoard event file."""

import functools
import math
import struct
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

from trackhub.journal.records import Scalars

LARGEST_FLOAT32 = 3.4028235e38


def new_event_file(folder: Path, label: str) -> BinaryIO:
    # Readers take files in the order of their names, which must hold when a resumed job's clock is behind.
    stamps = [path.name.split(".")[3] for path in folder.glob("events.out.tfevents.*.trackhub*")]
    stamp = max([int(time.time()), *(int(stamp) + 1 for stamp in stamps if stamp.isdecimal())])
    return (folder / f"events.out.tfevents.{stamp}.trackhub-{label}").open("xb")


def framed(events: Iterable[bytes]) -> bytes:
    """Each event after its length, and each of the two before its checksum."""
    from google_crc32c import value as crc32c

    def checksum(data: bytes) -> bytes:
        crc: int = crc32c(data)
        return ((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")

    @functools.cache
    def header(length: int) -> bytes:
        return length.to_bytes(8, "little") + checksum(length.to_bytes(8, "little"))

    return b"".join([part for event in events for part in (header(len(event)), event, checksum(event))])


def scalar_encoder(tags: tuple[str, ...]) -> Callable[[Scalars], bytes]:
    """Encodes records that have these tags as `Event` messages, several times faster than protobuf would."""
    pack, constants = _layout(tags)
    fields: list[Any] = list(constants)

    def encode(record: Scalars) -> bytes:
        fields[1], fields[3::2] = record.time, record.values.values()
        try:
            return pack(*fields) + _varint(record.step)
        except OverflowError:
            fields[3::2] = [value if abs(value) < LARGEST_FLOAT32 else value * math.inf for value in fields[3::2]]
            return pack(*fields) + _varint(record.step)

    return encode


@functools.lru_cache(maxsize=64)
def _layout(tags: tuple[str, ...]) -> tuple[Callable[..., bytes], tuple[bytes | None, ...]]:
    """An event is constant bytes around its time and its values; its step, whose width varies, goes last."""
    wall_time, step, summary, value, tag, simple_value = b"\x09", b"\x10", b"\x2a", b"\x0a", b"\x0a", b"\x15"
    heads = []
    for name in map(str.encode, tags):
        head = tag + _varint(len(name)) + name + simple_value
        heads.append(value + _varint(len(head) + 4) + head)
    size = sum(len(head) + 4 for head in heads)
    heads = [*heads, step]
    heads[0] = summary + _varint(size) + heads[0]
    layout = struct.Struct("<1sd" + "f".join(f"{len(head)}s" for head in heads))
    return layout.pack, (wall_time, *(field for head in heads for field in (None, head)))


def _varint(number: int) -> bytes:
    number, digits = number & 0xFFFFFFFFFFFFFFFF, []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)
