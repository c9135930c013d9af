"""The records of an event file: each is a length, its checksum, an event and its checksum."""

import functools
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

BLOCK_BYTES = 1 << 18
MAX_EVENT_BYTES = 1 << 29
CRC_MASK_DELTA = 0xA282EAD8  # The format stores each CRC rotated, plus this.
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_HEADER_BYTES, _FOOTER_BYTES = _HEADER.size, _FOOTER.size


class EventFile:
    """Reads the events from an offset on, up to the end of the file or the first that is not whole."""

    def __init__(self, path: Path, offset: int) -> None:
        self.path = path
        self.offset = offset
        """Where the events end that `batches` has yielded."""
        self.trouble: str | None = None
        """Once all is read: "torn" if the file ends inside an event, and "damaged" if a checksum is wrong."""

    def batches(self) -> Iterator[list[bytes]]:
        """Yield the events, some at a time."""
        with self.path.open("rb") as file:
            size = file.seek(0, 2)
            wanted = BLOCK_BYTES
            while self.offset < size and self.trouble is None:
                file.seek(self.offset)
                events, used, next_length = self._split(file.read(wanted))
                self.offset += used
                wanted = max(BLOCK_BYTES, next_length)
                if events:
                    yield events
                elif self.trouble is None and not 0 < next_length <= size - self.offset:
                    self.trouble = "torn"

    def _split(self, block: bytes) -> tuple[list[bytes], int, int]:
        """Return a block's whole events, the bytes that they take, and those of the next record if that is known."""
        from google_crc32c import value as crc32c

        events: list[bytes] = []
        checksums: list[bytes] = []
        lengths: dict[bytes, int] = {}  # By each header that has been checked.
        start, next_length, size = 0, 0, len(block)
        while (begin := start + _HEADER_BYTES) <= size:
            header = block[start:begin]
            if header not in lengths:
                length, checksum = _HEADER.unpack(header)
                if length > MAX_EVENT_BYTES or _masked(crc32c(header[:8])) != checksum:
                    self.trouble = "damaged"
                    break
                lengths[header] = length
            end = begin + lengths[header]
            if end + _FOOTER_BYTES > size:
                next_length = end + _FOOTER_BYTES - start
                break
            start = end + _FOOTER_BYTES
            events.append(block[begin:end])
            checksums.append(block[end:start])
        wrong = _masked(np.fromiter(map(crc32c, events), np.uint64)) != np.frombuffer(b"".join(checksums), "<u4")
        if wrong.any():
            self.trouble, events = "damaged", events[: wrong.argmax()]
            return events, sum(_HEADER_BYTES + len(event) + _FOOTER_BYTES for event in events), 0
        return events, start, next_length


def framed(events: Iterable[bytes]) -> bytes:
    """Return events as records of the file."""
    from google_crc32c import value as crc32c

    @functools.cache
    def header(length: int) -> bytes:
        return _HEADER.pack(length, _masked(crc32c(length.to_bytes(8, "little"))))

    return b"".join([header(len(event)) + event + _FOOTER.pack(_masked(crc32c(event))) for event in events])


def _masked(crc: Any) -> Any:
    return (((crc >> 15) | (crc << 17)) + CRC_MASK_DELTA) & 0xFFFFFFFF
