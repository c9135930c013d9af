"""Taking one run's records from its source."""

import os
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trackhub.capture.limits import MAX_KEY_LENGTH
from trackhub.capture.params import ParamCapture
from trackhub.importing.destination import Destination
from trackhub.importing.media import stored
from trackhub.importing.renaming import KeyCollisionError, Names
from trackhub.journal.labels import LabelChange
from trackhub.journal.records import MAX_STEP, MAX_TIME, Axis, End, Entry, Labels, Params, Provenance, Scalars, Summary
from trackhub.session.labels import label_change
from trackhub.settings import read_settings
from trackhub.sources.base import NewProcess, SourceRun
from trackhub.support.secrets import Masker

RECORDS_PER_WRITE = 5_000
COMMIT_SECONDS = 5.0


@dataclass
class ImportedRun:
    """What an import did with one run."""

    name: str
    """The run's name."""
    source: str
    """The name of its format."""
    path: Path | None = field(default=None, init=False)
    """Its run folder, or None if it has none: it held nothing, or this was a dry run."""
    added: Counter[str] = field(default_factory=Counter, init=False)
    """What was new, by kind: "points", "params", "images" and so on."""
    left_out: Counter[str] = field(default_factory=Counter, init=False)
    """What could not be taken."""
    error: str | None = field(default=None, init=False)
    """Why it could not be read to its end. What came before is kept."""
    is_delivered: bool | None = field(default=None, init=False)
    """Whether every backend has it all; None if none was asked for."""


def _may_share_a_row(first: Entry, second: Entry) -> bool:
    """A source notes a row only after all its records, so a commit between two would have the first taken twice."""
    return all(getattr(first, name, None) == getattr(second, name, None) for name in ("time", "step"))


class RunImport:
    """Checks, renames and masks the records of one run, and writes those that are new."""

    def __init__(self, destination: Destination, params: ParamCapture, result: ImportedRun) -> None:
        self.destination = destination
        self.ledger = destination.ledger
        self.result = result
        self.end: End | None = None
        """The ending that the source gave in the last reading."""
        self.is_sound = True
        """False once an interrupt or the disk has cut a write short: the ledger then covers records that were lost."""
        self._params = params
        self._names = Names(self.ledger.renames)
        self._waiting: list[Entry] = []
        self._is_writing = False
        self._labels: list[LabelChange] = []
        self._committed_at = time.monotonic()
        is_new = not self.ledger.last_time
        self._default_project = read_settings().project.value if is_new else None

    def has_news(self, run: SourceRun) -> bool:
        """Return whether a run may have changed since it was last read."""
        has_changed = run.version is None or run.version != self.ledger.version
        return has_changed or self._lacks_ending or self._has_missing_file_come(run)

    @property
    def _lacks_ending(self) -> bool:
        return bool(self.ledger.last_time) and self.ledger.ending is None

    def _has_missing_file_come(self, run: SourceRun) -> bool:
        return any(os.path.isfile(os.path.join(run.path or "", name)) for name in self.ledger.missing)

    def take(self, run: SourceRun, read: Callable[[SourceRun], Iterable[Entry]]) -> None:
        """Write what is new. If the source fails, what it gave before is written, and then its error is raised."""
        self._run = run
        self._take_all(read, anew=self._has_missing_file_come(run) or self.ledger.numbering.was_mistaken)
        if self.ledger.numbering.was_mistaken:
            self.result.added.clear()
            self._take_all(read, anew=True)

    def _take_all(self, read: Callable[[SourceRun], Iterable[Entry]], *, anew: bool) -> None:
        run, ledger = self._run, self.ledger
        self.end, self.is_sound = None, False
        if anew:
            ledger.state, ledger.missing = {}, []
        if anew or (ledger.awaits_evidence and not self.destination.is_open):
            self._add(NewProcess(0, replaces_all=anew))
        run.state, run.left_out, ledger.version = ledger.state, Counter(), None
        try:
            self._add_all(read(run))
            ledger.version = run.version
        except Exception:
            if not self._is_writing:
                self._end_reading()
            raise
        self._end_reading()

    def _add_all(self, records: Iterable[Entry]) -> None:
        have_their_names, lowest_step = self._names.unchanged.issuperset, -MAX_STEP
        for record in records:
            if len(self._waiting) >= RECORDS_PER_WRITE:
                is_due = time.monotonic() > self._committed_at + COMMIT_SECONDS
                self._write(commits=is_due and not _may_share_a_row(self._waiting[-1], record))
            if type(record) is Scalars and have_their_names(record.values) and lowest_step <= record.step <= MAX_STEP:
                self._waiting.append(record)  # Nearly all are such, and a call for each would show.
            else:
                self._add(record)

    def _end_reading(self) -> None:
        run = self._run
        self.result.left_out += run.left_out
        home = os.path.realpath(run.path or "")
        self.ledger.missing = sorted({*self.ledger.missing, *(os.path.relpath(path, home) for path in run._missing)})
        self._write(commits=True)
        self.is_sound = True

    def close(self) -> None:
        """Give the run its status, which is a guess unless the source has one."""
        if not self.is_sound:
            self.destination.abandon()
            return
        end = self.end or End(0, "finished", guessed=True)
        has_changed = self.end is not None and self.ledger.ending not in (None, (end.status, end.guessed))
        if self.destination.is_open or has_changed or self._lacks_ending:
            self.ledger.ending = end.status, end.guessed
            self.destination.start_time = self.ledger.last_time
            self.destination.close(replace(end, time=end.time or self.ledger.last_time))

    def _add_scalars(self, record: Scalars) -> None:
        if not self._names.unchanged.issuperset(record.values):
            record.values = self._renamed(record.values)
        if not -MAX_STEP <= record.step <= MAX_STEP:
            self._run.left_out["points whose step does not fit in 64 bits"] += len(record.values)
            return
        if record.values:
            self._waiting.append(record)

    def _renamed(self, values: Mapping[str, float]) -> dict[str, float]:
        renamed = {}
        for key, value in values.items():
            try:
                renamed[self._names.of(key)] = value
            except KeyCollisionError:
                raise
            except ValueError:
                self._run.left_out[f"points whose key is empty or over {MAX_KEY_LENGTH:,} characters"] += 1
        return renamed

    def _add(self, record: Any) -> None:
        if not 0 <= record.time <= MAX_TIME:
            record.time = 0
        match record:
            case Scalars():
                self._add_scalars(record)
            case End():
                self.end = record
            case NewProcess():  # A resume supersedes the final values, so they count as new again.
                settings = self.ledger.settings.items()
                self.ledger.settings = {name: crc for name, crc in settings if not name.startswith("final values ")}
                self._waiting.append(record)
            case Labels():
                self._add_labels(record)
            case Params():
                self._add_settings(replace(record, values=self._params.flatten(record.values)), "params")
            case Summary():
                self._add_settings(replace(record, values=self._renamed(record.values)), "final values")
            case Axis():
                pattern, axis = self._names.renamed(record.pattern), self._names.renamed(record.axis)
                if self._changes("axis", {pattern: axis}):
                    self._waiting.append(Axis(record.time, pattern, axis))
            case Provenance():
                self._waiting.append(Provenance(record.time, Masker().value(record.values)))
            case _ if record._collection:
                self._add_media(record)
            case _ if record._has_values:
                self._waiting.append(replace(record, values=self._renamed(record.values)))
            case _:
                self._waiting.append(record)

    def _add_settings(self, record: Params | Summary, kind: str) -> None:
        changes = self._changes(kind, record.values)
        if changes:
            self.result.added[kind] += len(changes)
            self._waiting.append(replace(record, values=changes))

    def _changes(self, kind: str, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values that differ from those of earlier imports, and note them."""
        changes = {}
        for key, value in values.items():
            checksum = zlib.crc32(ascii(value).encode())
            if self.ledger.settings.get(f"{kind} {key}") != checksum:
                self.ledger.settings[f"{kind} {key}"] = checksum
                changes[key] = value
        return changes

    def _add_labels(self, labels: Labels) -> None:
        texts = [labels.name or None, labels.project, labels.group]
        tags = [str(tag)[:MAX_KEY_LENGTH] for tag in labels.tags]
        name, project, group = (text and str(text)[:MAX_KEY_LENGTH] for text in texts)
        change = label_change(name, project, group, labels.notes, tags)
        self.result.name = change.name or self.result.name
        if self._changes("labels", {"": change}):
            self._labels.append(change)

    def _add_media(self, record: Any) -> None:
        self._begin(record.time)
        try:
            if not -MAX_STEP <= (record.step or 0) <= MAX_STEP:
                raise ValueError("the step does not fit in 64 bits")
            kept = stored(replace(record, key=self._names.of(record.key)), self._run, self.destination.add_blob)
        except KeyCollisionError:
            raise
        except (ValueError, TypeError):
            self._run.left_out[f"damaged, missing or oversized {record._collection}"] += 1
            return
        self.result.added[kept._collection] += 1
        self._waiting.append(kept)

    def _begin(self, next_time: float) -> None:
        """Settle when the attempt began, before anything makes the folder."""
        if not self.destination.is_open:
            times = (record.time for record in self._waiting if 0 < record.time <= MAX_TIME)
            first_time = next(times, next_time)
            self.destination.start_time = self.ledger.last_time or self._run.start_time or first_time

    def _write_labels(self) -> None:
        if self._default_project and not any(change.project for change in self._labels):
            self._labels.append(label_change(project=self._default_project))
        self._default_project = None
        while self._labels:
            self.destination.label(self._labels.pop(0))

    def _write(self, *, commits: bool) -> None:
        has_content = any(record._points for record in self._waiting)
        if not (has_content or self.destination.is_open or self.ledger.last_time):
            return
        self._begin(0)
        self._is_writing = True
        records, self._waiting = self._waiting, []
        if self._run._defaults_to_step_0:
            records = self.ledger.numbering.number(records)
        last_time = self.ledger.last_time or self.destination.start_time or time.time()
        points = 0
        for record in records:
            if not 0 < record.time <= MAX_TIME:
                record.time = last_time
            elif record.time > last_time:
                last_time = record.time
            if type(record) is Scalars:
                points += len(record.values)
        self.ledger.last_time = last_time
        self.result.added += Counter(points=points)
        if records:
            self.ledger.ending = None
            self.destination.append(records)
        self._write_labels()
        if commits:
            self.destination.commit()
            self._committed_at = time.monotonic()
        self._is_writing = False
