"""The kinds of record, and their form as lines of JSON."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

import msgspec

Status = Literal["running", "finished", "failed", "killed"]
MAX_STEP = 2**63 - 2
Step = Annotated[int, msgspec.Meta(ge=-MAX_STEP, le=MAX_STEP)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


class Entry(msgspec.Struct, tag_field="kind", tag=str.lower, gc=False):
    time: Seconds


class Start(Entry):
    """A writer opened the run."""


class End(Entry):
    """A writer closed the run."""

    status: Literal["finished", "failed", "killed"]


class Lost(Entry):
    """The writer could not keep this many points."""

    count: int


class Scalars(Entry):
    """Numbers at one step, by key. `time` is in seconds since the epoch, as in every record."""

    step: Step
    values: dict[str, float]


class Params(Entry):
    """Settings under flat, dotted keys. Each value is None, a bool, a finite number, a string or a list."""

    values: dict[str, Any]


class Text(Entry):
    """Plain text, which a tracker must not read as markup."""

    key: str
    step: Step
    text: str


class Histogram(Entry):
    """Counts between rising edges, and sums over the same values. NaN and infinities count in `non_finite` alone."""

    key: str
    step: Step
    edges: list[float]
    counts: list[int]
    sum: float
    sum_squares: float
    non_finite: int = 0

    def __post_init__(self) -> None:
        if not self.counts or len(self.edges) != len(self.counts) + 1:
            raise ValueError("a histogram has one more edge than counts")


class Image(Entry):
    """A PNG file at `path`."""

    key: str
    step: Step
    path: str
    width: int
    height: int


class Artifact(Entry):
    """A file or a folder at `path`."""

    key: str
    step: Step | None
    path: str


Values = Scalars | Params
Media = Text | Histogram | Image | Artifact
Data = Values | Media
Record = Start | End | Lost | Data


class _AnyKind(msgspec.Struct):
    kind: str


_KINDS = {kind.__name__.lower() for kind in get_args(Record)}
_SCALARS = b'{"kind":"scalars"'
_encoder = msgspec.json.Encoder()
# Lax decoding is what turns the strings "nan", "inf" and "-inf" back into floats.
_decoder: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record, strict=False)
_UNREADABLE = (ValueError, msgspec.DecodeError, RecursionError)


def count_points(record: Record) -> int:
    """One for each number or param, and one for a text, histogram, image or artifact."""
    if isinstance(record, Values):
        return len(record.values)
    return int(isinstance(record, Data))


def encode(records: Sequence[Record]) -> bytes:
    lines = _encoder.encode_lines(records)
    if b"null" in lines:  # msgspec's spelling of every float that is not finite
        lines = _encoder.encode_lines([_spell_out(msgspec.to_builtins(record)) for record in records])
    return lines


def _spell_out(value: object) -> object:
    if isinstance(value, dict):
        return {key: _spell_out(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spell_out(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def decode(lines: bytes) -> tuple[list[Record], int]:
    """The records of known kinds in these lines, and the number of damaged lines."""
    try:
        return _decoder.decode_lines(lines), 0
    except _UNREADABLE:
        records, damaged = [], 0
    for line in filter(bytes.strip, lines.split(b"\n")):
        try:
            records.append(_decoder.decode(line))
        except _UNREADABLE:
            damaged += not _is_of_unknown_kind(line)
    return records, damaged


def holds_only_scalars(lines: bytes) -> bool:
    """Far quicker than decoding them."""
    return lines.startswith(_SCALARS) and lines.count(b"\n" + _SCALARS) == lines.count(b"\n", 0, -1)


def _is_of_unknown_kind(line: bytes) -> bool:
    try:
        return msgspec.json.decode(line, type=_AnyKind).kind not in _KINDS
    except _UNREADABLE:
        return False
