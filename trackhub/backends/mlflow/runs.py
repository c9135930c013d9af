"""Finding or making the MLflow run, and the experiment that it belongs in."""

import getpass
from collections.abc import Mapping
from typing import Any

from trackhub.backends.base import RunInfo
from trackhub.backends.errors import RejectedError
from trackhub.backends.identity import project_of
from trackhub.backends.mlflow import private
from trackhub.backends.mlflow.sdk import EXISTS_CODE, MISSING_CODE, milliseconds
from trackhub.backends.mlflow.uris import absolute_uri

DEFAULT_EXPERIMENT_ID = "0"
ID_TAG = "trackhub.id"
SUCCESSOR_TAG = "trackhub.successor_id"
FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}  # MLflow's name for a kind that trains models.


def existing_run(client: Any, run_id: str) -> Any:
    """Return the run with this id, or None."""
    from mlflow import MlflowException

    try:
        return client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != MISSING_CODE:
            raise
    return None


def find_or_create_run(client: Any, run: RunInfo, location: Mapping[str, Any], name: str) -> Any:
    """Return the run that carries our id in the location's experiment, which is made if there is none."""
    experiment_id = _experiment_id(client, run, location)
    tag = ID_TAG if run.id == run.lasting_id else SUCCESSOR_TAG
    # The reply to an earlier attempt may have been lost.
    found = client.search_runs([experiment_id], f"tags.`{tag}` = '{run.id}'")
    if found:
        return found[0]
    tags = {ID_TAG: run.lasting_id, tag: run.id, "mlflow.user": _user_name()}
    if location["nested"]:
        tags["mlflow.parentRunId"] = location["nested"]
    return client.create_run(experiment_id, milliseconds(run.start_time), tags, name)


def _experiment_id(client: Any, run: RunInfo, location: Mapping[str, Any]) -> str:
    if location["experiment_id"]:
        return str(location["experiment_id"])
    if location["nested"] and not location["experiment_name"]:
        return str(client.get_run(location["nested"]).info.experiment_id)
    name = location["experiment_name"] or project_of(run)
    return _experiment_named(client, name) if name else _default_experiment(absolute_uri(location["tracking_uri"]))


def _experiment_named(client: Any, name: str) -> str:
    from mlflow import MlflowException

    experiment = client.get_experiment_by_name(name)
    if experiment:
        return str(experiment.experiment_id)
    try:
        return str(client.create_experiment(name, tags=FOR_TRAINING))
    except MlflowException as error:
        if error.error_code != EXISTS_CODE:
            raise
    return str(client.get_experiment_by_name(name).experiment_id)  # Another job has just made it.


def _default_experiment(uri: str) -> str:
    import mlflow

    is_mlflows_own_address = uri == absolute_uri(mlflow.get_tracking_uri())  # Its plugins know of no other.
    chosen = private.default_experiment_id() if is_mlflows_own_address else None
    if uri.startswith("databricks") and chosen in (None, DEFAULT_EXPERIMENT_ID):
        raise RejectedError("Databricks has no default experiment: pass experiment_name, such as '/Shared/digits'")
    return chosen or DEFAULT_EXPERIMENT_ID


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return "unknown"
