"""A ClearML task in the folder of an offline session."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

import msgspec

from trackhub.backends.base import Predecessor, RunInfo
from trackhub.backends.clearml import private
from trackhub.backends.errors import RefusedError
from trackhub.journal.records import Status
from trackhub.support.files import atomic_write, explain_disk_errors

Json = Mapping[str, Any]


class OfflineTask:
    """Writes a folder for `Task.import_offline_session`: the user's current session, or one in the run folder."""

    id: str

    def __init__(self, current: Any) -> None:
        self._current = current if current and current.is_offline() else None

    def has_run(self, run: RunInfo) -> bool:
        """Nobody can tell: the session may have been imported, and then deleted."""
        raise NotImplementedError

    def claim(self, task_id: str, run_id: str) -> bool:
        """Return True, since a session belongs to one process."""
        return True

    def unclaim(self) -> None:
        """Do nothing, as `claim` has."""

    def take_over(self, predecessor: Predecessor) -> None:
        """Do nothing, since a session is corrected in place."""

    def watch(self) -> None:
        """Do nothing, since nobody else changes a session."""

    def open(self, run: RunInfo, project: str, labels: Json) -> None:
        """Start the session, or continue the one that is there."""
        self._users_task = self._sdk_task = self._current if run.users_id else None
        if self._users_task:
            self.id = self._users_task.id
            self._folder = Path(self._users_task.get_offline_mode_folder()).resolve()
            return
        self.id = f"offline-{run.id}"
        self._folder = run.directory.resolve()
        if not self._inside("task.json").exists():
            run.from_start = True
            with self._writing("metrics.jsonl") as path:
                path.write_text("[]\n")  # The import survives a torn line, unless it is the first.
            task = {"id": self.id, "project_name": project, "offline_folder": str(self._folder), **labels}
            self._store(task | {"execution": {"artifacts": []}, "output": {}})
        with self._editing() as task:  # The folder may have been moved.
            for artifact in task["execution"].get("artifacts", []):
                artifact["uri"] = artifact["uri"].replace(task["offline_folder"], str(self._folder), 1)
            task["offline_folder"] = str(self._folder)

    def add_events(self, events: Sequence[Json]) -> None:
        """Add scalars, log lines, plots or images, each as one of ClearML's events."""
        line = _encoded(events)
        with self._writing("metrics.jsonl") as path, path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            follows_torn_line = file.read(1) not in (b"", b"\n")
            if follows_torn_line:
                line = b"\n" + line
            file.write(line + b"\n")

    def delete_events(self, is_wrong: Callable[[Json], bool]) -> None:
        """Delete some of the events."""
        # Each line keeps its length, since the SDK may be appending the user's events meanwhile.
        with self._writing("metrics.jsonl") as path, path.open("rb") as lines, path.open("r+b") as file:
            for line in lines:
                with suppress(ValueError):  # It is torn.
                    events = json.loads(line)
                    if any(map(is_wrong, events)):
                        file.seek(lines.tell() - len(line))
                        file.write(_encoded(list(filterfalse(is_wrong, events))).ljust(len(line) - 1))

    def set_params(self, params: Sequence[Json]) -> None:
        """Add or replace hyperparameters."""
        with self._editing() as task:
            for param in params:
                task.setdefault("hyperparams", {}).setdefault(param["section"], {})[param["name"]] = param

    def tags(self) -> list[str]:
        """Return the task's tags."""
        return list(self._load().get("tags") or ())

    def update(self, fields: Json) -> None:
        """Replace fields of the task, such as its name."""
        with self._editing() as task:
            task.update(fields)

    def set_script(self, script: Json) -> None:
        """Replace what the task says of its code."""
        self.update({"script": script})

    def add_artifact(self, artifact: Json) -> None:
        """List an uploaded file among the task's artifacts."""
        with self._editing() as task:
            execution = task.setdefault("execution", {})
            others = [item for item in execution.get("artifacts", []) if item["key"] != artifact["key"]]
            execution["artifacts"] = [*others, artifact]

    def upload(self, file: Path, path: str, *, is_artifact: bool) -> str:
        """Copy a file into the session, and return the copy's path."""
        with self._writing("data", path) as copy:
            return str(shutil.copyfile(file, copy))

    def close(self, status: Status, reason: str) -> None:
        """Store what the user has logged through the SDK. A session has no status."""
        if self._sdk_task and not self._users_task:
            self._sdk_task.flush(wait_for_uploads=True)

    def native(self) -> Any:
        """Return an SDK `Task` that writes to this session."""
        from clearml import Task

        if self._sdk_task is None:
            if not Task.is_offline():
                raise RuntimeError("an offline Task needs Task.set_offline(True), or CLEARML_OFFLINE_MODE=1")
            task = Task.get_task(task_id=self.id)
            private.set_offline_folder(task, self._folder)
            self._sdk_task = task
            task.reload()
        return self._sdk_task

    @contextmanager
    def _editing(self) -> Iterator[dict[str, Any]]:
        """Yield the content of `task.json`, and store it afterwards."""
        # The SDK's task writes the same file from its own copy, so it has to wait, and then to read ours.
        lock = private.edit_lock_of(self._sdk_task) if self._sdk_task else nullcontext()
        with lock:
            task = self._load()
            yield task
            self._store(task)
            if self._sdk_task:
                self._sdk_task.reload()

    def _load(self) -> dict[str, Any]:
        path = self._inside("task.json")
        try:
            return dict(json.loads(path.read_bytes()))
        except ValueError as error:
            raise OSError(f"{path} is damaged ({error})") from error

    def _store(self, task: Json) -> None:
        with self._writing("task.json") as path, atomic_write(path, durable=False, only_writer=True) as file:
            file.write(json.dumps(task).encode())

    @contextmanager
    def _writing(self, *parts: str) -> Iterator[Path]:
        """Yield a path in the session, with its folder made. A disk error in the block says what to change."""
        path = self._inside(*parts)
        option = "CLEARML_CACHE_DIR" if self._users_task else "run_dir"
        with explain_disk_errors(path, option):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path

    def _inside(self, *parts: str) -> Path:
        path = self._folder.joinpath(*parts)
        if not path.resolve().is_relative_to(self._folder):
            raise RefusedError(f"{path} is a link that leads out of the session's folder")
        return path


def _encoded(events: Sequence[Json]) -> bytes:
    line = msgspec.json.encode(events)
    return line if line.isascii() else json.dumps(events, separators=(",", ":")).encode()  # The SDK reads by locale.
