"""Where a Polyaxon run is stored: its folder of files, and offline also its row."""

import json
import math
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from trackhub.backends.failures import rejecting
from trackhub.support.files import atomic_write, explain_disk_errors

EVENT_FILES = "events/*/*.plx"


class StoredRun(ABC):
    """A run's row, and its local folder with a file of events for each key. `folder_option` chooses that folder."""

    def __init__(self, sdk_run: Any, folder_option: str) -> None:
        self._sdk_run = sdk_run
        self._folder_option = folder_option
        self.folder = Path(sdk_run.get_artifacts_path())
        self._changed = set(self.folder.glob(EVENT_FILES))
        self.unsent: dict[Path, float] = {}
        """The files whose latest lines the server lacks, each with the `time.monotonic` since which it does."""
        self._listed: set[Path] = set()
        self._latest_times: dict[Path, float] = {}

    @abstractmethod
    def load_or_create(self, fields: Mapping[str, Any], *, must_exist: bool) -> bool:
        """Load the run's row, or create it with these fields. Returns whether it was created."""

    @abstractmethod
    def set_status(self, status: str, when: datetime, message: str | None = None) -> None:
        """Set one of Polyaxon's statuses, even on a run that has ended."""

    def merge(self, field: str, values: Mapping[str, Any]) -> None:
        """Update one of the row's mappings, such as `inputs`."""
        row = self._sdk_run.run_data
        merged = {**(getattr(row, field) or {}), **values}
        with rejecting("Polyaxon"):
            setattr(row, field, merged)

    def remove_outputs(self, keys: Collection[str]) -> None:
        """Remove some of the row's outputs."""
        outputs = self._sdk_run.run_data.outputs or {}
        if outputs.keys() & keys:
            self.update({"outputs": {key: value for key, value in outputs.items() if key not in keys}})

    def update(self, fields: Mapping[str, Any]) -> None:
        """Replace fields of the row, such as its name."""
        with rejecting("Polyaxon"):
            for field, value in fields.items():
                setattr(self._sdk_run.run_data, field, value)

    def list_artifacts(self, entries: Sequence[Mapping[str, Any]]) -> None:
        """Add entries to the run's lineage. The dashboard offers only what is listed there."""
        from traceml.artifacts import V1RunArtifact

        with rejecting("Polyaxon"):
            artifacts = [V1RunArtifact(is_input=False, **entry) for entry in entries]
        self._list(artifacts)

    def append_events(self, kind: str, key: str, lines: list[str], earliest: float, latest: float) -> None:
        """Add the lines, logged between these times, that a key's file lacks.

        The SDK's writer would add a repeated line again, and costs far more for each point.
        """
        file = self._event_file(kind, key)
        # The entry is taken out first, so that the file is checked again after a failure.
        may_repeat = earliest <= self._latest_times.pop(file, math.inf)
        with explain_disk_errors(file, self._folder_option):
            if may_repeat:
                lines = _missing_lines(file, lines)
            if lines:
                with file.open("a", encoding="utf-8") as stream:
                    stream.write("\n" + "\n".join(lines))
                self._latest_times[file] = latest

    def cut_events(self, kind: str, key: str, first_step: int) -> bytes | None:
        """Delete a key's events of one kind from a step on, and return the last line that is left."""
        if not (file := self._event_path(kind, key)).exists() and not self._history(file):
            return None
        self._latest_times.pop(file, None)
        last_line = None
        with (
            explain_disk_errors(file, self._folder_option),
            self._event_file(kind, key).open("rb") as lines,
            atomic_write(file, durable=False, only_writer=True) as draft,
        ):
            # An empty file would be filled from the server again.
            draft.write(b" " if kind == "text" else next(lines).rstrip())
            for line in map(bytes.rstrip, lines):
                with suppress(ValueError):  # A torn line goes too.
                    step = _step_of(line, kind)
                    if step is None or step < first_step:
                        last_line = line
                        draft.write(b"\n" + line)
        return last_line

    def _event_path(self, kind: str, key: str) -> Path:
        return self.folder / "events" / kind / f"{key}.plx"

    def _event_file(self, kind: str, key: str) -> Path:
        """Return the file to append to, which the next `flush` takes for changed."""
        file = self._event_path(kind, key)
        if not file.exists() or not file.stat().st_size:
            header = "" if kind == "text" else f"step|timestamp|{kind}"
            content = self._history(file) or header.encode()
            with explain_disk_errors(file, self._folder_option):
                file.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(file, durable=False, only_writer=True) as draft:
                    draft.write(content)
        self._changed.add(file)
        return file

    def _history(self, file: Path) -> bytes:
        """Return what an event file that is new to this folder has held elsewhere."""
        return b""

    def put(self, source: Path, path: str) -> None:
        """Store a file under `path` in the run."""
        copy = self.folder / path
        with explain_disk_errors(copy, self._folder_option):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)

    def flush(self, *, everything: bool = False) -> None:
        """List and store the changed files. `everything` takes in what the user has written through the SDK."""
        if everything:
            self._changed.update(self.folder.glob(EVENT_FILES))
        unlisted = sorted(self._changed - self._listed)
        if unlisted:
            self.list_artifacts([self._lineage_entry(file) for file in unlisted])
            self._listed.update(unlisted)
        self._store(everything)
        self._changed.clear()

    def check_complete(self) -> None:  # noqa: B027
        """Raise if a file could not be stored, so that the run does not count as delivered."""

    def _lineage_entry(self, file: Path) -> dict[str, Any]:
        return {"name": file.stem, "kind": file.parent.name, "path": self._path(file), "summary": {"is_event": True}}

    def _path(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix()

    @abstractmethod
    def _list(self, artifacts: list[Any]) -> None:
        """Add the SDK's artifact objects to the lineage."""

    @abstractmethod
    def _store(self, everything: bool) -> None:
        """Put the changes where Polyaxon will find them."""


class OfflineRun(StoredRun):
    """A run whose folder holds its row too, as the SDK's offline mode leaves it."""

    def load_or_create(self, fields: Mapping[str, Any], *, must_exist: bool) -> bool:
        if self._sdk_run.load_offline_run(str(self.folder), self._sdk_run):
            return False
        self.update({**fields, "started_at": fields["created_at"]})
        return True

    def set_status(self, status: str, when: datetime, message: str | None = None) -> None:
        row = self._sdk_run.run_data
        if status == "running":
            row.finished_at = None
            row.duration = None
        else:
            row.finished_at = when
            row.duration = round((when - (row.started_at or when)).total_seconds())
        self._sdk_run.log_status(status, "Trackhub", message, last_transition_time=when, last_update_time=when)
        self.flush()

    def _list(self, artifacts: list[Any]) -> None:
        self._sdk_run.log_artifact_lineage(artifacts)

    def _store(self, everything: bool) -> None:
        # The SDK overwrites its files in place, so it writes them elsewhere first.
        with (
            explain_disk_errors(self.folder, self._folder_option),
            tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch,
        ):
            self._sdk_run.persist_run(scratch)
            for written in Path(scratch).iterdir():
                with atomic_write(self.folder / written.name, durable=False, only_writer=True) as file:
                    file.write(written.read_bytes())


def _step_of(line: bytes, kind: str) -> int | None:
    """Return the step of an event, which the user's own may lack. A torn line raises `ValueError`."""
    if kind == "text":
        step = json.loads(line).get("step")
    else:
        step, _, content = line.split(b"|", 2)
        (float if kind == "metric" else json.loads)(content)
    return None if step in (None, b"") else int(step)


def _missing_lines(file: Path, lines: list[str]) -> list[str]:
    """Return the lines that the file lacks. A start of one of them, torn by a kill or a full disk, is cut off."""
    present = file.read_text("utf-8", "replace").split("\n")
    last = present[-1]
    is_torn = last and last not in lines and any(line.startswith(last) for line in lines)
    if is_torn:
        present.pop()
        os.truncate(file, file.stat().st_size - len(last) - len("\n"))
    known = set(present)
    return [line for line in lines if line not in known]
