"""Trackio, through its local database."""

import hashlib
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.errors import RefusedError, RejectedError
from trackhub.backends.failures import rejecting
from trackhub.backends.files import iso_time, reason_of, source_facts
from trackhub.backends.identity import project_of
from trackhub.backends.names import safe_name
from trackhub.backends.options import settled_path
from trackhub.backends.trackio import private
from trackhub.journal import records
from trackhub.support.paths import StrPath

DEFAULT_PROJECT = "trackhub"
# The columns that Trackio adds to each row, and the config's own entries.
FORBIDDEN = r"^(?=(project|run|timestamp|step|time|metrics)\Z)|^_(?=[A-Z_])"
# Trackio keeps some beginnings and endings for its own files.
FORBIDDEN_IN_NAMES = r"[^A-Za-z0-9_-]|(?<=^registry)-|_(?=(system|configs|traces|artifact(s|_[a-z]+))\Z)"


class TrackioBackend(Backend):
    """Writes to a project of the store that `trackio show` serves. `dir` can only be Trackio's own folder."""

    requires = {"trackio": "trackio"}
    address_options = ()
    path_options = ("dir",)
    _private_names = private.NAMES
    shows_captions = True
    takes_any_order = True
    largest_value = sys.float_info.max
    _stores_nan_unseen = True

    def __init__(self, project: str | None = None, dir: StrPath | None = None) -> None:
        import trackio

        self._trackio = trackio

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        return {"project": options.get("project"), "dir": settled_path(options.get("dir") or _store_folder(), "dir")}

    def name_for(self, key: str) -> str:
        return safe_name(key, FORBIDDEN, sys.maxsize)

    def has_run(self, run: RunInfo) -> bool:
        return run.id in self._names_in_project(run)

    def _names_in_project(self, run: RunInfo) -> dict[str, str]:
        """Choose the run's project, and return the names of its runs by id."""
        if self.location["dir"] != settled_path(_store_folder(), "dir"):
            raise RejectedError(f"Trackio chooses its folder on import: set TRACKIO_DIR={self.location['dir']}")
        self._storage = private.storage()
        labelled = safe_name(project_of(run) or DEFAULT_PROJECT, FORBIDDEN_IN_NAMES, 100)
        self._project = str(self.location["project"] or run.state.get("project") or labelled)
        with rejecting("Trackio"):
            self._storage.validate_project_name(self._project)
        return {found["id"]: found["name"] for found in self._storage.get_run_records(self._project)}

    def open(self, run: RunInfo) -> None:
        if not private.may_write_database():
            raise RefusedError("Trackio's folder is shared: sync from one machine, with TRACKIO_STORAGE_MODE=sqlite")
        names = self._names_in_project(run)
        run.state["project"] = self._project
        run.from_start |= run.id not in names
        self._run = run
        self._name = names.get(run.id, run.name)
        self._config = self._storage.get_run_config(self._project, run_id=run.id) or {}
        self._update_config({"_Created": iso_time(run.start_time), "trackhub.status": "running"})

    def _log(self, rows: Sequence[tuple[float, int, Mapping[str, Any]]], config: dict[str, Any] | None = None) -> None:
        """Store rows, each a time, a step and values. Trackio skips one whose id it knows."""
        times, steps, values = zip(*rows, strict=True)
        ids = [self._id_of(row) for row in rows]
        stamps = list(map(iso_time, times))
        with rejecting("Trackio"):
            self._storage.bulk_log(self._project, self._name, values, steps, stamps, config, ids, run_id=self._run.id)

    def _id_of(self, content: object) -> str:
        return hashlib.sha256(msgspec.json.encode([self._run.id, content])).hexdigest()[:32]

    def _update_config(self, changes: Mapping[str, Any]) -> None:
        config = {**self._config, **changes}
        self._log([(self._run.start_time, 0, {})], config)  # A config is stored only with a row.
        self._config = config

    def write_scalars(self, batch: Sequence[records.Scalars]) -> None:
        self._log([(record.time, record.step, record.values) for record in batch])

    def take_back(self, first_steps: Mapping[str, int], results: Collection[str]) -> None:
        private.delete_values(self._project, self._run.id, first_steps, media=False)

    def take_back_media(self, first_steps: Mapping[str, int]) -> None:
        private.delete_values(self._project, self._run.id, first_steps, media=True)

    def write_params(self, params: records.Params) -> None:
        self._update_config(params.values)

    def write_labels(self, labels: records.Labels) -> None:
        if labels.name != self._name:
            with rejecting("Trackio"):
                self._storage.rename_run(self._project, self._name, labels.name, self._run.id)
            self._name = labels.name
        wanted = {f"trackhub.{label}": getattr(labels, label) for label in ("project", "tags", "notes")}
        wanted["_Group"] = labels.group
        self._update_config({key: value for key, value in wanted.items() if value or key in self._config})

    def write_provenance(self, provenance: records.Provenance) -> None:
        self._update_config({f"trackhub.{name}": fact for name, fact in source_facts(provenance).items()})

    def write_systemmetrics(self, readings: records.SystemMetrics) -> None:
        values = {key.removeprefix("system/"): value for key, value in readings.values.items()}
        row = [values], [iso_time(readings.time)], [self._id_of(readings)]
        self._storage.bulk_log_system(self._project, self._name, *row, run_id=self._run.id)

    def _log_object(self, record: Any, kind: str, **fields: object) -> None:
        self._log([(record.time, record.step, {record.key: {"_type": f"trackio.{kind}", **fields}})])

    def _log_file(self, record: Any, caption: str | None = None) -> None:
        name = self._id_of([record.time, record.step, record.key]) + Path(record.path).suffix
        path = private.store_media(record.path, self._project, f"{self._run.id}/{name}")
        self._log_object(record, record.kind, file_path=path, caption=caption)

    def write_text(self, text: records.Text) -> None:
        if text.markdown:
            self._log_object(text, "markdown", _value=text.text)
        else:  # Trackio's Markdown has no way to escape text, and a cell is shown as it is.
            self._log_object(text, "table", _value=[{"text": text.text}])

    def write_histogram(self, histogram: records.Histogram) -> None:
        self._log_object(histogram, "histogram", bins=histogram.edges, values=histogram.counts)

    def write_table(self, table: records.Table) -> None:
        self._log_object(table, "table", _value=[dict(zip(table.columns, row, strict=True)) for row in table.rows])

    def write_image(self, image: records.Image) -> None:
        self._log_file(image, image.caption)

    write_audio = write_video = _log_file

    def write_artifact(self, artifact: records.Artifact) -> None:
        # Artifacts belong to the project, so the name says whose this is.
        name = safe_name(f"{self._run.id[:8]}-{artifact.key}", r"[^A-Za-z0-9_.-]", 128)
        with rejecting("Trackio"):
            stored = self._trackio.Artifact(name, "artifact", metadata={"key": artifact.key, "step": artifact.step})
            add = stored.add_dir if Path(artifact.path).is_dir() else stored.add_file
            add(artifact.path)
            private.store_artifact(stored, self._project, self._name, self._run.id)

    def close(self, status: records.Status) -> None:
        self._update_config({"trackhub.status": status})
        failure = self._run.failure
        if failure:
            times, ids = [iso_time(failure.time)], [self._id_of(failure)]
            alert = [reason_of(failure)], [failure.traceback], ["error"], [None], times, ids
            self._storage.bulk_alert(self._project, self._name, *alert, run_id=self._run.id)


def _store_folder() -> Path:
    """Return the folder that Trackio has chosen, or will choose once it is imported."""
    chosen = getattr(sys.modules.get("trackio"), "TRACKIO_DIR", None) or os.environ.get("TRACKIO_DIR")
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(chosen or Path(os.environ.get("HF_HOME") or Path(cache, "huggingface"), "trackio"))
