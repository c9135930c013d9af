"""Checking the `.wandb` file of an offline run. After one failed write the SDK writes no more, and says nothing.

The file is a header and then blocks of chunks. A record that does not fit in its block continues in the next one.
"""

import struct
from pathlib import Path

FILE_HEADER_BYTES = 7
BLOCK_BYTES = 32768
CHUNK_HEADER = struct.Struct("<IHB")  # A checksum, the length and the kind.
WHOLE_RECORD = 1
LAST_PART = 4
MAX_CLOSING_RECORD_BYTES = 64


def is_complete(log: Path) -> bool:
    """Return whether the file's last block shows that the run has exited."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = _last_block(log)
    while len(rest) >= CHUNK_HEADER.size:
        _, length, kind = CHUNK_HEADER.unpack_from(rest)
        end = CHUNK_HEADER.size + length
        if len(rest) < end:
            return False
        chunk = rest[CHUNK_HEADER.size : end]
        rest = rest[end:]
        if kind == WHOLE_RECORD and Record.FromString(chunk).HasField("exit"):
            return True
        if kind == LAST_PART and length < MAX_CLOSING_RECORD_BYTES and not rest:  # It began in the block before.
            return True
    return False


def _last_block(log: Path) -> bytes:
    start = (log.stat().st_size - 1) // BLOCK_BYTES * BLOCK_BYTES
    with log.open("rb") as file:
        file.seek(max(FILE_HEADER_BYTES, start))
        return file.read()
