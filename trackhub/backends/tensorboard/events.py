"""The bytes of a TensorBoard event file."""

import functools
import math
import re
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from trackhub.journal.records import Scalars

FILE_VERSION = "brain.Event:1"
LARGEST_FLOAT32 = 3.4028235e38
FLOAT32_BYTES = 4
_LABEL = re.compile(r"\.trackhub-(\w{8})")

# In protobuf, each field starts with a byte that holds its number and its wire type.
_EVENT_WALL_TIME = b"\x09"
_EVENT_STEP = b"\x10"
_EVENT_SUMMARY = b"\x2a"
_SUMMARY_VALUE = b"\x0a"
_VALUE_TAG = b"\x0a"
_VALUE_SIMPLE_VALUE = b"\x15"

# Where the time and the values go among the fields of a layout.
_TIME_FIELD = 1
_VALUE_FIELDS = slice(3, None, 2)


def new_event_file(folder: Path, label: str) -> BinaryIO:
    """Create an event file that sorts after all others in the folder, even if this machine's clock is behind."""
    stamp = int(time.time())
    for path in folder.glob("events.out.tfevents.*"):
        earlier = path.name.split(".")[3]
        if earlier.isdecimal():
            stamp = max(stamp, int(earlier) + 1)
    return (folder / f"events.out.tfevents.{stamp}.trackhub-{label}").open("xb")


def event_files(folder: Path) -> dict[Path, str]:
    """Return our event files in the folder, each with the label of its run."""
    return {path: found[1] for path in folder.glob("events.out.tfevents.*") if (found := _LABEL.search(path.name))}


def labels_in(folder: Path) -> set[str]:
    """Return the labels of the runs that have event files in the folder."""
    return set(event_files(folder).values())


def scalar_encoder(tags: tuple[str, ...]) -> Callable[[Scalars], bytes]:
    """Return a function that encodes a record with these tags as an `Event`, several times faster than protobuf."""
    pack, constants = _layout(tags)
    fields: list[Any] = list(constants)

    def encode(record: Scalars) -> bytes:
        fields[_TIME_FIELD] = record.time
        fields[_VALUE_FIELDS] = record.values.values()
        try:
            return pack(*fields) + _varint(record.step)
        except OverflowError:
            fields[_VALUE_FIELDS] = map(_within_float32, record.values.values())
            return pack(*fields) + _varint(record.step)

    return encode


def _within_float32(value: float) -> float:
    """Return the value, or an infinity if it is too large for a float32."""
    return value if abs(value) < LARGEST_FLOAT32 else value * math.inf


@functools.lru_cache(maxsize=64)
def _layout(tags: tuple[str, ...]) -> tuple[Callable[..., bytes], tuple[bytes | None, ...]]:
    """Return the function that packs an event with these tags, and its fields, with None for each number.

    An event is constant bytes around its time and its values. Its step, whose width varies, is appended afterwards.
    """
    before_values = []
    for tag in tags:
        name = tag.encode()
        content = _VALUE_TAG + _varint(len(name)) + name + _VALUE_SIMPLE_VALUE
        before_values.append(_SUMMARY_VALUE + _varint(len(content) + FLOAT32_BYTES) + content)
    summary_size = sum(len(constant) + FLOAT32_BYTES for constant in before_values)
    constants = [*before_values, _EVENT_STEP]
    constants[0] = _EVENT_SUMMARY + _varint(summary_size) + constants[0]

    layout = struct.Struct("<1sd" + "f".join(f"{len(constant)}s" for constant in constants))
    fields: list[bytes | None] = [_EVENT_WALL_TIME]
    for constant in constants:
        fields += [None, constant]
    return layout.pack, tuple(fields)


def _varint(number: int) -> bytes:
    """Encode an int64 as protobuf does: seven bits a byte, the lowest first, with the top bit set if more follow."""
    number &= 0xFFFFFFFFFFFFFFFF
    digits = []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)
