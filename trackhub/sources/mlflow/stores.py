"""MLflow's three kinds of store. The SDK would migrate an old database, so it is used for servers alone."""

import math
import os
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from trackhub.sources.files import Database, file_within, small_text, version_of, walk_folders
from trackhub.sources.settings_files import load_mapping

STATUS_NUMBERS = {1: "RUNNING", 2: "SCHEDULED", 3: "FINISHED", 4: "FAILED", 5: "KILLED"}
TABLES = ("runs", "params", "tags", "metrics", "experiments")


class Point(NamedTuple):
    """A value of a metric. Times are in milliseconds, as everywhere in MLflow."""

    time: int
    step: int
    value: float


@dataclass
class StoredRun(ABC):
    """What every store has of a run."""

    id: str
    name: str | None
    experiment: str | None
    status: str
    start_time: int | None
    end_time: int | None
    home: Path | None
    """The folder with its artifacts, if that is on this machine."""
    version: str | None

    @abstractmethod
    def texts(self, kind: str) -> dict[str, str]:
        """Return its "params" or its "tags"."""

    @abstractmethod
    def keys(self) -> list[str]:
        """Return the keys of its metrics."""

    @abstractmethod
    def points(self, key: str, start: int) -> Iterator[Point | None]:
        """Yield a metric's points from the `start`-th on, in the order of logging. None stands for a damaged one."""

    def artifacts(self) -> dict[str, int]:
        """Return the size of each file among its artifacts."""
        paths = sorted(self.home.rglob("*")) if self.home else []
        return {path.relative_to(self.home or "").as_posix(): path.stat().st_size for path in paths if path.is_file()}

    def artifact(self, name: str, scratch: Path) -> Path:
        """Return one of those files. A store that has to fetch it puts it into `scratch`."""
        assert self.home is not None
        return file_within(self.home, name)


@dataclass
class _RunInFolder(StoredRun):
    """A run in an `mlruns` folder."""

    folder: Path

    def _files(self, kind: str) -> dict[str, Path]:
        paths = [path for path in sorted((self.folder / kind).rglob("*")) if path.is_file() and not path.is_symlink()]
        return {path.relative_to(self.folder / kind).as_posix(): path for path in paths}

    def texts(self, kind: str) -> dict[str, str]:
        return {key: small_text(path) for key, path in self._files(kind).items()}

    def keys(self) -> list[str]:
        return list(self._files("metrics"))

    def points(self, key: str, start: int) -> Iterator[Point | None]:
        with (self.folder / "metrics" / key).open("rb") as file:
            for line in islice(file, start, None):
                if not line.endswith(b"\n") and self.status == "RUNNING":  # It is still being written.
                    return
                try:
                    time, value, step, *_ = *line.split(), b"0"
                    yield Point(int(time), int(step), float(value))
                except ValueError:
                    yield None


def run_folders(location: str) -> Iterator[Path]:
    """Yield the folders of runs in the `mlruns` folders at or below a location. Git keeps none of their empty parts."""
    for folder, files in walk_folders(location):
        if folder / "meta.yaml" in files and any((folder / kind).is_dir() for kind in ("metrics", "params")):
            yield folder


def run_in_folder(folder: Path) -> Iterator[StoredRun]:
    """Yield the run in a folder, unless it is deleted, or the folder is a model's."""
    meta = load_mapping(folder / "meta.yaml")
    if meta.get("lifecycle_stage") == "deleted" or "model_id" in meta:
        return
    experiment = folder.parent / "meta.yaml"
    yield _RunInFolder(
        str(meta.get("run_id") or meta.get("run_uuid") or folder.name),
        meta.get("run_name") or meta.get("name"),
        load_mapping(experiment).get("name") if experiment.is_file() else None,
        STATUS_NUMBERS.get(meta.get("status", 0), "RUNNING"),
        meta.get("start_time"),
        meta.get("end_time"),
        _artifact_folder(folder.parent.parent.parent, str(meta.get("artifact_uri")), folder / "artifacts"),
        version_of(folder.rglob("*")),
        folder,
    )


@dataclass
class _RunInDatabase(StoredRun):
    """A run in an SQLite database."""

    database: Database

    def texts(self, kind: str) -> dict[str, str]:
        rows = self.database.rows(f"SELECT key, value FROM {kind} WHERE run_uuid = ?", self.id)
        return {key: value or "" for key, value in rows}

    def keys(self) -> list[str]:
        return [key for (key,) in self.database.rows("SELECT DISTINCT key FROM metrics WHERE run_uuid = ?", self.id)]

    def points(self, key: str, start: int) -> Iterator[Point | None]:
        query = "SELECT * FROM metrics WHERE run_uuid = ? AND key = ? ORDER BY rowid LIMIT -1 OFFSET ?"
        for row in map(dict, self.database.rows(query, self.id, key, start)):
            value = math.nan if row.get("is_nan") else row["value"]
            yield Point(row["timestamp"], row.get("step", 0), _unclipped(value))


def runs_in_database(database: Database) -> Iterator[StoredRun]:
    """Yield the runs of an SQLite database."""
    experiments = {row["experiment_id"]: row["name"] for row in database.rows("SELECT * FROM experiments")}
    for row in list(database.rows("SELECT * FROM runs WHERE lifecycle_stage != 'deleted' ORDER BY start_time")):
        beside = database.path.parent / "mlruns" / str(row["experiment_id"]) / row["run_uuid"] / "artifacts"
        home = _artifact_folder(database.path.parent, row["artifact_uri"] or "", beside)
        yield _RunInDatabase(
            row["run_uuid"],
            row["name"],
            experiments.get(row["experiment_id"]),
            row["status"],
            row["start_time"],
            row["end_time"],
            home,
            f"{database.version} {version_of(home.rglob('*') if home else ())}",
            database,
        )


def _artifact_folder(project: Path, uri: str, usual: Path) -> Path | None:
    """Return where a run's artifacts are. The stored address may be another machine's, and is obeyed only nearby."""
    address = urlsplit(uri)
    path = unquote(address.path)
    stored = project / "mlartifacts" / path.lstrip("/") if address.scheme == "mlflow-artifacts" else project / path
    for folder in (usual, stored):
        is_nearby = Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(project))
        if is_nearby and folder.name == "artifacts" and folder.is_dir():
            return folder
    return None


@dataclass
class _RunOnServer(StoredRun):
    """A run on a server."""

    client: Any
    data: Any

    def texts(self, kind: str) -> dict[str, str]:
        return dict(getattr(self.data, kind))

    def keys(self) -> list[str]:
        return list(self.data.metrics)

    def points(self, key: str, start: int) -> Iterator[Point | None]:
        with _server_errors():
            history = self.client.get_metric_history(self.id, key)
        for metric in sorted(history, key=lambda metric: (metric.timestamp, metric.step))[start:]:
            yield Point(metric.timestamp, metric.step, _unclipped(metric.value))

    def artifacts(self, folder: str | None = None) -> dict[str, int]:
        sizes: dict[str, int] = {}
        with _server_errors():
            for item in self.client.list_artifacts(self.id, folder):
                sizes |= self.artifacts(item.path) if item.is_dir else {item.path: item.file_size}
        return sizes

    def artifact(self, name: str, scratch: Path) -> Path:
        with _server_errors():
            return file_within(scratch, self.client.download_artifacts(self.id, name, str(scratch)))


def runs_on_server(uri: str) -> Iterator[StoredRun]:
    """Yield the runs of a tracking server."""
    try:
        from mlflow import MlflowClient
    except ImportError:
        raise ImportError("reading an MLflow server needs its client: pip install mlflow-skinny") from None

    with _server_errors():
        client = MlflowClient(uri)
        for experiment in _all_pages(client.search_experiments):
            for run in _all_pages(client.search_runs, [experiment.experiment_id]):
                info = run.info
                times = info.start_time, info.end_time
                version = f"{info.status} {info.end_time} {_digest(run.data)}" if info.status != "RUNNING" else None
                facts = info.run_id, info.run_name, experiment.name, info.status
                yield _RunOnServer(*facts, *times, None, version, client, run.data)


def _digest(data: Any) -> int:
    return zlib.crc32(ascii([sorted(part.items()) for part in (data.metrics, data.params, data.tags)]).encode())


def _all_pages(search: Any, *arguments: Any) -> Iterator[Any]:
    page = search(*arguments)
    yield from page
    while page.token:
        page = search(*arguments, page_token=page.token)
        yield from page


@contextmanager
def _server_errors() -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        raise OSError(f"MLflow: {error}") from None


def _unclipped(value: float) -> float:
    """MLflow stores an infinity as the largest float."""
    return value * math.inf if abs(value) == sys.float_info.max else value
