"""Records as lines of JSON."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Union

import msgspec

from trackhub.journal.records import KINDS, Entry

UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)
"""What decoding a damaged file can raise."""

_SCALARS_START = b'{"kind":"scalars"'
_encoder = msgspec.json.Encoder()
# Lax decoding is what turns the strings "nan", "inf" and "-inf" back into floats.
_decoder: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Union[*KINDS.values()], strict=False)


class Decoded(NamedTuple):
    """What some lines hold."""

    records: list[Entry]
    damaged: int
    unknown: list[bytes]
    """Whole lines of kinds that a later trackhub wrote."""


class _AnyKind(msgspec.Struct):
    kind: str


def encode(records: Sequence[Entry]) -> bytes:
    """Return a line for each record. Numbers that are not finite become the strings "nan", "inf" and "-inf"."""
    lines = _encoder.encode_lines(records)
    if b"null" in lines:  # msgspec's spelling of every float that is not finite
        lines = _encoder.encode_lines([_spell_out(msgspec.to_builtins(record)) for record in records])
    return lines


def decode(lines: bytes) -> Decoded:
    """Decode whole lines. One that cannot be read costs only itself."""
    try:
        return Decoded(_decoder.decode_lines(lines), 0, [])
    except UNREADABLE:
        return _decode_one_by_one(lines)


def holds_only_scalars(lines: bytes) -> bool:
    """Return whether every line is a scalar record, without decoding any."""
    return lines.startswith(_SCALARS_START) and lines.count(b"\n" + _SCALARS_START) == lines.count(b"\n", 0, -1)


def _spell_out(value: object) -> object:
    if isinstance(value, dict):
        return {key: _spell_out(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spell_out(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def _decode_one_by_one(lines: bytes) -> Decoded:
    records, unknown, damaged = [], [], 0
    for line in filter(bytes.strip, lines.split(b"\n")):
        try:
            records += _decoder.decode_lines(line)
        except UNREADABLE:
            if _is_of_unknown_kind(line):
                unknown.append(line)
            else:
                damaged += 1
    return Decoded(records, damaged, unknown)


def _is_of_unknown_kind(line: bytes) -> bool:
    try:
        return msgspec.json.decode(line, type=_AnyKind).kind not in KINDS
    except UNREADABLE:
        return False
