"""MLflow, through `MlflowClient`."""

import importlib.util
import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from trackhub.backends.base import Backend, Predecessor, RunInfo
from trackhub.backends.errors import RefusedError, RejectedError
from trackhub.backends.failures import rejecting
from trackhub.backends.files import artifact_folder, histogram_json, param_as_text, reason_of, source_facts
from trackhub.backends.identity import forget_labels, keep_trackers_name, wanted_labels
from trackhub.backends.mlflow import private
from trackhub.backends.mlflow.active_run import CurrentRun, RunCalls, active_run_id, users_run_id
from trackhub.backends.mlflow.runs import CLAIM_TAG, LONGEST_NAME, claim_run, existing_run, find_or_create_run
from trackhub.backends.mlflow.sdk import log_metrics, milliseconds, sdk_call
from trackhub.backends.mlflow.successors import take_over
from trackhub.backends.mlflow.uris import SQLITE, absolute_uri, local_store, location_uri, noted_store
from trackhub.backends.names import file_name, safe_name
from trackhub.backends.options import is_true
from trackhub.journal import records
from trackhub.support.files import explain_disk_errors
from trackhub.support.notices import WarnOnce, warn
from trackhub.support.secrets import Masker

# An unusual character, or a path with an empty part, `.` or `..` in it.
FORBIDDEN = r"[^\w./: -]|(?<![^/])(/|\.(?=\.|/|\Z))|/\Z"
LONGEST_PARAM = 6000
LONGEST_TAG = 5000
REMEMBERED_TIMES = 200_000
DEFAULT_WORKSPACE = "default"
SQLITE_OPEN_WAIT = 120.0  # Making the tables takes seconds, and no network can be at fault.
FAILURE_TAG = "trackhub.failure"
TABLES_TAG = "mlflow.loggedArtifacts"
SOURCE_TAGS = {
    "script": "mlflow.source.name",
    "commit": "mlflow.source.git.commit",
    "branch": "mlflow.source.git.branch",
    "remote": "mlflow.source.git.repoURL",
    "dirty": "mlflow.source.git.dirty",
}


class MLflowBackend(Backend):
    """Delivers to an MLflow run.

    With no `tracking_uri` here, in `mlflow` or in the environment, it uses `mlflow.db` in the working directory. The
    arguments that say where the run is are read from `self.location`, where `locate` has settled them.
    """

    requires = {"mlflow": "mlflow"}
    address_options = ("tracking_uri",)
    path_options = ("tracking_uri",)
    batch_points = 1000
    takes_any_order = True
    _private_names = private.NAMES
    id_options = {"run_id": "MLFLOW_RUN_ID"}

    def __init__(
        self,
        tracking_uri: str | os.PathLike[str] | None = None,
        experiment_name: str | None = None,
        run_name: str | None = None,
        run_id: str | None = None,
        tags: Mapping[str, Any] | None = None,
        *,
        experiment_id: str | None = None,
        nested: bool | str = False,
        workspace: str | None = None,
    ) -> None:
        import mlflow

        if tags and not isinstance(tags, Mapping):
            raise TypeError(f"MLflow's tags must be a mapping, such as {{'team': 'vision'}}, not {type(tags).__name__}")
        self._mlflow = mlflow
        self._uri = absolute_uri(self.location["tracking_uri"])
        self._run_name = run_name
        self._tags = {str(key): str(value) for key, value in Masker().value(tags or {}).items()}
        started_id = None if self.location["nested"] else users_run_id(self._uri, run_id)
        if started_id:
            self.adopt(started_id)
        self._current = CurrentRun(self._uri, nested=bool(self.location["nested"] or started_id))
        self._warn_of_infinity = WarnOnce()
        if self._uri.startswith("sqlite:"):
            self.open_wait = SQLITE_OPEN_WAIT

    @classmethod
    def locate(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        experiment = {key: options.get(key) for key in ("experiment_name", "experiment_id")}
        if not any(experiment.values()):  # `mlflow.set_experiment` sets these variables too.
            experiment = {key: os.environ.get(f"MLFLOW_{key.upper()}") for key in experiment}
        parent_id = active_run_id() if is_true(options.get("nested")) else options.get("nested")
        workspace = options.get("workspace") or os.environ.get("MLFLOW_WORKSPACE")
        return {
            "tracking_uri": location_uri(options.get("tracking_uri")),
            **experiment,
            "run_id": options.get("run_id") or (None if parent_id else os.environ.get("MLFLOW_RUN_ID")),
            "nested": parent_id or None,
            "workspace": None if workspace == DEFAULT_WORKSPACE else workspace or None,
        }

    def name_for(self, key: str) -> str:
        return safe_name(key, FORBIDDEN)

    def native(self) -> Any:
        return RunCalls(self._client, self._id) if self._current.run else None

    def as_current_run(self) -> CurrentRun:
        return self._current

    def _around_call(self, *, opening: bool = False) -> AbstractContextManager[None]:
        return sdk_call(opening)

    def has_run(self, run: RunInfo) -> bool:
        self._connect(run)
        remote = existing_run(self._client, run.state["run_id"]) if "run_id" in run.state else None
        if remote is not None and remote.info.lifecycle_stage == "deleted":
            raise RefusedError(f"the MLflow run {remote.info.run_id} is deleted: restore it")
        return remote is not None

    def claim(self, run: RunInfo) -> bool:
        self._connect(run)
        return claim_run(self._client, str(self.users_id), run)

    def unclaim(self, run: RunInfo) -> None:
        if CLAIM_TAG + run.lasting_id in self._stored_tag_names:
            self._client.delete_tag(self._id, CLAIM_TAG + run.lasting_id)

    def open(self, run: RunInfo) -> None:
        self._connect(run)
        earlier_id = run.state.get("run_id")
        remote = self._choose_run(run.users_id, earlier_id)
        self._id = remote.info.run_id
        if remote.info.lifecycle_stage == "deleted":
            raise RefusedError(f"the MLflow run {self._id} is deleted: restore it")
        if earlier_id not in (None, self._id):
            run.from_start = True
            forget_labels(run)
        if run.users_id and run.is_adopted:
            self._warn_of_unused_options(remote)
        run.state["run_id"] = self._id
        if self._uri != self.location["tracking_uri"]:
            run.state["store"] = self._uri
        self._times: dict[int, float] = {}
        self._stored_params = dict(remote.data.params)
        self._stored_tag_names = set(remote.data.tags)
        self._log_batch(params={}, tags=self._tags)
        if not run.is_adopted and remote.info.status != "RUNNING":
            self._client.update_run(self._id, status="RUNNING")
        self._current.set(remote)
        if self._run_name or run.users_id or "mlflow.runName" in self._tags:
            keep_trackers_name(run)
        if self._uri.startswith(("http://", "https://")):
            run.url = f"{self._uri.rstrip('/')}/#/experiments/{remote.info.experiment_id}/runs/{self._id}"

    def _connect(self, run: RunInfo) -> None:
        self._run = run
        if run.is_replay:
            self._uri = noted_store(self.location["tracking_uri"], run.state.get("store"))
        private.our_uri.set(self._uri)
        private.our_workspace.set(self.location["workspace"])
        if self._uri.startswith("databricks"):
            private.scope_databricks_retries()
        self._client = self._new_client()

    def _new_client(self) -> Any:
        store = local_store(self._uri)
        if self._uri.startswith(SQLITE) and not importlib.util.find_spec("alembic"):
            raise RejectedError("mlflow-skinny opens no database: give a server as tracking_uri, or pip install mlflow")
        with ExitStack() as stack:
            if store:
                stack.enter_context(explain_disk_errors(store, "tracking_uri"))
            if store and self._uri.startswith(SQLITE):  # Processes that make the tables at once ruin the database.
                from filelock import FileLock

                stack.enter_context(FileLock(store.with_name(f".{store.name}.lock")))
            stack.enter_context(rejecting("MLflow"))
            return self._mlflow.MlflowClient(self._uri)

    def _warn_of_unused_options(self, remote: Any) -> None:
        unused = []
        if self._run_name not in (None, remote.info.run_name):
            unused.append("run_name")
        experiment_name = self.location["experiment_name"]
        if experiment_name and experiment_name != self._client.get_experiment(remote.info.experiment_id).name:
            unused.append("experiment_name")
        if unused:
            warn(
                f"your active MLflow run is adopted, and keeps its own {' and '.join(unused)}. For a run of the "
                "logger's own, end yours first; for a nested one, pass nested=True."
            )

    def _choose_run(self, given_id: str | None, earlier_id: str | None) -> Any:
        """Return the run that the user named or started, or else the one from before, or else a new one."""
        earlier = existing_run(self._client, earlier_id) if earlier_id and not given_id else None
        with rejecting("MLflow"):
            if given_id:
                return self._client.get_run(given_id)
            return earlier or find_or_create_run(
                self._client, self._run, self.location, self._run_name or self._run.name
            )

    def write_scalars(self, batch: Sequence[records.Scalars]) -> None:
        metrics = []
        earlier: records.Scalars | None = None
        timestamp = 0
        for record in batch:
            is_repeat = earlier and earlier.step == record.step and not earlier.values.keys().isdisjoint(record.values)
            # Of two values at one step and millisecond, MLflow would take the higher for the latest.
            timestamp = self._free_timestamp(record, max(milliseconds(record.time), timestamp + 1 if is_repeat else 0))
            earlier = record
            for key, value in record.values.items():
                sent = value if math.isfinite(value) else self._as_nan(key, value)
                metrics.append({"key": key, "value": sent, "timestamp": timestamp, "step": record.step})
        log_metrics(self._client, self._uri, self._id, metrics)

    def _free_timestamp(self, record: records.Scalars, timestamp: int) -> int:
        """Return a millisecond that no other process has at this step. MLflow would store their equal values once."""
        if len(self._times) > REMEMBERED_TIMES:
            self._times.clear()
        while self._times.setdefault(hash((record.step, timestamp, *record.values)), record.time) != record.time:
            timestamp += 1
        return timestamp

    def succeed(self, predecessor: Predecessor, keys: Collection[str]) -> None:
        take_over(self._client, self._id, predecessor, keys)

    def write_summary(self, summary: records.Summary) -> None:
        # A metric can be sorted by and changed, as a param cannot. The prefix keeps it off the curve of that name.
        values = {self.name_for(f"summary/{key}"): value for key, value in summary.values.items()}
        self.write_scalars([records.Scalars(summary.time, 0, values)])

    def _as_nan(self, key: str, value: float) -> str:
        """Return what to send for a value that is not finite."""
        if math.isinf(value):
            self._warn_of_infinity(f"MLflow would turn the infinity in {key!r} into an ordinary number, so it gets NaN")
        return "NaN"

    def write_params(self, params: records.Params) -> None:
        new_params = {}
        changes = {}
        for key, value in params.values.items():
            text = self._fitted(key, param_as_text(value))
            tag = self.name_for(f"current.{key}")
            # An unchanged one is sent too: a write that made no request would pass even in an outage.
            if text == self._stored_params.get(key, text) and tag not in self._stored_tag_names:
                new_params[key] = text
            else:
                changes[tag] = text
                self._run.has_stale_params |= text != self._stored_params.get(key)
        self._log_batch(params=new_params, tags=changes)
        self._stored_params.update(new_params)
        self._stored_tag_names.update(changes)

    def write_labels(self, labels: records.Labels) -> None:
        wanted = wanted_labels(self._run, labels)
        # Tags that the option `tags` has set are labels too, but may have been shortened as such.
        tags = {key: value for key, value in map(self._as_tag, wanted.tags) if not self._is_option(key, value)}
        kept = dict(map(self._as_tag, wanted.tags))
        removed = {key for key, _ in map(self._as_tag, wanted.removed_tags) if key not in kept}
        texts = {
            "mlflow.runName": wanted.name and wanted.name[:LONGEST_NAME],
            "mlflow.note.content": wanted.notes,
            "trackhub.project": wanted.project,
            "trackhub.group": wanted.group,
        }
        tags |= {key: text[:LONGEST_TAG] for key, text in texts.items() if text}
        removed |= {key for key, text in texts.items() if text == ""}
        self._log_batch(params={}, tags=tags)
        if removed:
            for key in removed & self._client.get_run(self._id).data.tags.keys():
                self._client.delete_tag(self._id, key)

    def write_provenance(self, provenance: records.Provenance) -> None:
        if not self._run.is_adopted:  # MLflow has noted its own.
            tags = {SOURCE_TAGS[name]: fact[:LONGEST_TAG] for name, fact in source_facts(provenance).items()}
            tags["mlflow.source.type"] = "LOCAL"
            self._log_batch(params={}, tags={key: text for key, text in tags.items() if key not in self._tags})

    def _as_tag(self, tag: str) -> tuple[str, str]:
        """Return the key and the value of MLflow's tag for `team=vision`, or for `paper`, which has no value."""
        key, _, value = tag.partition("=")
        return self.name_for(key or tag), value

    def _is_option(self, key: str, value: str) -> bool:
        return key in self._tags and self._tags[key].startswith(value)

    def _fitted(self, key: str, text: str) -> str:
        """Return a param's text, shortened if need be, with a note of where the whole is."""
        if len(text) <= LONGEST_PARAM:
            return text
        note = f"... (shortened; the whole is in {self._keep_whole(key, text)})"
        return text[: LONGEST_PARAM - len(note)] + note

    def _keep_whole(self, key: str, text: str) -> str:
        """Store a long param as an artifact, and return where it can be found."""
        path = f"params/{file_name(key)}.txt"
        try:
            self._client.log_text(self._id, text, path)
        except Exception:  # The artifact store may be out of reach while the server is not.
            return "trackhub's run folder"
        return f"the artifact {path}"

    def _log_batch(self, *, params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        entities = self._mlflow.entities
        param_list = [entities.Param(key, value) for key, value in params.items()]
        tag_list = [entities.RunTag(key, value) for key, value in tags.items()]
        with rejecting("MLflow"):
            self._client.log_batch(self._id, params=param_list, tags=tag_list, synchronous=True)

    def write_text(self, text: records.Text) -> None:
        self._client.log_text(self._id, text.text, f"text/{file_name(text.key)}/step_{text.step}.txt")

    def write_histogram(self, histogram: records.Histogram) -> None:
        path = f"histograms/{file_name(histogram.key)}/step_{histogram.step}.json"
        self._client.log_text(self._id, histogram_json(histogram), path)

    def write_image(self, image: records.Image) -> None:
        import PIL.Image

        with rejecting("MLflow", PIL.UnidentifiedImageError, PIL.Image.DecompressionBombError):
            picture = PIL.Image.open(image.path, formats=["PNG"])
        # Logged by key and step, an image gets a random name, and a retry would store it twice.
        with picture:
            self._client.log_image(self._id, picture, f"images/{file_name(image.key)}/step_{image.step}.png")

    def write_table(self, table: records.Table) -> None:
        # The client's `log_table` needs pandas, and would add the rows again on a retry.
        path = f"tables/{file_name(table.key)}/step_{table.step}.json"
        content = json.dumps({"columns": table.columns, "data": table.rows}, ensure_ascii=False)
        self._client.log_text(self._id, content, path)
        listed = json.loads(self._client.get_run(self._id).data.tags.get(TABLES_TAG, "[]"))
        entry = {"path": path, "type": "table"}
        listing = json.dumps([*listed, entry])
        if entry not in listed and len(listing) <= LONGEST_TAG:  # The page shows an unlisted table as JSON.
            self._log_batch(params={}, tags={TABLES_TAG: listing})

    def write_artifact(self, artifact: records.Artifact) -> None:
        upload = self._client.log_artifacts if Path(artifact.path).is_dir() else self._client.log_artifact
        upload(self._id, artifact.path, f"files/{artifact_folder(artifact)}")

    def close(self, status: records.Status) -> None:
        if status != "running" and not self._run.is_adopted:
            if self._run.failure:
                self._log_batch(params={}, tags={FAILURE_TAG: reason_of(self._run.failure)})
            elif FAILURE_TAG in self._stored_tag_names:
                self._client.delete_tag(self._id, FAILURE_TAG)
                self._stored_tag_names.remove(FAILURE_TAG)
            end_time = milliseconds(self._run.end_time) if self._run.end_time else None
            self._client.set_terminated(self._id, status.upper(), end_time)
