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
from trackhub.backends.names import safe_name

DEFAULT_EXPERIMENT_ID = "0"
ID_TAG = "trackhub.id"
SUCCESSOR_TAG = "trackhub.generation_id"
CLAIM_TAG = "trackhub.holds."
LONGEST_NAME = 250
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


def claim_run(client: Any, run_id: str, run: RunInfo) -> bool:
    """Tag a run of the user's as this one's, unless it is another's. Of jobs that ask at once, at most one gets it."""
    own = CLAIM_TAG + run.lasting_id
    client.set_tag(run_id, own, "")
    tags = client.get_run(run_id).data.tags
    claims = {key for key in tags if key.startswith(CLAIM_TAG)}
    if claims == {own} and tags.get(ID_TAG, run.lasting_id) == run.lasting_id:
        return True
    client.delete_tag(run_id, own)
    return False


def find_or_create_run(client: Any, run: RunInfo, location: Mapping[str, Any], name: str) -> Any:
    """Return the run that carries our id in the location's experiment, which is made if there is none."""
    parent_id = location["nested"] or run.parent_id
    experiment_id = _experiment_id(client, run, location, parent_id)
    tag = ID_TAG if run.id == run.lasting_id else SUCCESSOR_TAG
    # The reply to an earlier attempt may have been lost.
    found = client.search_runs([experiment_id], f"tags.`{tag}` = '{run.id}'")
    if found:
        return found[0]
    tags = {ID_TAG: run.lasting_id, tag: run.id, "mlflow.user": _user_name()}
    if parent_id:
        tags["mlflow.parentRunId"] = parent_id
    return client.create_run(experiment_id, milliseconds(run.start_time), tags, name[:LONGEST_NAME])


def _experiment_id(client: Any, run: RunInfo, location: Mapping[str, Any], parent_id: str | None) -> str:
    if location["experiment_id"]:
        return str(location["experiment_id"])
    if parent_id and not location["experiment_name"]:
        return str(client.get_run(parent_id).info.experiment_id)
    name = location["experiment_name"] or safe_name(project_of(run) or "", r"\x00", LONGEST_NAME)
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
