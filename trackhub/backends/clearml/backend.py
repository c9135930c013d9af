"""ClearML, as events and task edits. `Task.init` is never called: it reseeds, and takes over signals and streams."""

import hashlib
import html
import json
import math
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from trackhub.backends import files
from trackhub.backends.base import Backend, Predecessor, RunInfo
from trackhub.backends.clearml import private
from trackhub.backends.clearml.environment import ambient_task_id, current_task, variable
from trackhub.backends.clearml.offline import OfflineTask
from trackhub.backends.clearml.server import ServerTask
from trackhub.backends.failures import rejecting
from trackhub.backends.identity import keep_trackers_name, project_of, wanted_labels
from trackhub.backends.names import DIGEST_LENGTH, file_name
from trackhub.backends.options import is_true, tag_list
from trackhub.journal import records
from trackhub.support.notices import WarnOnce
from trackhub.support.secrets import Masker

Series = dict[str, str]
"""The `metric`, which is the chart, and the `variant` of an event."""

DEFAULT_PROJECT = "trackhub"
SCALAR = "training_stats_scalar"
WORKER = "trackhub"
SUMMARY_STEP = -(2**31)  # It marks a single value.
SCRIPT_FIELDS = {"script": "entry_point", "commit": "version_num", "branch": "branch", "remote": "repository"}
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
_TEXT_HEADING = re.compile(r"(?P<key>.*?) \(step (?P<step>-?[0-9]+)\): ", re.DOTALL)


class ClearMLBackend(Backend):
    """Delivers to a ClearML task, with the server and credentials of `clearml.conf` or the `CLEARML_*` variables.

    `api_host` ties a run to its server, and must agree with them. Of the other arguments of `Task.init`, `output_uri`
    works, and those that switch something off are accepted.
    """

    requires = {"clearml": "clearml"}
    address_options = ("api_host",)
    path_options = ("output_uri",)
    id_options = {"task_id": "CLEARML_TASK_ID"}
    largest_value = LARGEST_VALUE
    open_wait = 15.0
    _private_names = private.NAMES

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
        task_id = self.users_id
        if task_id and task_id == ambient_task_id():
            self.adopt(task_id)
        current = current_task()
        if current and current.id != task_id:
            current = None
        _check_init_options(init_options, task_id, has_users_task=bool(current))
        self._labels = Masker().value({"name": task_name, "type": _checked_type(task_type), "tags": tag_list(tags)})
        self._task: OfflineTask | ServerTask
        if self.location["offline"]:
            self._task = OfflineTask(current)
            self.keeps_files, self.statuses = False, ["finished"]  # The SDK imports each session as completed.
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

    @classmethod
    def _server(cls, options: Mapping[str, Any]) -> str:
        return variable("CONFIG_FILE")

    def native(self) -> Any:
        return self._task.native() if self._is_open else None

    def has_run(self, run: RunInfo) -> bool:
        return self._task.has_run(run)

    def claim(self, run: RunInfo) -> bool:
        return self._task.claim(str(self.users_id), run.lasting_id)

    def unclaim(self, run: RunInfo) -> None:
        self._task.unclaim()

    def open(self, run: RunInfo) -> None:
        self._run = run
        labels = self._labels | {"name": _task_name(self._labels["name"] or run.name)}
        if self._labels["name"]:
            keep_trackers_name(run)
        project = self.location["project_name"]
        if project == DEFAULT_PROJECT:
            project = project_of(run) or project
        self._task.open(run, project, labels)
        self._is_open = True

    def write_scalars(self, batch: Sequence[records.Scalars]) -> None:
        self._write_values(batch, self._series_apart)

    def take_back(self, first_steps: Mapping[str, int], results: Collection[str]) -> None:
        cuts = self._by_series(first_steps) | {("Summary", key): SUMMARY_STEP for key in results}
        self._task.delete_events(lambda event: event["type"] == SCALAR and _is_cut(event, cuts))

    def take_back_media(self, first_steps: Mapping[str, int]) -> None:
        cuts = self._by_series(first_steps)

        def is_wrong(event: Mapping[str, Any]) -> bool:
            if event.get("worker") == WORKER and (text := _TEXT_HEADING.match(event["msg"])):
                return int(text["step"]) >= first_steps.get(text["key"], math.inf)
            return event["type"] != SCALAR and _is_cut(event, cuts)

        self._task.delete_events(is_wrong)

    def _by_series(self, first_steps: Mapping[str, int]) -> dict[tuple[str, ...], int]:
        return {tuple(self._series_apart(key).values()): step for key, step in first_steps.items()}

    def succeed(self, predecessor: Predecessor, keys: Collection[str]) -> None:
        self._task.take_over(predecessor)

    def write_summary(self, summary: records.Summary) -> None:
        numbers = {key: value for key, value in summary.values.items() if abs(value) <= LARGEST_VALUE}
        record = records.Scalars(summary.time, SUMMARY_STEP, numbers)
        self._write_values([record], lambda key: {"metric": "Summary", "variant": key})
        self._set_properties({f"summary.{key}": str(summary.values[key]) for key in summary.values.keys() - numbers})

    def write_systemmetrics(self, readings: records.SystemMetrics) -> None:
        self._write_values([readings], _monitor_series)

    def _write_values(
        self, batch: Sequence[records.Scalars | records.SystemMetrics], series_of: Callable[[str], Series]
    ) -> None:
        events = []
        for record in batch:
            common = self._event(SCALAR, record)
            events += [{**common, **series_of(key), "value": value} for key, value in record.values.items()]
        if events:
            self._task.add_events(events)

    def _series_apart(self, key: str) -> Series:
        """Return a key's chart and series. The server joins them with `-`, so `a-b/c` would overwrite `a/b-c`."""
        series = _series(key)
        if "-" not in key:
            return series
        joined = f"{series['metric']}-{series['variant']}"
        owner = self._run.state.setdefault(f"series {joined}", key)
        if owner == key:
            return series
        variant = f"{series['variant']}_{hashlib.sha256(key.encode()).hexdigest()[:DIGEST_LENGTH]}"
        self._warn(f"ClearML takes {key!r} for {owner!r}, so its series is named {variant!r}", (key, owner))
        return series | {"variant": variant}

    def _event(
        self,
        kind: str,
        record: records.Scalars | records.SystemMetrics | records.Histogram | records.Image | records.FileMedia,
    ) -> dict[str, Any]:
        """Return the fields that all events with a step have."""
        return {"type": kind, "task": self._task.id, "iter": record.step, "timestamp": round(record.time * 1000)}

    def write_params(self, params: records.Params) -> None:
        self._task.set_params([_param(key, value) for key, value in params.values.items()])

    def write_labels(self, labels: records.Labels) -> None:
        wanted = wanted_labels(self._run, labels)
        name = wanted.name and _task_name(wanted.name)
        fields = {"name": name, "comment": wanted.notes, "tags": wanted.tags_after(self._task.tags())}
        self._task.update({field: value for field, value in fields.items() if value is not None})
        self._set_properties({"project": wanted.project, "group": wanted.group})

    def _set_properties(self, texts: Mapping[str, str | None]) -> None:
        """Set what the web app shows as the task's user properties. None leaves one as it is."""
        properties = [
            {"section": "properties", "name": name, "value": text} for name, text in texts.items() if text is not None
        ]
        if properties:
            self._task.set_params(properties)

    def write_provenance(self, provenance: records.Provenance) -> None:
        facts = files.source_facts(provenance)
        if not self._run.users_id and facts:  # An agent runs an existing task from these fields.
            self._task.set_script({field: facts.get(name, "") for name, field in SCRIPT_FIELDS.items()})

    def write_text(self, text: records.Text) -> None:
        line = {"level": "info", "worker": WORKER, "msg": f"{text.key} (step {text.step}): {text.text}"}
        self._task.add_events([{"type": "log", "task": self._task.id, "timestamp": round(text.time * 1000), **line}])

    def write_histogram(self, histogram: records.Histogram) -> None:
        self._plot(histogram, files.histogram_bars(histogram))

    def write_table(self, table: records.Table) -> None:
        rows = table.rows[: files.MAX_ROWS_SHOWN]
        columns = [[_cell(row[index]) for row in rows] for index in range(len(table.columns))]
        header = {"values": [[_cell(name)] for name in table.columns]}
        self._plot(table, {"type": "table", "header": header, "cells": {"values": columns}})
        if len(table.rows) > len(rows):
            self.write_artifact(records.Artifact(table.time, table.key, table.step, table.path))

    def _plot(self, record: records.Histogram | records.Table, trace: Mapping[str, Any]) -> None:
        plot = json.dumps({"data": [trace], "layout": {"title": html.escape(record.key)}})
        self._task.add_events([self._event("plot", record) | self._series_apart(record.key) | {"plot_str": plot}])

    def _write_sample(self, record: records.Image | records.Audio | records.Video) -> None:
        """Upload a debug sample, which the web app shows or plays."""
        file = Path(record.path)
        path = f"{self._folder()}/metrics/{file_name(record.key)}/{_safe_file_name(file, f'step_{record.step}')}"
        place = {"key": path, "url": self._task.upload(file, path, is_artifact=False)}
        self._task.add_events([self._event("training_debug_image", record) | self._series_apart(record.key) | place])

    write_image = write_audio = write_video = _write_sample

    def write_artifact(self, artifact: records.Artifact) -> None:
        source = Path(artifact.path)
        if not source.is_dir():
            self._add_artifact(artifact, source, "custom")
            return
        # A ClearML artifact is one file, and the SDK unpacks an archive when it fetches it.
        with tempfile.TemporaryDirectory() as scratch:
            with rejecting("ClearML"):
                archive = shutil.make_archive(f"{scratch}/{source.name}", "zip", source)
            self._add_artifact(artifact, Path(archive), "archive")

    def _add_artifact(self, artifact: records.Artifact, file: Path, artifact_type: str) -> None:
        path = f"{self._folder()}/artifacts/{files.artifact_folder(artifact)}/{_safe_file_name(file)}"
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        entry = {
            "key": artifact.key + files.step_suffix(artifact),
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

    def flush(self) -> None:
        self._task.watch()

    def close(self, status: records.Status) -> None:
        facts = files.ending_facts(self._run)
        reason = facts.pop("failure", "")
        if self._run.is_adopted or self._run.successor_id:  # The script may hold the task, so `succeed` ends that one.
            status = "running"
        else:
            self._set_properties(facts)
        self._task.close(status, reason)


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


def _safe_file_name(file: Path, stem: str | None = None) -> str:
    """Return a safe name that keeps the file's suffix at its end."""
    safe_suffix = file_name(f"x{file.suffix}").removeprefix("x")  # A name may not start with a dot.
    return file_name(stem or file.stem) + safe_suffix


@lru_cache(maxsize=100_000)
def _series(key: str) -> Series:
    """Return a key's chart and its series there. Only a key that is not split has both the same, so no two meet."""
    chart, _, series = key.rpartition("/")
    is_split = chart and series and chart != series
    return {"metric": chart, "variant": series} if is_split else {"metric": key, "variant": key}


def _is_cut(event: Mapping[str, Any], first_steps: Mapping[tuple[str, ...], int]) -> bool:
    """Return whether an event is in one of some series, at or past its step."""
    series = event.get("metric", ""), event.get("variant", "")
    return series in first_steps and event["iter"] >= first_steps[series]


def _monitor_series(key: str) -> Series:
    """Return the chart in which ClearML's own monitor would show a reading."""
    name = key.removeprefix("system/")
    return {"metric": ":monitor:gpu" if name.startswith("gpu") else ":monitor:machine", "variant": name}


def _cell(value: object) -> str:
    """Return a table's cell as text that Plotly reads no markup in."""
    return "" if value is None else html.escape(str(value), quote=False)


def _param(key: str, value: object) -> dict[str, str]:
    """Return a param as one of ClearML's hyperparameters."""
    param = {"section": "General", "name": key}
    if value is None:
        return param | {"value": ""}
    return param | {"value": files.param_as_text(value), "type": type(value).__name__}
