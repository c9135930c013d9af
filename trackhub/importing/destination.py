"""The run folder that an imported run goes to, and the note in it of how far the import has got."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from trackhub.delivery.target import Target
from trackhub.importing.numbering import Numbering
from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import RunFolder, write_json
from trackhub.journal.labels import LabelChange
from trackhub.journal.lineage import numbers
from trackhub.journal.records import End, Entry, Logged, Place, Resume, Scalars, Start, Summary
from trackhub.journal.writer import JournalWriter
from trackhub.runs.loading import read_curves
from trackhub.session.requests import Publish, Relabel
from trackhub.session.writer import Listener, RunWriter
from trackhub.sources.base import NewProcess, Retraction
from trackhub.sources.trainings import Beginning

LEDGER_NAME = "import.json"
STATISTICS: dict[str, Callable[[Any], Any]] = {"min": np.fmin.reduce, "max": np.fmax.reduce, "mean": np.mean}


class Seat(msgspec.Struct):
    """That a run was the last training in a file, which a resumed job may begin anew."""

    place: int
    """A checksum of the file's path."""
    digest: str
    """What the run was last found under."""
    beginning: Beginning
    """Under checksums of the keys."""
    time: float


class Ledger(msgspec.Struct):
    """What earlier imports have taken of a run."""

    source: str
    renames: dict[str, str]
    version: str | None = None
    state: dict[str, Any] = {}
    """The source's own."""
    settings: dict[str, int] = {}
    """A checksum of each param, final value, axis and label, so that only changes are written."""
    end: Place | None = None
    """Where the records end that `state` covers."""
    awaits_evidence: bool = False
    """Whether a process has begun whose points have yet to show whether it resumes."""
    last_time: float = 0.0
    ending: tuple[str, bool] | None = None
    last_point: Place = Place(0, 0)
    numbering: Numbering = msgspec.field(default_factory=Numbering)
    missing: list[str] = []
    """The files that the run names and lacked, relative to its path."""
    seat: Seat | None = None


def read_ledger(path: Path, source: str, renames: Mapping[str, str]) -> Ledger:
    """Return the ledger of a run folder, or a new one. Raises `ValueError` if the run cannot be added to."""
    folder = RunFolder(path)
    if not folder.inside(LEDGER_NAME).exists():
        return Ledger(source, dict(renames), end=Place(0, 0))
    try:
        ledger = msgspec.json.decode(folder.inside(LEDGER_NAME).read_bytes(), type=Ledger)
    except UNREADABLE as error:
        raise ValueError(f"{path / LEDGER_NAME} is damaged ({error}): delete {path} to import the run anew") from None
    if renames and ledger.renames != renames:
        raise ValueError(f"it was imported with other renames: delete {path} to import it anew")
    return ledger


class Destination:
    """Writes an imported run. The folder is made, and an attempt begun, only when there is something to write."""

    def __init__(self, path: Path, name: str, targets: Sequence[Target], ledger: Ledger) -> None:
        self.path = path
        self.ledger = ledger
        self.start_time: float | None = None
        """When the attempt began, which is to be set before the first write."""
        self._name = name
        self._targets = targets
        self._writer: RunWriter | None = None
        self._seq = numbers()

    @property
    def is_open(self) -> bool:
        """Whether an attempt has begun, and has not been ended."""
        return self._writer is not None

    def _opened(self) -> RunWriter:
        if self._writer is None:
            start = Start(self.start_time or time.time(), uuid.uuid4().hex)
            stored = [target.stored(settled=True) for target in self._targets]
            journal = JournalWriter(RunFolder(self.path), start, self._name, stored)
            journal.name_targets()
            self._writer = RunWriter(journal, "continue", Listener(), journal.folder.path.parent)
            self._writer.write([Publish(start.time, trains=True)])
            earlier = self._writer.earlier
            was_killed = not self._writer.is_new and earlier.training.end is None and earlier.training.script is None
            if was_killed and self.ledger.end is not None:  # What an import wrote after its ledger comes again.
                self._writer.write([Resume(start.time, self._next_place(journal), self.ledger.end, earlier.step or 0)])
        return self._writer

    def _next_place(self, journal: JournalWriter) -> Place:
        return Place(journal.position.segment, next(self._seq))

    def add_blob(self, filename: str, write: Callable[[Path], object]) -> str:
        """Have `write` fill a new file, and return its path within the run folder."""
        return self._opened().journal.add_blob(filename, write)

    def label(self, change: LabelChange) -> None:
        """Change the run's labels, except for those that were since changed by hand."""
        self._opened().write([Relabel(0, msgspec.structs.replace(change, by_logger=True))])

    def append(self, records: Sequence[Any]) -> None:
        """Number records, and add them to the journal."""
        writer = self._opened()
        journal, ready = writer.journal, []
        last_seq = None
        for record in records:
            if type(record) is Scalars:
                record.seq = last_seq = next(self._seq)
            else:
                record = self._prepared(record, journal)
            ready.append(record)
        writer.write(ready)
        if last_seq is not None:
            self.ledger.last_point = Place(journal.position.segment, last_seq)

    def _prepared(self, record: Any, journal: JournalWriter) -> Any:
        if isinstance(record, Retraction):
            return Resume(record.time, self._next_place(journal), self.ledger.last_point, record.step)
        if isinstance(record, Logged | NewProcess):
            record.seq = next(self._seq)
        return journal.seal_blob(record) if record._has_blob and record.path is not None else record

    def commit(self) -> None:
        """Put all that was written on disk, and only then the ledger, so that a crash loses nothing."""
        if self._writer is not None:
            self._writer.journal.sync()
            self.ledger.end = self._next_place(self._writer.journal)
            self.ledger.awaits_evidence = self._writer.awaits_evidence
        if RunFolder(self.path).is_run():
            write_json(RunFolder(self.path).inside(LEDGER_NAME), self.ledger)

    def close(self, end: End) -> None:
        """End the attempt."""
        try:
            self.append([*self._statistics_in_force(end.time), end])
            self.commit()
            if self._writer is not None:
                self._writer.overviews.read(saves=True)
        finally:
            self.abandon()

    def _statistics_in_force(self, time: float) -> list[Summary]:
        """After a resume, a result such as W&B's `loss.min` covers superseded points, or only the last process."""
        run = self._writer and self._writer.overviews.read()
        if not run or not run.resumes:
            return []
        parts = [key.rpartition(".") for key in run.summary]
        wanted = [(key, name) for key, _, name in parts if name in STATISTICS and key in run.curves]
        if not wanted:
            return []
        curves = read_curves(self.path, {key for key, _ in wanted})
        return [Summary(time, {f"{key}.{name}": float(STATISTICS[name](curves[key].values)) for key, name in wanted})]

    def abandon(self) -> None:
        """Let go of the folder. Without an ending, the next import supersedes all that came after the last commit."""
        if self._writer is not None:
            self._writer.journal.close()
        self._writer = None


class NoDestination(Destination):
    """Writes nothing, for a dry run."""

    def add_blob(self, filename: str, write: Callable[[Path], object]) -> str:
        return filename

    def label(self, change: LabelChange) -> None:
        pass

    def append(self, records: Sequence[Entry]) -> None:
        pass

    def commit(self) -> None:
        pass
