"""The run folder that an imported run goes to, and the note in it of how far the import has got."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from trackhub.delivery.target import Target
from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import RunFolder, write_json
from trackhub.journal.labels import LabelChange
from trackhub.journal.records import End, Entry, Rewind
from trackhub.journal.writer import JournalWriter

LEDGER_NAME = "import.json"


class Ledger(msgspec.Struct):
    """What earlier imports have taken of a run."""

    source: str
    renames: dict[str, str]
    version: str | None = None
    state: dict[str, Any] = {}
    """The source's own."""
    settings: dict[str, int] = {}
    """A checksum of each param, final value, axis and label, so that only changes are written."""
    last_steps: dict[str, int] = {}
    """The highest step of each curve, so that a later import can say when it goes back."""
    last_time: float = 0.0
    ending: tuple[str, bool] | None = None


def read_ledger(path: Path, source: str, renames: Mapping[str, str]) -> Ledger:
    """Return the ledger of a run folder, or a new one. Raises `ValueError` if the run cannot be added to."""
    folder = RunFolder(path)
    if not folder.inside(LEDGER_NAME).exists():
        return Ledger(source, dict(renames))
    try:
        ledger = msgspec.json.decode(folder.inside(LEDGER_NAME).read_bytes(), type=Ledger)
    except UNREADABLE as error:
        raise ValueError(f"{path / LEDGER_NAME} is damaged ({error}): delete {path} to import the run anew") from None
    if renames and ledger.renames != renames:
        raise ValueError(f"it was imported with other renames: delete {path} to import it anew")
    return ledger


class Destination:
    """Writes an imported run. The folder is made, and an attempt begun, only when there is something to write."""

    def __init__(self, path: Path, name: str, targets: Sequence[Target]) -> None:
        self.path = path
        self.start_time: float | None = None
        """When the attempt began, which is to be set before the first write."""
        self._name = name
        self._targets = targets
        self._writer: JournalWriter | None = None
        self._unsynced_blobs: list[str] = []

    @property
    def is_open(self) -> bool:
        """Whether an attempt has begun, and has not been ended."""
        return self._writer is not None

    def _opened(self) -> JournalWriter:
        if self._writer is None:
            start_time = self.start_time or time.time()
            stored = [target.stored(settled=True) for target in self._targets]
            self._writer = JournalWriter(self.path, self._name, stored, start_time=start_time)
            if self._writer.earlier_status is not None:  # The source goes on: nothing is to be taken for a resume.
                self._writer.append([Rewind(start_time, None)])
        return self._writer

    def add_blob(self, filename: str, write: Callable[[Path], object]) -> str:
        """Have `write` fill a new file, and return its path within the run folder."""
        self._unsynced_blobs.append(self._opened().add_blob(filename, write))
        return self._unsynced_blobs[-1]

    def label(self, change: LabelChange) -> None:
        """Change the run's labels, except for those that were since changed by hand."""
        self._opened().label(msgspec.structs.replace(change, by_logger=True))

    def append(self, records: Sequence[Entry]) -> None:
        """Add records to the journal."""
        self._opened().append(records)

    def commit(self, ledger: Ledger) -> None:
        """Put all that was written on disk, and only then the ledger, so that a crash loses nothing."""
        if self._writer is not None:
            while self._unsynced_blobs:
                self._writer.sync_blob(self._unsynced_blobs.pop())
            self._writer.sync()
        if RunFolder(self.path).is_run():
            write_json(RunFolder(self.path).inside(LEDGER_NAME), ledger)

    def close(self, end: End, ledger: Ledger) -> None:
        """End the attempt."""
        try:
            self.append([end])
            self.commit(ledger)
        finally:
            if self._writer is not None:
                self._writer.close()
            self._writer = None


class NoDestination(Destination):
    """Writes nothing, for a dry run."""

    def add_blob(self, filename: str, write: Callable[[Path], object]) -> str:
        return filename

    def label(self, change: LabelChange) -> None:
        pass

    def append(self, records: Sequence[Entry]) -> None:
        pass

    def commit(self, ledger: Ledger) -> None:
        pass
