"""Finding W&B's run folders, and reading their records."""

import os
import re
import zlib
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from trackhub.journal.records import Artifact, Axis, End, Entry, Labels, Params, Scalars, Summary, SystemMetrics
from trackhub.sources.base import NewProcess, Source, SourceRun
from trackhub.sources.files import file_within, version_of, walk_folders
from trackhub.sources.trainings import numbered
from trackhub.sources.values import dotted_items, is_number
from trackhub.sources.wandb.folders import OWN_STEP, Origin, is_own_step, origin_of, trainings_among
from trackhub.sources.wandb.history import records_in, values_of
from trackhub.sources.wandb.steps import Steps
from trackhub.support.framing.wandb import RecordFile
from trackhub.support.secrets import Masker

OWN_AGE = "system/seconds"
OWN_SYSTEM_PREFIX = "machine_stats/"
KILLED_EXIT_CODE = 255
LAST_WRITE_SECONDS = 2.0
_SDKS_OWN_FILES = ("media/", "wandb-", "output.log", "config.yaml", "requirements.txt", "conda-environment.yaml")
_CODE_AND_DIFFS = re.compile(r"code/.*|(upstream_)?diff(_\w+)?\.patch")
"""The SDK saves these by itself, and they may hold secrets."""


class WandBSource(Source):
    """The folders that the SDK leaves in `wandb/`, online or offline. Those of one training are one run."""

    requires = {"wandb": "wandb"}

    def __init__(self) -> None:
        self._origins: dict[Path, Origin] = {}

    def find(self, location: str) -> Iterator[SourceRun]:
        attempts: dict[str, dict[Origin, Path]] = {}
        for path in (path for folder in walk_folders(location) for path in folder.files if path.suffix == ".wandb"):
            origin = self._origins.get(path) or origin_of(path)
            if origin is not None and (
                origin.is_own or datetime.now().timestamp() > path.stat().st_mtime + LAST_WRITE_SECONDS
            ):
                self._origins[path] = origin
            origin = origin or Origin(0, str(path), "")
            attempts.setdefault(origin.run, {})[origin] = path  # A copy of a folder counts once.
        for by_origin in attempts.values():
            trainings = trainings_among(by_origin)
            for index, origins in enumerate(trainings):
                first, paths = origins[0], [by_origin[origin] for origin in origins]
                later = [by_origin[origin] for training in trainings[index + 1 :] for origin in training]
                home = Path(os.path.commonpath([path.parent for path in paths]))
                run_id = paths[0].stem.removeprefix("run-")
                run = SourceRun(f"{first.run} {first.start}", first.name or numbered(run_id, index), home)
                run.version, run.details = version_of(paths), (paths, later)
                run.origin = run_id if all(origin.is_own for origin in origins) else None
                yield run

    def read(self, run: SourceRun) -> Iterator[Entry]:
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from wandb.proto.wandb_internal_pb2 import Record

        paths, later = run.details
        if any(path.parent.name in run.state.get("offsets", ()) for path in later):  # It had yet to show what it is.
            yield NewProcess(0, replaces_all=True)
            run.state.clear()
        offsets = run.state.setdefault("offsets", {})
        readers = [_Reader(run, path.parent / "files") for path in paths]
        for path, reader in zip(paths, readers, strict=True):
            if offsets and path.parent.name not in offsets:
                run.state.pop("ending", None)
                yield NewProcess(0)
                _forget_saved_files(run, path.parent / "files")
            file = RecordFile(path, offsets.get(path.parent.name, 0))
            for data in file.records():
                try:
                    yield from reader.records_in(Record.FromString(data))
                except (DecodeError, ValueError, TypeError, AttributeError, OverflowError, RecursionError):
                    run.left_out["damaged records"] += 1
                offsets[path.parent.name] = file.offset
            if file.trouble:
                run.left_out[f"{file.trouble} ends of run files"] += 1
        for reader in readers:  # Nothing says when a file was saved, so no resume may supersede it.
            yield from reader.saved_files()
        summary = run.state.get("summary", {})
        yield Summary(0, {key: float(text) for key, (kind, text) in summary.items() if kind == "number"})
        yield Params(0, {f"summary.{key}": text for key, (kind, text) in summary.items() if kind == "text"})
        run.left_out["tables, media and lists that are only in the summary"] += sum(
            kind == "other" for kind, _ in summary.values()
        )
        ended_at, status = run.state.get("ending", (0, "killed"))
        yield End(ended_at, status, guessed="ending" not in run.state)


def _forget_saved_files(run: SourceRun, later_files: Path) -> None:
    """Have the files taken again that a resume may supersede, unless the later process has its own."""
    for saved in run.state["files"].values():
        saved |= {name: None for name in saved if not os.path.exists(later_files / name)}


class _Reader:
    """Turns the records of one of a run's files into ours. What it must remember is in the run's state."""

    def __init__(self, run: SourceRun, files: Path) -> None:
        self._run = run
        self._state = run.state
        self._files = files
        self._saved = run.state.setdefault("files", {}).setdefault(files.parent.name, {})
        self._summary = run.state.setdefault("summary", {})

    @cached_property
    def _steps(self) -> Steps:
        """Made late, since it begins where the earlier files have ended."""
        return Steps(self._run, self._files.parent.name)

    def records_in(self, record: Any) -> Iterator[Entry]:
        match record.WhichOneof("record_type"):
            case "run":
                yield from self._start(record.run)
            case "config":
                yield from self._config(record.config)
            case "history":
                yield from self._row(record.history)
            case "telemetry" if record.telemetry.feature.set_step_log:
                self._steps.note_given_step()
            case "summary":
                # Such a copy of a row comes before the row, and would outlast it in a file that was cut between them.
                items = [item for item in record.summary.update if not getattr(item, "latest_from_history", False)]
                self._note_summary(values_of(items))
                for item in record.summary.remove:
                    self._summary.pop(".".join(item.nested_key or [item.key]), None)
            case "metric":
                yield from self._definition(record.metric)
            case "files":
                self._note_saved_files(item.path for item in record.files.files)
            case "exit" if not getattr(record.exit, "not_complete", False):
                self._note_exit(record.exit)
            case "stats":
                self._run.left_out["system metric readings"] += 1
            case "artifact" if record.artifact.type != "run_table":
                self._run.left_out["artifacts that are kept elsewhere"] += 1

    def _start(self, run: Any) -> Iterator[Entry]:
        if run.telemetry.feature.tensorboard_sync or run.telemetry.feature.tensorboard_patch:
            self._state["syncs_tensorboard"] = True
        if run.HasField("start_time"):
            self._state["started"] = run.start_time.ToMicroseconds() / 1e6
            self._run.start_time = self._run.start_time or self._state["started"]
        tags = [*run.tags, *([f"job_type={run.job_type}"] if run.job_type else [])]
        name, project = run.display_name or self._run.name, run.project or None
        yield Labels(0, name, project, run.run_group or None, tags, run.notes or None)
        yield from self._config(run.config)

    def _config(self, config: Any) -> Iterator[Entry]:
        values = values_of(config.update)
        values.pop("_wandb", None)
        moved = {label: values.pop(f"trackhub.{label}", None) for label in ("project", "group")}
        if any(moved.values()):
            yield Labels(0, "", moved["project"], moved["group"])
        yield Params(0, values)

    def _definition(self, metric: Any) -> Iterator[Entry]:
        pattern, axis = self._key(metric.name or metric.glob_name), self._key(metric.step_metric)
        if is_own_step(metric):
            self._state["is_own"] = True
        elif axis and not (self._state.get("is_own") and axis in (OWN_STEP, OWN_AGE)):
            yield Axis(0, pattern, axis)

    def _key(self, name: str) -> str:
        """Return the key that trackhub was given for one of its curves in W&B."""
        is_renamed = name.startswith(OWN_SYSTEM_PREFIX) and self._state.get("is_own")
        return f"system/{name.removeprefix(OWN_SYSTEM_PREFIX)}" if is_renamed else name

    def _row(self, history: Any) -> Iterator[Entry]:
        row = values_of(history.item)
        time = float(row.get("_timestamp", 0))
        step = row.get("_step", history.step.num)
        last_values = self._state.setdefault("last_values", {})
        for key, value in dotted_items(row):
            last_values[key] = _digest(value)
            self._summary.pop(key, None)
        is_system = False
        if self._state.get("is_own"):
            row = {self._key(name): value for name, value in row.items()}
            is_system = OWN_AGE in row
            step = row.pop(OWN_AGE if is_system else OWN_STEP, step)
        elif self._state.get("syncs_tensorboard") and is_number(row.get(OWN_STEP)):  # W&B's own step counts the rows.
            self._steps.in_whole_run(int(step), has_step_field=history.HasField("step"))
            step = row.pop(OWN_STEP)
        else:
            step = self._steps.in_whole_run(int(step), has_step_field=history.HasField("step"))
        for record in records_in(row, time, int(step), self._files, self._run):
            yield SystemMetrics(time, record.step, record.values) if is_system and type(record) is Scalars else record

    def _note_summary(self, values: dict[str, Any]) -> None:
        """Keep what the script has set itself. Some SDKs also store each row here, before or after its history."""
        last_values = self._state.get("last_values", {})
        for key, value in dotted_items(values):
            if key == "trackhub/ended":
                self._state["ended"] = datetime.fromisoformat(value).timestamp()
            elif key.startswith(("_", "trackhub/")) or last_values.get(key) == _digest(value):
                continue
            elif is_number(value):
                self._summary[key] = ["number", repr(float(value))]  # JSON has no NaN.
            elif isinstance(value, str):
                self._summary[key] = ["text", Masker().value(value, key)]
            elif value is not None and key not in last_values:
                self._summary[key] = ["other", ""]

    def _note_saved_files(self, names: Iterable[str]) -> None:
        for name in names:
            if not name.startswith(_SDKS_OWN_FILES) and not _CODE_AND_DIFFS.fullmatch(name):
                self._saved.setdefault(name, None)

    def saved_files(self) -> Iterator[Entry]:
        """Yield the files that the script has saved or written to `run.dir`, each again if it has changed."""
        written = sorted(path for path in self._files.rglob("*") if path.is_file())
        self._note_saved_files(path.relative_to(self._files).as_posix() for path in written)
        for name, taken in self._saved.items():
            version = version_of([self._files / name])
            if version != taken:
                try:
                    yield Artifact(0, name, None, str(self._original_of(name) or file_within(self._files, name)))
                    self._saved[name] = version
                except ValueError:
                    self._run.left_out["saved files that are missing, changed since, or outside the project"] += 1
                    self._run.version = None

    def _original_of(self, name: str) -> Path | None:
        """Return the file that `wandb.save` has linked to, if it is in the project and no later run has changed it."""
        link, project = self._files / name, Path(os.path.realpath(self._files)).parents[2]
        original = Path(os.path.realpath(link))
        if not (original.is_file() and original.is_relative_to(project) and original.name == link.name):
            return None
        is_hidden = any(part.startswith(".") for part in original.relative_to(project).parts)
        logs = [path.stat() for path in self._files.parent.glob("*.wandb")]
        status = original.stat()
        is_runs = any(
            status.st_uid == log.st_uid and status.st_mtime < log.st_mtime + LAST_WRITE_SECONDS for log in logs
        )
        if is_hidden or not is_runs or self._files.parent.parent.name != "wandb":
            return None
        self._run._elsewhere.append(original)
        return original

    def _note_exit(self, ending: Any) -> None:
        status = {0: "finished", KILLED_EXIT_CODE: "killed"}.get(ending.exit_code, "failed")
        by_runtime = self._state.get("started", 0) + ending.runtime if ending.runtime else 0
        self._state["ending"] = self._state.pop("ended", by_runtime), status


def _digest(value: object) -> int:
    """The state is not masked, so it must hold no value itself."""
    return zlib.crc32(ascii(value).encode())
