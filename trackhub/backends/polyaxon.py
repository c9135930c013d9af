"""Polyaxon, where a run is a row in its API and a folder of files."""

import json
import math
import os
import re
import shutil
import sys
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.files import artifact_folder
from trackhub.backends.names import safe_name
from trackhub.backends.polyaxon_sdk import OfflineRun, OnlineRun, make_sdk_run
from trackhub.journal.records import Artifact, Histogram, Image, Params, Scalars, Status, Text
from trackhub.support.secrets import Masker, without_login

# A slash becomes `__` and a dot `--`, so a key may not spell those in another way.
FORBIDDEN = r"[^A-Za-z0-9_./-]|(?<=[_/])[_/]|(?<=[.-])[.-]"
CAPTURES = ("track_code", "track_env", "track_logs", "collect_resources")
SDK_OPTIONS = (*CAPTURES, "artifacts_path", "collect_artifacts", "refresh_data")
STATUSES = {"finished": "succeeded", "failed": "failed", "killed": "stopped"}


class PolyaxonBackend(Backend):
    """Takes the arguments of `polyaxon.tracking.Run`, or a `run` that is already open."""

    requires = {"polyaxon": "polyaxon", "traceml": "traceml"}

    def __init__(
        self,
        owner: str | None = None,
        project: str | None = None,
        run_uuid: str | None = None,
        client: Any = None,
        *,
        run: Any = None,
        host: str | None = None,
        token: str | None = None,
        is_offline: bool | None = None,
        is_new: bool | None = None,
        name: str | None = None,
        description: str | None = None,
        tags: str | Sequence[str] | None = None,
        **sdk_options: Any,  # Not named, since a run folder must not choose the `artifacts_path` that is uploaded.
    ) -> None:
        for option, value in sdk_options.items():
            if option not in SDK_OPTIONS:
                raise TypeError(f"the backend 'polyaxon' has no option {option!r}")
            if option in CAPTURES and value:
                raise ValueError(f"{option} is the SDK's own work: start a polyaxon.tracking.Run, and pass it as run=")
        where = self.location
        if not re.fullmatch(r"(-?[0-9a-fA-F]){32}", where.get("run_uuid", "0" * 32)):
            raise ValueError(f"run_uuid must be a UUID, not {where['run_uuid']!r}")
        self._users_run = _users_run(self.options)
        self._is_managed = "run_uuid" in where and where["run_uuid"] == _managed_job().get("run_uuid")
        self._sdk_run = self._users_run or make_sdk_run(where, client, token)
        self._root = sdk_options.get("artifacts_path")
        tags = tags.split(",") if isinstance(tags, str) else tags
        self._labels = Masker().value({"name": name, "description": description, "tags": tags})
        self._is_open = False

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        where = {key: options.get(key) for key in ("owner", "project", "run_uuid", "is_offline")}
        client = options.get("client")
        if run := _users_run(options):
            where = {key: getattr(run, key) for key in ("owner", "project", "run_uuid")}
            where["is_offline"], client = bool(run._is_offline), run.client
        elif _agrees(options, job := _managed_job()):
            where |= job
        if where["is_offline"] is None:
            where["is_offline"] = _is_set("POLYAXON_IS_OFFLINE")
        if not where["is_offline"]:
            host = client.config.host if client else options.get("host") or os.environ.get("POLYAXON_HOST")
            where["host"] = host and host.rstrip("/")
        return {key: value for key, value in where.items() if value}

    def name_for(self, key: str) -> str:
        return safe_name(key, FORBIDDEN, 120).replace("/", "__").replace(".", "--")

    def native(self) -> Any:
        if self._is_open and not self._sdk_run._event_logger:
            self._sdk_run.set_run_event_logger()
        return self._sdk_run if self._is_open else None

    def open(self, run: RunInfo) -> None:
        self._run, sdk_run = run, self._sdk_run
        if self._users_run or self._is_managed:
            run.state["adopted"] = "yes"
        if not self._users_run:
            # An id that follows from the run needs no note, and a lost reply cannot make a second run.
            ours = uuid.uuid5(uuid.NAMESPACE_OID, without_login(f"{run.id} {sorted(self.location.items())}")).hex
            sdk_run.set_run_uuid(run_uuid := self.location.get("run_uuid", ours))
            folder = Path(self._root or run.directory, run_uuid).absolute()
            if folder.is_symlink() or any(path.is_symlink() for path in folder.rglob("*")):
                raise ValueError(f"{folder} holds a link, which could lead out of the run folder")
            sdk_run.set_artifacts_path(None if self._is_managed else str(folder))
        self._remote = OfflineRun(sdk_run) if sdk_run._is_offline else OnlineRun(sdk_run, uploads=not self._is_managed)
        self._latest: dict[Path, float] = {}
        if not self._users_run:
            new = self._labels | {"name": self._labels["name"] or run.name, "created_at": _date(run.start_time)}
            run.from_start |= self._remote.load_or_create(new, must_exist="run_uuid" in self.location)
        if "adopted" not in run.state:
            self._remote.set_status("running", datetime.now(UTC))
        self._remote.merge("meta_info", {"has_events": True, "has_metrics": True})
        self._is_open = True

    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        lines, last = defaultdict[str, list[str]](list), {}
        for record in batch:
            start = f"{record.step}|{_stamp(record.time)}|"
            for key, value in record.values.items():
                lines[key].append(f"{start}{value}")
            last.update(record.values)
        for key in lines:
            self._append("metric", key, lines[key], batch[0].time, batch[-1].time)
        self._remote.merge("outputs", {key: item if math.isfinite(item) else str(item) for key, item in last.items()})

    def write_params(self, params: Params) -> None:
        # The SDK's JSON has no integer past 64 bits, at any depth.
        values = json.loads(json.dumps(params.values), parse_int=lambda n: int(n) if abs(int(n)) < 2**63 else n)
        self._remote.merge("inputs", values)

    def write_text(self, text: Text) -> None:
        line = json.dumps({"timestamp": _stamp(text.time), "step": text.step, "text": text.text})
        self._append("text", text.key, [line], text.time, text.time)

    def write_histogram(self, histogram: Histogram) -> None:
        # Polyaxon's two names are the reverse of their meaning.
        self._append_event("histogram", histogram, {"values": histogram.counts, "counts": histogram.edges})

    def write_image(self, image: Image) -> None:
        # Each blob has a folder of its own, whose name keeps apart two images at one step.
        source = Path(image.path)
        path = f"assets/image/{image.key}/{image.step}_{source.parent.name}/{source.name}"
        self._put(source, path)
        self._append_event("image", image, {"height": image.height, "width": image.width, "path": path})

    def write_artifact(self, artifact: Artifact) -> None:
        source, folder = Path(artifact.path), f"outputs/{artifact_folder(artifact)}"
        root, files = (source, sorted(source.rglob("*"))) if source.is_dir() else (source.parent, [source])
        for file in filter(Path.is_file, files):
            self._put(file, f"{folder}/{file.relative_to(root).as_posix()}")
        kind, path = ("dir", folder) if source.is_dir() else ("file", f"{folder}/{source.name}")
        # The server fails on an entry that has no summary.
        self._remote.list_artifacts([{"name": artifact.key, "kind": kind, "path": path, "summary": {"path": path}}])

    def _put(self, source: Path, path: str) -> None:
        if not self._remote.upload(source, path):
            (self._remote.folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, self._remote.folder / path)

    def _append_event(self, kind: str, record: Histogram | Image, content: Mapping[str, Any]) -> None:
        line = f"{record.step}|{_stamp(record.time)}|{json.dumps(content)}"
        self._append(kind, record.key, [line], record.time, record.time)

    def _append(self, kind: str, key: str, lines: list[str], earliest: float, latest: float) -> None:
        """Add the lines that an event file lacks. The SDK's writer would add a repeat, and costs far more a point."""
        file = self._remote.event_file(kind, key)
        if earliest <= self._latest.pop(file, math.inf):
            lines = _missing_from(file, lines)
        if lines:
            with file.open("a", encoding="utf-8") as stream:
                stream.write("\n" + "\n".join(lines))
            self._latest[file] = latest

    def flush(self) -> None:
        self._remote.flush()

    def close(self, status: Status) -> None:
        if self._sdk_run._event_logger and not self._users_run:
            self._sdk_run._event_logger.close()
        self._remote.flush(everything=True)
        if status != "running" and "adopted" not in self._run.state:
            self._remote.set_status(STATUSES[status], _date(self._run.end_time or self._run.start_time))
        self._is_open = False


def _missing_from(file: Path, lines: list[str]) -> list[str]:
    kept = file.read_text("utf-8", "replace").split("\n")
    if kept[-1] and kept[-1] not in lines and any(line.startswith(kept[-1]) for line in lines):
        os.truncate(file, file.stat().st_size - len(kept.pop()) - 1)  # A kill or a full disk has torn it.
    present = set(kept)
    return [line for line in lines if line not in present]


def _date(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _stamp(seconds: float) -> str:
    return _date(seconds).isoformat(" ", "microseconds")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "t", "yes", "y", "on")


def _managed_job() -> dict[str, str]:
    parts = os.environ.get("POLYAXON_RUN_INSTANCE", "").split(".")
    if len(parts) != 4 or not _is_set("POLYAXON_IS_MANAGED"):
        return {}
    return {"owner": parts[0], "project": parts[1], "run_uuid": parts[3]}


def _agrees(options: Mapping[str, Any], run: Mapping[str, Any]) -> bool:
    return not options.get("is_new") and all(options.get(key) in (None, value) for key, value in run.items())


def _users_run(options: Mapping[str, Any]) -> Any:
    """The run that is passed in, or the live one of `polyaxon.tracking.init`, unless the options name another."""
    if (run := options.get("run")) is not None:
        if not hasattr(run, "get_artifacts_path"):
            raise TypeError(f"run must be a polyaxon.tracking.Run, not a {type(run).__name__}")
        return run
    run = getattr(sys.modules.get("traceml.tracking"), "TRACKING_RUN", None)
    if not hasattr(run, "_run_data") or run is None or run.status in STATUSES.values():
        return None
    named = {key: getattr(run, key) for key in ("owner", "project", "run_uuid")}
    return run if _agrees(options, named | {"host": run.client.config.host.rstrip("/")}) else None
