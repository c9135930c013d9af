"""MLflow, through `MlflowClient`."""

import getpass
import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend, RunInfo
from trackhub.backends.files import artifact_folder, histogram_json
from trackhub.backends.mlflow_sdk import CurrentRun, RunCalls, log_metrics, sdk_call, settled_uri, users_run
from trackhub.backends.names import file_name, safe_name
from trackhub.journal.records import Artifact, Histogram, Image, Params, Scalars, Status, Text
from trackhub.support.notices import WarnOnce
from trackhub.support.secrets import Masker, without_password

FORBIDDEN = r"[^\w./: -]|(?<![^/])(/|\.(?=\.|/|\Z))|/\Z"
LONGEST_PARAM = 6000
ID_TAG = "trackhub.id"
FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}  # MLflow's name for a kind that trains models.


class MLflowBackend(Backend):
    """With no `tracking_uri` here, in `mlflow` or in the environment, uses `mlflow.db` in the working directory."""

    requires = {"mlflow": "mlflow"}
    batch_points = 1000

    def __init__(
        self,
        tracking_uri: str | os.PathLike[str] | None = None,
        experiment_name: str | None = None,
        run_name: str | None = None,
        run_id: str | None = None,
        tags: Mapping[str, Any] | None = None,
        *,
        experiment_id: str | None = None,
    ) -> None:
        import mlflow

        self._mlflow, self._uri = mlflow, self.location["tracking_uri"]
        self._run_name = run_name
        self._tags = {str(key): str(value) for key, value in Masker().value(tags or {}).items()}
        self._adopted = users_run(self._uri, run_id)
        self._current = CurrentRun(self._uri)
        self._warn = WarnOnce()
        if self._uri.startswith("sqlite:"):
            self.open_wait = 120.0  # Making the tables takes seconds, and no network can be at fault.

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        mlflow = sys.modules.get("mlflow")
        is_set = mlflow and mlflow.is_tracking_uri_set()
        ambient = mlflow.get_tracking_uri() if mlflow and is_set else os.environ.get("MLFLOW_TRACKING_URI", "")
        uri = os.fspath(options.get("tracking_uri") or ambient or "sqlite:///mlflow.db")
        if uri == without_password(ambient):  # As a run folder keeps it.
            uri = ambient
        experiment = {key: options.get(key) for key in ("experiment_name", "experiment_id")}
        if not any(experiment.values()):  # `mlflow.set_experiment` sets these variables too.
            experiment = {key: os.environ.get(f"MLFLOW_{key.upper()}") for key in experiment}
        return {
            "tracking_uri": settled_uri(uri),
            **experiment,
            "run_id": options.get("run_id") or os.environ.get("MLFLOW_RUN_ID"),
        }

    def name_for(self, key: str) -> str:
        return safe_name(key, FORBIDDEN)

    def native(self) -> Any:
        return RunCalls(self._client, self._id) if self._current.run else None

    def as_current_run(self) -> CurrentRun:
        return self._current

    @sdk_call
    def open(self, run: RunInfo) -> None:
        self._client, self._run = self._mlflow.MlflowClient(self._uri), run
        earlier, given = run.state.get("run_id"), self._adopted or self.location["run_id"]
        remote = self._client.get_run(given) if given else self._remembered(earlier) or self._find_or_create()
        if remote.info.lifecycle_stage == "deleted":
            raise PermissionError(f"the MLflow run {remote.info.run_id} is deleted: restore it")
        if earlier not in (None, remote.info.run_id):
            run.from_start = True
            run.state.clear()
        if self._adopted:
            run.state["adopted"] = "yes"
        self._id = run.state["run_id"] = remote.info.run_id
        self._params = dict(remote.data.params)
        self._changed = set(remote.data.tags)
        self._log(tags=self._tags)
        if "adopted" not in run.state and remote.info.status != "RUNNING":
            self._client.update_run(self._id, status="RUNNING")
        self._current.set(remote)

    def _remembered(self, run_id: str | None) -> Any:
        try:
            return run_id and self._client.get_run(run_id)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def _find_or_create(self) -> Any:
        experiment = self.location["experiment_id"] or "0"
        if not self.location["experiment_id"] and (name := self.location["experiment_name"]):
            found = self._client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else self._client.create_experiment(name, tags=FOR_TRAINING)
        # The reply to an earlier attempt may have been lost.
        for remote in self._client.search_runs([experiment], f"tags.`{ID_TAG}` = '{self._run.id}'"):
            return remote
        start, name = _milliseconds(self._run.start_time), self._run_name or self._run.name
        return self._client.create_run(experiment, start, {ID_TAG: self._run.id, "mlflow.user": _user()}, name)

    @sdk_call
    def write_scalars(self, batch: Sequence[Scalars]) -> None:
        metrics: list[dict[str, Any]] = [
            {"key": key, "value": value, "timestamp": timestamp, "step": record.step}
            for record in batch
            for timestamp in [_milliseconds(record.time)]
            for key, value in record.values.items()
        ]
        for metric in metrics:
            if not math.isfinite(metric["value"]):
                self._make_nan(metric)
        log_metrics(self._client, self._uri, self._id, metrics)

    def _make_nan(self, metric: dict[str, Any]) -> None:
        if math.isinf(metric["value"]):
            self._warn(f"MLflow would turn the infinity in {metric['key']!r} into an ordinary number, so it gets NaN")
        metric["value"] = "NaN"

    @sdk_call
    def write_params(self, params: Params) -> None:
        new, changed = {}, {}
        for key, value in params.values.items():
            text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
            if len(text) > LONGEST_PARAM:
                note = f"... (shortened; the whole is in {self._keep_whole(key, text)})"
                text = text[: LONGEST_PARAM - len(note)] + note
            tag = self.name_for(f"current.{key}")
            if key not in self._params:
                new[key] = text
            elif text != self._params[key] or tag in self._changed:
                changed[tag] = text
                self._warn(
                    "MLflow cannot change a param: the first value stays, and the tag current.<name> has the latest"
                )
        self._log(new, changed)
        self._params.update(new)
        self._changed.update(changed)

    def _keep_whole(self, key: str, text: str) -> str:
        path = f"params/{file_name(key)}.txt"
        try:
            self._client.log_text(self._id, text, path)
        except Exception:  # The artifact store may be out of reach while the server is not.
            return "trackhub's run folder"
        return f"the artifact {path}"

    def _log(self, params: Mapping[str, str] = {}, tags: Mapping[str, str] = {}) -> None:
        entities = self._mlflow.entities
        self._client.log_batch(
            self._id,
            params=[entities.Param(*item) for item in params.items()],
            tags=[entities.RunTag(*item) for item in tags.items()],
            synchronous=True,
        )

    @sdk_call
    def write_text(self, text: Text) -> None:
        self._client.log_text(self._id, text.text, f"text/{file_name(text.key)}/step_{text.step}.txt")

    @sdk_call
    def write_histogram(self, histogram: Histogram) -> None:
        path = f"histograms/{file_name(histogram.key)}/step_{histogram.step}.json"
        self._client.log_text(self._id, histogram_json(histogram), path)

    @sdk_call
    def write_image(self, image: Image) -> None:
        import PIL.Image

        # Logged by key and step, an image gets a random name, and a retry would store it twice.
        with PIL.Image.open(image.path, formats=["PNG"]) as picture:
            self._client.log_image(self._id, picture, f"images/{file_name(image.key)}/step_{image.step}.png")

    @sdk_call
    def write_artifact(self, artifact: Artifact) -> None:
        upload = self._client.log_artifacts if Path(artifact.path).is_dir() else self._client.log_artifact
        upload(self._id, artifact.path, f"files/{artifact_folder(artifact)}")

    @sdk_call
    def close(self, status: Status) -> None:
        if status != "running" and "adopted" not in self._run.state:
            end_time = self._run.end_time and _milliseconds(self._run.end_time)
            self._client.set_terminated(self._id, status.upper(), end_time)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return "unknown"


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)
