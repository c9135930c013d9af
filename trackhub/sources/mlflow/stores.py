"""MLflow's three kinds of store. The SDK would migrate an old database, so it is used for servers alone."""

import math
import os
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from trackhub.sources.files import Database, file_within, small_text, version_of, walk_folders
from trackhub.sources.settings_files import load_mapping
from trackhub.support.notices import warn
from trackhub.support.waiting import call_with_timeout

STATUS_NUMBERS = {1: "RUNNING", 2: "SCHEDULED", 3: "FINISHED", 4: "FAILED", 5: "KILLED"}
TABLES = ("runs", "params", "tags", "metrics", "experiments")
FIRST_ANSWER_SECONDS = 10.0
IMPATIENCE = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1"}
"""By default the client tries a dead server for four minutes. What fails here is tried again by the next import."""


class Model(NamedTuple):
    """A model that MLflow 3 keeps beside the runs. `place` is its folder if found, or on a server its record."""

    run_id: str | None
    created: int
    id: str
    name: str
    place: Any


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
    models: dict[str, Any] = field(default_factory=dict, kw_only=True)
    """The place of each model that it has logged, by the folder that MLflow 2 had it in among the artifacts."""
    elsewhere: int = field(default=0, kw_only=True)
    """How many of its models, and of its one store of artifacts, are out of reach."""

    def take_models(self, models: Iterable[Model]) -> None:
        """Note those that are this run's."""
        for model in sorted((model for model in models if model.run_id == self.id), key=lambda model: model[1:3]):
            self.elsewhere += model.place is None
            if model.place is not None:
                self.models[f"{model.name}-{model.id}" if model.name in self.models else model.name] = model.place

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
        """Return the size of each file among its artifacts and models."""
        sizes = self._sizes_in(None)
        for name, place in self.models.items():
            sizes |= {f"{name}/{path}": size for path, size in self._sizes_in(place).items()}
        return sizes

    def artifact(self, name: str, scratch: Path) -> Path:
        """Return one of those files. A store that has to fetch it puts it into `scratch`."""
        model, _, path = name.partition("/")
        is_models = model in self.models and path in self._sizes_in(self.models[model])
        return self._fetch(self.models[model], path, scratch) if is_models else self._fetch(None, name, scratch)

    def _sizes_in(self, model: Any) -> dict[str, int]:
        folder: Any = model or self.home
        paths = sorted(folder.rglob("*")) if folder else []
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths if path.is_file()}

    def _fetch(self, model: Any, name: str, scratch: Path) -> Path:
        folder: Any = model or self.home
        return file_within(folder, name)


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


def _without_orphans(models: list[Model]) -> list[Model]:
    orphans = sum(not model.run_id for model in models)
    if orphans:
        warn(f"{orphans:,} of MLflow's models were logged outside any run, and are left out", repeat=False)
    return [model for model in models if model.run_id]


def models_in_folder(experiment: Path) -> list[Model]:
    """Return the models of an experiment in an `mlruns` folder."""
    models = []
    for path in experiment.glob("models/*/meta.yaml"):
        meta = load_mapping(path)
        place = _artifact_folder(
            experiment.parent.parent, str(meta.get("artifact_location")), path.parent / "artifacts"
        )
        if meta.get("lifecycle_stage") != "deleted":
            facts = meta.get("source_run_id"), meta.get("creation_timestamp") or 0, path.parent.name
            models.append(Model(*facts, str(meta.get("name")), place))
    return _without_orphans(models)


def run_in_folder(folder: Path, models: list[Model]) -> Iterator[StoredRun]:
    """Yield the run in a folder, unless it is deleted, or the folder is a model's."""
    meta = load_mapping(folder / "meta.yaml")
    if meta.get("lifecycle_stage") == "deleted" or "model_id" in meta:
        return
    experiment = folder.parent / "meta.yaml"
    run = _RunInFolder(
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
    yield _with_local_models(run, models, str(meta.get("artifact_uri")))


def _with_local_models(run: StoredRun, models: list[Model], artifact_uri: str) -> StoredRun:
    run.take_models(models)
    if run.models:
        run.version = f"{run.version} {version_of(path for place in run.models.values() for path in place.rglob('*'))}"
    address = urlsplit(artifact_uri)
    is_remote = address.scheme not in ("", "file", "mlflow-artifacts")
    run.elsewhere += run.home is None and (is_remote or os.path.isdir(unquote(address.path)))
    return run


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
    project, models = database.path.parent, []
    for row in database.rows("SELECT * FROM logged_models") if database.columns("logged_models") else ():
        usual = project / "mlruns" / str(row["experiment_id"]) / "models" / row["model_id"] / "artifacts"
        place = _artifact_folder(project, row["artifact_location"], usual)
        if row["lifecycle_stage"] != "deleted":
            models.append(
                Model(row["source_run_id"], row["creation_timestamp_ms"], row["model_id"], row["name"], place)
            )
    models = _without_orphans(models)
    for row in list(database.rows("SELECT * FROM runs WHERE lifecycle_stage != 'deleted' ORDER BY start_time")):
        beside = database.path.parent / "mlruns" / str(row["experiment_id"]) / row["run_uuid"] / "artifacts"
        home = _artifact_folder(database.path.parent, row["artifact_uri"] or "", beside)
        run = _RunInDatabase(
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
        yield _with_local_models(run, models, row["artifact_uri"] or "")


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

    def _sizes_in(self, model: Any, folder: str | None = None) -> dict[str, int]:
        sizes: dict[str, int] = {}
        with _server_errors():
            if model is None:
                items = self.client.list_artifacts(self.id, folder)
            else:
                items = self.client.list_logged_model_artifacts(model.model_id, folder)
        for item in items:
            sizes |= self._sizes_in(model, item.path) if item.is_dir else {item.path: item.file_size}
        return sizes

    def _fetch(self, model: Any, name: str, scratch: Path) -> Path:
        from mlflow.artifacts import download_artifacts

        with _server_errors():
            if model is None:
                return file_within(scratch, self.client.download_artifacts(self.id, name, str(scratch)))
            address, server = f"{model.artifact_location}/{name}", self.client.tracking_uri
            return file_within(scratch, download_artifacts(address, dst_path=str(scratch), tracking_uri=server))


def runs_on_server(uri: str) -> Iterator[StoredRun]:
    """Return the runs of a tracking server."""
    try:
        from mlflow import MlflowClient
    except ImportError:
        raise ImportError("reading an MLflow server needs its client: pip install mlflow-skinny") from None

    with _server_errors():
        client = MlflowClient(uri)
        call_with_timeout(lambda: client.search_experiments(max_results=1), FIRST_ANSWER_SECONDS)
        runs: list[StoredRun] = []
        for experiment in _all_pages(client.search_experiments):
            models = _without_orphans(_models_on_server(client, experiment.experiment_id))
            for found in _all_pages(client.search_runs, [experiment.experiment_id]):
                info = found.info
                facts = info.run_id, info.run_name, experiment.name, info.status, info.start_time, info.end_time
                run = _RunOnServer(*facts, None, None, client, found.data)
                run.take_models(models)
                with suppress(OSError, ImportError):  # Then it has no version, and `read` will say why.
                    run.version = None if info.status == "RUNNING" else _version_on_server(run)
                runs.append(run)
    return iter(runs)


def _models_on_server(client: Any, experiment_id: str) -> list[Model]:
    from mlflow.exceptions import MlflowException

    try:
        found = list(_all_pages(client.search_logged_models, [experiment_id]))
    except AttributeError:  # The client is of MLflow 2.
        return []
    except MlflowException as error:
        if error.error_code == "ENDPOINT_NOT_FOUND" or "404" in str(error):  # The server is.
            return []
        raise
    return [Model(each.source_run_id, each.creation_timestamp, each.model_id, each.name, each) for each in found]


def _version_on_server(run: _RunOnServer) -> str:
    parts = (run.data.metrics, run.data.params, run.data.tags, run.artifacts())
    return f"{run.status} {run.end_time} {zlib.crc32(ascii([sorted(part.items()) for part in parts]).encode())}"


def _all_pages(search: Any, *arguments: Any) -> Iterator[Any]:
    page = search(*arguments)
    yield from page
    while page.token:
        page = search(*arguments, page_token=page.token)
        yield from page


@contextmanager
def _server_errors() -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    unset = {name: value for name, value in IMPATIENCE.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    except MlflowException as error:
        raise OSError(f"MLflow: {error}") from None
    finally:
        for name in unset:
            os.environ.pop(name, None)


def _unclipped(value: float) -> float:
    """MLflow stores an infinity as the largest float."""
    return value * math.inf if abs(value) == sys.float_info.max else value
