"""Records as lines of JSON."""

import math
from collections.abc import Iterator, Sequence
from typing import Union

import msgspec

from trackhub.journal.records import KINDS, Entry, Scalars
from trackhub.journal.rows import Packed, Rows

UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)
"""What decoding a damaged file can raise."""
SCALAR_LINES = (b'{"kind":"scalars"', b'{"kind":"rows"')
"""How the lines of scalars begin."""
MEDIA_LINES = tuple(b'{"kind":"%b"' % name.encode() for name, kind in KINDS.items() if kind._collection)
FEWEST_PACKED = 32
"""Fewer points than this are as small, and as quick to read, in lines that people can read too."""
POINTS_PER_LINE = 50_000

_encoder = msgspec.json.Encoder()
# Lax decoding is what turns the strings "nan", "inf" and "-inf" back into floats.
_decoder: msgspec.json.Decoder[Entry | Packed] = msgspec.json.Decoder(Union[Packed, *KINDS.values()], strict=False)


class _AnyKind(msgspec.Struct):
    kind: str


def encode(records: Sequence[Entry]) -> bytes:
    """Return the lines of some records. Scalars share lines, and overtake media, whose `seq` has their place."""
    return b"".join(_lines(records))


def encode_rows(rows: Rows) -> bytes:
    """Return the line of some rows."""
    return _encoder.encode(rows.packed()) + b"\n"


def decode(line: bytes) -> Entry | Rows:
    """Return what a line holds. Raises one of `UNREADABLE`."""
    record = _decoder.decode(line)
    return Rows.unpacked(record) if type(record) is Packed else record  # type: ignore[return-value]


def is_of_unknown_kind(line: bytes) -> bool:
    """Return whether a line that cannot be decoded is whole, and of a kind that a later trackhub wrote."""
    try:
        return msgspec.json.decode(line, type=_AnyKind).kind not in (*KINDS, "rows")
    except UNREADABLE:
        return False


def _lines(records: Sequence[Entry]) -> Iterator[bytes]:
    scalars: list[Scalars] = []
    others: list[Entry] = []
    points = 0
    for record in records:
        if type(record) is Scalars:
            scalars.append(record)
            points += len(record.values)
            ends_line = points >= POINTS_PER_LINE
        else:
            others.append(record)
            ends_line = not record._collection
        if ends_line:
            yield _scalar_lines(scalars, points) + _plain_lines(others)
            scalars, others, points = [], [], 0
    yield _scalar_lines(scalars, points) + _plain_lines(others)


def _scalar_lines(records: list[Scalars], points: int) -> bytes:
    return _plain_lines(records) if points < FEWEST_PACKED else encode_rows(Rows.of(records))


def _plain_lines(records: Sequence[Entry]) -> bytes:
    """Numbers that are not finite become the strings "nan", "inf" and "-inf"."""
    lines = _encoder.encode_lines(records)
    if b"null" in lines:  # msgspec's spelling of every float that is not finite
        lines = _encoder.encode_lines([_spell_out(msgspec.to_builtins(record)) for record in records])
    return lines


def _spell_out(value: object) -> object:
    if isinstance(value, dict):
        return {key: _spell_out(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spell_out(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
