"""ClearML, as events and task edits. `Task.init` is never called: it reseeds, and takes over signals and streams."""

import hashlib
import html
import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.clearml_tasks import OfflineTask, ServerTask
from trackhub.backends.files import artifact_folder
from trackhub.backends.names import file_name
from trackhub.journal.records import Artifact, Histogram, Image, Params, Scalars, Status, Text
from trackhub.support.notices import WarnOnce
from trackhub.support.secrets import Masker

INIT_ONLY = {
    *("auto_connect_arg_parser", "auto_connect_frameworks", "auto_connect_streams", "auto_resource_monitoring"),
    *("continue_last_task", "deferred_init", "reuse_last_task_id"),
}


class ClearMLBackend(Backend):
    """The server and the credentials are those of `clearml.conf` or the `CLEARML_*` variables.

    `api_host` ties a run to its server, and must agree with them. Of the other arguments of `Task.init`, `output_uri`
    works, and those that switch something off are accepted.
    """

    requires = {"clearml": "clearml"}
    open_wait = 15.0

    def __init__(
        self,
        project_name: str | None = None,
        task_name: str | None = None,
        task_type: str | None = None,
        tags: Sequence[str] | str | None = None,
        *,
        task_id: str | None = None,
        offline: bool | None = None,
        api_host: str | None = None,
        **init_options: Any,
    ) -> None:
        from clearml import Task

        output_uri = init_options.pop("output_uri", None)
        if unknown := set(init_options) - INIT_ONLY:
            raise TypeError(f"the backend 'clearml' has no option {min(unknown)!r}")
        self._id, current = self.location["task_id"], _current_task()
        self._adopted = self._id == _ambient_task_id()
        current = current if current and current.id == self._id else None
        wanted = [name for name, value in init_options.items() if _asks_for_more(value, self._id)]
        if wanted and not current:
            raise ValueError(f"{wanted[0]} needs Task.init: call that before making the logger, which adopts its task")
        types, kind = [item.value for item in Task.TaskTypes], str(task_type or "training")
        if kind not in types:
            raise ValueError(f"task_type must be one of {', '.join(types)}, not {kind!r}")
        labels = {"name": task_name, "type": kind, "tags": [tags] if isinstance(tags, str) else [*map(str, tags or ())]}
        self._labels = Masker().value(labels)
        self._task: OfflineTask | ServerTask
        if self.location["offline"]:
            self._task = OfflineTask(current)
        else:
            self._task = ServerTask(current, self.location["api_host"], output_uri)
        self._is_open = False
        self._warn = WarnOnce()

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        offline = options.get("offline")
        offline = _variable("OFFLINE_MODE") if offline is None else offline  # `Task.set_offline` sets it too.
        offline = str(offline).lower() in ("1", "true", "t", "yes", "y", "on")
        continued = options.get("continue_last_task")
        task_id = options.get("task_id") or (continued if isinstance(continued, str) else _ambient_task_id())
        host = options.get("api_host") or _variable("API_HOST")
        return {
            "project_name": str(options.get("project_name") or "trackhub"),
            "task_id": task_id if task_id and str(task_id).startswith("offline-") == offline else None,
            "offline": offline,
            "api_host": str(host).rstrip("/") if host and not offline else None,
        }

    def native(self) -> Any:
        return self._task.native() if self._is_open else None

    def open(self, run: RunInfo) -> None:
        if self._adopted:
            run.state["adopted"] = "yes"
        self._run, labels = run, self._labels | {"name": self._labels["name"] or run.name}
        self._task.open(run, self._id, self.location["project_name"], labels)
        self._is_open = True

    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        events = []
        for record in batch:
            common = self._event("training_stats_scalar", record)
            for key, value in record.values.items():
                if math.isfinite(value):
                    events.append({**common, **_series(key), "value": value})
                else:
                    self._warn(f"ClearML has no NaN or infinity, so those of {key!r} are left out", key)
        if events:
            self._task.add_events(events)

    def _event(self, kind: str, record: Scalars | Histogram | Image) -> dict[str, Any]:
        return {"type": kind, "task": self._task.id, "iter": record.step, "timestamp": round(record.time * 1000)}

    def write_params(self, params: Params) -> None:
        self._task.set_params([_param(key, value) for key, value in params.values.items()])

    def write_text(self, text: Text) -> None:
        line = {"level": "info", "worker": "trackhub", "msg": f"{text.key} (step {text.step}): {text.text}"}
        self._task.add_events([{"type": "log", "task": self._task.id, "timestamp": round(text.time * 1000), **line}])

    def write_histogram(self, histogram: Histogram) -> None:
        centres = [left / 2 + right / 2 for left, right in pairwise(histogram.edges)]
        bars = {"type": "bar", "x": centres, "y": histogram.counts}
        plot = json.dumps({"data": [bars], "layout": {"title": html.escape(histogram.key)}})
        self._task.add_events([self._event("plot", histogram) | _series(histogram.key) | {"plot_str": plot}])

    def write_image(self, image: Image) -> None:
        path = f"{self._folder()}/metrics/{file_name(image.key)}/step_{image.step}.png"
        place = {"key": path, "url": self._task.upload(Path(image.path), path, is_artifact=False)}
        self._task.add_events([self._event("training_debug_image", image) | _series(image.key) | place])

    def write_artifact(self, artifact: Artifact) -> None:
        source = Path(artifact.path)
        with tempfile.TemporaryDirectory() as scratch:
            # A ClearML artifact is one file, and the SDK unpacks an archive when it fetches it.
            file = Path(shutil.make_archive(f"{scratch}/{source.name}", "zip", source)) if source.is_dir() else source
            path = f"{self._folder()}/artifacts/{artifact_folder(artifact)}/{file_name(file.stem)}"
            path += file_name(f"x{file.suffix}")[1:]
            with file.open("rb") as content:
                digest = hashlib.file_digest(content, "sha256").hexdigest()
            entry = {
                "key": artifact.key + ("" if artifact.step is None else f"/step_{artifact.step}"),
                "type": "archive" if source.is_dir() else "custom",
                "mode": "output",
                "uri": self._task.upload(file, path, is_artifact=True),
                "content_size": file.stat().st_size,
                "hash": digest,
                "timestamp": round(artifact.time),
            }
        self._task.add_artifact(entry)

    def _folder(self) -> str:
        # Importing an offline session swaps the id in a path of this form for that of the new task.
        return f"{file_name(self.location['project_name'])}/task.{file_name(self._task.id)}"

    def close(self, status: Status) -> None:
        self._task.close("running" if "adopted" in self._run.state else status)


def _variable(name: str) -> str:
    return os.environ.get(f"CLEARML_{name}") or os.environ.get(f"TRAINS_{name}") or ""


def _current_task() -> Any:
    # In a child of the process that started a task, `current_task` would call `Task.init`.
    is_master = _variable("PROC_MASTER_ID").startswith(f"{os.getpid()}:") and "clearml" in sys.modules
    return sys.modules["clearml"].Task.current_task() if is_master else None


def _ambient_task_id() -> str:
    """The task that the user has started, here or in a parent process, or that an agent is running."""
    if current := _current_task():
        return str(current.id)
    pid, _, parents_task = _variable("PROC_MASTER_ID").partition(":")
    return _variable("TASK_ID") or (parents_task if pid != str(os.getpid()) else "")


def _asks_for_more(value: object, task_id: str | None) -> bool:
    return any(value.values()) if isinstance(value, Mapping) else bool(value) and value != task_id


@lru_cache(maxsize=100_000)
def _series(key: str) -> dict[str, str]:
    """The chart and the series in it. Only a key that is not split has both the same, so no two keys meet."""
    chart, _, series = key.rpartition("/")
    is_split = chart and series and chart != series
    return {"metric": chart, "variant": series} if is_split else {"metric": key, "variant": key}


def _param(key: str, value: object) -> dict[str, str]:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    typed = {"value": ""} if value is None else {"value": text, "type": type(value).__name__}
    return {"section": "General", "name": key, **typed}
