"""The records of an event file: each is a length, its checksum, an event and its checksum."""

import functools
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

BLOCK_BYTES = 1 << 18
MAX_EVENT_BYTES = 1 << 29
CRC_MASK_DELTA = 0xA282EAD8  # The format stores each CRC rotated, plus this.
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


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
        length_checksums: dict[int, int] = {}
        start = 0
        while start + _HEADER.size <= len(block):
            length, checksum = _HEADER.unpack_from(block, start)
            if length_checksums.get(length) != checksum:
                if length > MAX_EVENT_BYTES or _masked(crc32c(block[start : start + 8])) != checksum:
                    self.trouble = "damaged"
                    break
                length_checksums[length] = checksum
            end = start + _HEADER.size + length
            if end + _FOOTER.size > len(block):
                return events, start, end + _FOOTER.size - start
            event = block[start + _HEADER.size : end]
            if _masked(crc32c(event)) != _FOOTER.unpack_from(block, end)[0]:
                self.trouble = "damaged"
                break
            events.append(event)
            start = end + _FOOTER.size
        return events, start, 0


def framed(events: Iterable[bytes]) -> bytes:
    """Return events as records of the file."""
    from google_crc32c import value as crc32c

    @functools.cache
    def header(length: int) -> bytes:
        return _HEADER.pack(length, _masked(crc32c(length.to_bytes(8, "little"))))

    return b"".join([header(len(event)) + event + _FOOTER.pack(_masked(crc32c(event))) for event in events])


def _masked(crc: int) -> int:
    return (((crc >> 15) | (crc << 17)) + CRC_MASK_DELTA) & 0xFFFFFFFF
