"""The records of a `.wandb` file. They are cut into chunks, none of which crosses the end of a block."""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

FILE_HEADER = b":W&B\xe1\xbe\x00"
BLOCK_BYTES = 32_768
MAX_RECORD_BYTES = 1 << 28
WHOLE, FIRST, MIDDLE, LAST = 1, 2, 3, 4
_CHUNK_HEADER = struct.Struct("<IHB")


class RecordFile:
    """Reads the records from an offset on, up to the end of the file or the first that is not whole."""

    def __init__(self, path: Path, offset: int) -> None:
        self.path = path
        self.offset = max(offset, len(FILE_HEADER))
        """Where the record ends that `records` has yielded last."""
        self.trouble: str | None = None
        """Once all is read: "torn" if the file ends inside a record, and "damaged" if a chunk is wrong."""

    def records(self) -> Iterator[bytes]:
        """Yield each record."""
        with self.path.open("rb") as file:
            if not FILE_HEADER.startswith(file.read(len(FILE_HEADER))):
                raise ValueError(f"{self.path} is not a W&B run file of a known version")
            file.seek(self.offset)
            record = bytearray()
            is_inside_record = False
            while self.trouble is None:
                room = -file.tell() % BLOCK_BYTES
                if room < _CHUNK_HEADER.size:
                    file.read(room)
                header = file.read(_CHUNK_HEADER.size)
                if len(header) < _CHUNK_HEADER.size:
                    self.trouble = "torn" if header or is_inside_record else None
                    return
                checksum, length, kind = _CHUNK_HEADER.unpack(header)
                data = file.read(length)
                is_in_order = kind in ((MIDDLE, LAST) if is_inside_record else (WHOLE, FIRST))
                is_inside_record = kind in (FIRST, MIDDLE)
                if len(data) < length:
                    self.trouble = "torn"
                elif zlib.crc32(bytes([kind]) + data) != checksum or not is_in_order or len(record) > MAX_RECORD_BYTES:
                    self.trouble = "damaged"
                elif kind in (WHOLE, LAST):
                    self.offset = file.tell()
                    yield bytes(record + data)
                    record.clear()
                else:
                    record += data


def last_records(path: Path) -> Iterator[bytes]:
    """Yield the records that begin in the file's last two blocks."""
    offset = max(0, (path.stat().st_size - 1) // BLOCK_BYTES - 1) * BLOCK_BYTES
    with path.open("rb") as file:
        while offset:  # A block may begin with the rest of an earlier record.
            file.seek(offset)
            _, length, kind = _CHUNK_HEADER.unpack(file.read(_CHUNK_HEADER.size).ljust(_CHUNK_HEADER.size))
            if kind not in (MIDDLE, LAST):
                break
            offset += _CHUNK_HEADER.size + length
    return RecordFile(path, offset).records()
