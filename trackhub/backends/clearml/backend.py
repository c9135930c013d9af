"""ClearML, as events and task edits. `Task.init` is never called: it reseeds, and takes over signals and streams."""

import hashlib
import html
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.clearml.environment import ambient_task_id, current_task, variable
from trackhub.backends.clearml.offline import OfflineTask
from trackhub.backends.clearml.server import ServerTask
from trackhub.backends.failures import rejecting
from trackhub.backends.files import artifact_folder, histogram_bars, param_as_text, step_suffix
from trackhub.backends.identity import keep_trackers_name, project_of, wanted_labels, warn_if_shared
from trackhub.backends.names import file_name
from trackhub.backends.options import is_true, tag_list
from trackhub.journal.records import Artifact, Histogram, Image, Labels, Params, Scalars, Status, Text
from trackhub.support.notices import WarnOnce
from trackhub.support.secrets import Masker

DEFAULT_PROJECT = "trackhub"
SHORTEST_NAME = 3
LARGEST_VALUE = 3.4028234e38  # The server stores a float32, and fails the whole batch for a larger value.
# The arguments of `Task.init` that only `Task.init` can honour.
INIT_ONLY = {
    "auto_connect_arg_parser",
    "auto_connect_frameworks",
    "auto_connect_streams",
    "auto_resource_monitoring",
    "continue_last_task",
    "deferred_init",
    "reuse_last_task_id",
}


class ClearMLBackend(Backend):
    """Delivers to a ClearML task, with the server and credentials of `clearml.conf` or the `CLEARML_*` variables.

    `api_host` ties a run to its server, and must agree with them. Of the other arguments of `Task.init`, `output_uri`
    works, and those that switch something off are accepted.
    """

    requires = {"clearml": "clearml"}
    open_wait = 15.0
    strict_errors = True
    extra_kinds = ("labels",)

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
        output_uri = init_options.pop("output_uri", None)
        self._id = self.location["task_id"]
        self._adopted = self._id == ambient_task_id()
        current = current_task()
        if current and current.id != self._id:
            current = None
        _check_init_options(init_options, self._id, has_users_task=bool(current))
        self._labels = Masker().value({"name": task_name, "type": _checked_type(task_type), "tags": tag_list(tags)})
        self._task: OfflineTask | ServerTask
        if self.location["offline"]:
            self._task = OfflineTask(current)
        else:
            self._task = ServerTask(current, self.location["api_host"], output_uri)
        self._is_open = False
        self._warn = WarnOnce()

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        switch = options.get("offline")
        if switch is None:
            switch = variable("OFFLINE_MODE")  # `Task.set_offline` sets it too.
        offline = is_true(switch)
        host = options.get("api_host") or variable("API_HOST")
        return {
            "project_name": str(options.get("project_name") or DEFAULT_PROJECT),
            "task_id": _task_id(options, offline),
            "offline": offline,
            "api_host": str(host).rstrip("/") if host and not offline else None,
        }

    def native(self) -> Any:
        return self._task.native() if self._is_open else None

    def open(self, run: RunInfo) -> None:
        if self._adopted:
            run.state["adopted"] = "yes"
        self._run = run
        labels = self._labels | {"name": _task_name(self._labels["name"] or run.name)}
        if self._id or self._labels["name"]:
            keep_trackers_name(run)
        project = self.location["project_name"]
        if project == DEFAULT_PROJECT:
            project = project_of(run) or project
        self._task.open(run, self._id, project, labels)
        warn_if_shared(run, "ClearML", self._task.id, "give each its own task_id, or close your own task between them")
        self._is_open = True

    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        events = []
        for record in batch:
            common = self._event("training_stats_scalar", record)
            for key, value in record.values.items():
                if abs(value) <= LARGEST_VALUE:
                    events.append({**common, **_series(key), "value": value})
                else:
                    self._warn(
                        f"ClearML has no NaN or infinity, nor a value past 3.4e38, so those of {key!r} are left out",
                        key,
                    )
        if events:
            self._task.add_events(events)

    def _event(self, kind: str, record: Scalars | Histogram | Image) -> dict[str, Any]:
        """Return the fields that all events with a step have."""
        return {"type": kind, "task": self._task.id, "iter": record.step, "timestamp": round(record.time * 1000)}

    def write_params(self, params: Params) -> None:
        self._task.set_params([_param(key, value) for key, value in params.values.items()])

    def write_labels(self, labels: Labels) -> None:
        wanted = wanted_labels(self._run, labels)
        name = wanted.name and _task_name(wanted.name)
        fields = {"name": name, "comment": wanted.notes, "tags": wanted.tags_after(self._task.tags())}
        self._task.update({field: value for field, value in fields.items() if value is not None})
        # The web app shows this section as the task's user properties.
        properties = [
            {"section": "properties", "name": name, "value": text}
            for name, text in (("project", wanted.project), ("group", wanted.group))
            if text is not None
        ]
        if properties:
            self._task.set_params(properties)

    def write_text(self, text: Text) -> None:
        line = {"level": "info", "worker": "trackhub", "msg": f"{text.key} (step {text.step}): {text.text}"}
        self._task.add_events([{"type": "log", "task": self._task.id, "timestamp": round(text.time * 1000), **line}])

    def write_histogram(self, histogram: Histogram) -> None:
        plot = json.dumps({"data": [histogram_bars(histogram)], "layout": {"title": html.escape(histogram.key)}})
        self._task.add_events([self._event("plot", histogram) | _series(histogram.key) | {"plot_str": plot}])

    def write_image(self, image: Image) -> None:
        path = f"{self._folder()}/metrics/{file_name(image.key)}/step_{image.step}.png"
        place = {"key": path, "url": self._task.upload(Path(image.path), path, is_artifact=False)}
        self._task.add_events([self._event("training_debug_image", image) | _series(image.key) | place])

    def write_artifact(self, artifact: Artifact) -> None:
        source = Path(artifact.path)
        if not source.is_dir():
            self._add_artifact(artifact, source, "custom")
            return
        # A ClearML artifact is one file, and the SDK unpacks an archive when it fetches it.
        with tempfile.TemporaryDirectory() as scratch:
            with rejecting("ClearML"):
                archive = shutil.make_archive(f"{scratch}/{source.name}", "zip", source)
            self._add_artifact(artifact, Path(archive), "archive")

    def _add_artifact(self, artifact: Artifact, file: Path, artifact_type: str) -> None:
        path = f"{self._folder()}/artifacts/{artifact_folder(artifact)}/{_safe_file_name(file)}"
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        entry = {
            "key": artifact.key + step_suffix(artifact),
            "type": artifact_type,
            "mode": "output",
            "uri": self._task.upload(file, path, is_artifact=True),
            "content_size": file.stat().st_size,
            "hash": digest,
            "timestamp": round(artifact.time),
        }
        self._task.add_artifact(entry)

    def _folder(self) -> str:
        """Return the relative folder of this task's uploads."""
        # Importing an offline session swaps the id in a path of this form for that of the new task.
        return f"{file_name(self.location['project_name'])}/task.{file_name(self._task.id)}"

    def close(self, status: Status) -> None:
        self._task.close("running" if "adopted" in self._run.state else status)


def _task_name(name: str) -> str:
    return name if len(str(name)) >= SHORTEST_NAME else f"run {name}"


def _task_id(options: Mapping[str, Any], offline: bool) -> Any:
    """Return the id of the existing task to deliver to, or None for a task of the run's own."""
    continued = options.get("continue_last_task")
    fallback = continued if isinstance(continued, str) else ambient_task_id()
    task_id = options.get("task_id") or fallback
    if task_id and str(task_id).startswith("offline-") == offline:
        return task_id
    return None


def _check_init_options(options: Mapping[str, Any], task_id: str | None, *, has_users_task: bool) -> None:
    """Raise for an unknown option, and for one that asks for what only `Task.init` does."""
    unknown = set(options) - INIT_ONLY
    if unknown:
        raise TypeError(f"the backend 'clearml' has no option {min(unknown)!r}")
    if has_users_task:
        return
    for name, value in options.items():
        is_on = any(value.values()) if isinstance(value, Mapping) else bool(value)
        if is_on and value != task_id:
            raise ValueError(f"{name} needs Task.init: call that before making the logger, which adopts its task")


def _checked_type(task_type: object) -> str:
    from clearml import Task

    known = [member.value for member in Task.TaskTypes]
    name = str(task_type or "training")
    if name not in known:
        raise ValueError(f"task_type must be one of {', '.join(known)}, not {name!r}")
    return name


def _safe_file_name(file: Path) -> str:
    """Return a safe name that keeps the file's suffix at its end."""
    safe_suffix = file_name(f"x{file.suffix}").removeprefix("x")  # A name may not start with a dot.
    return file_name(file.stem) + safe_suffix


@lru_cache(maxsize=100_000)
def _series(key: str) -> dict[str, str]:
    """Return a key's chart and its series there. Only a key that is not split has both the same, so no two meet."""
    chart, _, series = key.rpartition("/")
    is_split = chart and series and chart != series
    return {"metric": chart, "variant": series} if is_split else {"metric": key, "variant": key}


def _param(key: str, value: object) -> dict[str, str]:
    """Return a param as one of ClearML's hyperparameters."""
    param = {"section": "General", "name": key}
    if value is None:
        return param | {"value": ""}
    return param | {"value": param_as_text(value), "type": type(value).__name__}
