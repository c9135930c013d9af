"""A journal as readers of runs see it, how far it has been read, and whether it still begins with what was read."""

import io
import os
import zlib
from typing import BinaryIO, NamedTuple

from trackhub.journal import format2
from trackhub.journal.folder import FORMAT, GuestLog, Manifest, RunFolder
from trackhub.journal.reader import Position
from trackhub.runs import cache

ENDING_BYTES = 4096
_REWRITTEN = "old-segments"


class FileState(NamedTuple):
    """What the file system says of a segment."""

    number: int
    size: int
    modified: int


class _Rewritten(NamedTuple):
    files: list[FileState]
    lines: dict[int, bytes]


class NumberedFolder(RunFolder):
    """A run folder whose segments all read as format 3. Call `look` before each reading."""

    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path
        self.files: list[FileState] = []
        self.old_files: list[FileState] = []
        self.guest_sizes: dict[str, int] = {}
        self._guest_logs: dict[GuestLog, int] = {}
        self._rewritten: _Rewritten | None = None

    def look(self, manifest: Manifest) -> None:
        """Note how the logs stand now."""
        self._guest_logs = super().guest_logs()
        self.guest_sizes = {log.name: size for log, size in self._guest_logs.items()}
        statuses = {number: os.stat(self.segment(number)) for number in super().segments()}
        has_times = self.mirror is None  # Those of a copy are its own, and change as it is filled.
        self.files = [
            FileState(number, stat.st_size, stat.st_mtime_ns * has_times) for number, stat in statuses.items()
        ]
        is_all_old = manifest.format < FORMAT
        self.old_files = [file for file in self.files if is_all_old or file.number <= manifest.old_segments]

    def segments(self) -> list[int]:
        return [file.number for file in self.files]

    def guest_logs(self) -> dict[GuestLog, int]:
        return self._guest_logs

    def open_segment(self, number: int) -> BinaryIO:
        if not self.old_files or number > self.old_files[-1].number:
            return super().open_segment(number)
        rewritten = self._rewritten or cache.load(self, _REWRITTEN, _Rewritten)
        if rewritten is None or rewritten.files != self.old_files:
            end = Position(self.old_files[-1].number, self.old_files[-1].size)
            rewritten = _Rewritten(self.old_files, format2.rewritten(RunFolder(self.path), end))
            cache.save(self, _REWRITTEN, rewritten)
        self._rewritten = rewritten
        return io.BytesIO(rewritten.lines.get(number, b""))


class Bookmark(NamedTuple):
    """Where a reading of a run has ended, and how its logs stood when it began."""

    run_id: str = ""
    files: list[FileState] = []
    position: Position = Position()
    ending: int = 0
    """The checksum of the last bytes that were read."""
    guest_sizes: dict[str, int] = {}

    @classmethod
    def at(cls, folder: NumberedFolder, run_id: str, position: Position) -> "Bookmark":
        """Return the bookmark of a reading that has got to `position`."""
        return cls(run_id, folder.files, position, _ending(folder, position), folder.guest_sizes)

    def is_at_end(self, folder: NumberedFolder, run_id: str) -> bool:
        """Return whether the journal is as it was."""
        return (self.run_id, self.files, self.guest_sizes) == (run_id, folder.files, folder.guest_sizes)

    def holds(self, folder: NumberedFolder, run_id: str) -> bool:
        """Return whether the journal has only grown since."""
        files = folder.files[: len(self.files)]
        if run_id != self.run_id or len(files) < len(self.files) or files[:-1] != self.files[:-1]:
            return False
        if any(folder.guest_sizes.get(name, -1) < size for name, size in self.guest_sizes.items()):
            return False
        if files == self.files:
            return True
        has_grown = files[-1].number == self.files[-1].number and files[-1].size > self.files[-1].size
        return has_grown and files[-1] not in folder.old_files and _ending(folder, self.position) == self.ending


def _ending(folder: RunFolder, position: Position) -> int:
    if not position.offset:
        return 0
    with folder.open_segment(position.segment) as file:
        start = file.seek(max(position.offset - ENDING_BYTES, 0))
        return zlib.crc32(file.read(position.offset - start))
