"""Finishing with an MLflow run that a successor has replaced."""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

from trackhub.backends.base import Predecessor
from trackhub.backends.mlflow.runs import ID_TAG, existing_run

BATCH = 100
"""The most params or tags in one request."""
_OWN_TAGS = re.compile(r"trackhub\.|current\.|(abandoned|diverged)\Z|mlflow\.(runName|note\.content|loggedArtifacts)\Z")
_OWN_SMALL_FILES = re.compile(r"(text|histograms|images|tables)/.+/step_-?[0-9]+\.[a-z]+|params/.+\.txt")


def take_over(client: Any, run_id: str, predecessor: Predecessor, keys: Collection[str]) -> None:
    """Link the two runs, copy what the user logged through MLflow, and bin the earlier if nothing else is in it."""
    from mlflow import MlflowException

    earlier = existing_run(client, predecessor.state["run_id"]) if "run_id" in predecessor.state else None
    if earlier is None or earlier.info.lifecycle_stage == "deleted":
        return
    earlier_id = earlier.info.run_id
    _copy_users_data(client, earlier, run_id, keys)
    client.set_tag(run_id, "trackhub.predecessor", earlier_id)
    client.set_tag(earlier_id, "trackhub.successor", run_id)
    client.set_tag(earlier_id, ID_TAG, f"{predecessor.id}-abandoned")
    try:
        if not _has_more(client, earlier, run_id):
            client.delete_run(earlier_id)
    except MlflowException as error:
        if not 400 <= error.get_http_status_code() < 500:  # Not everyone may list files or delete runs.
            raise


def _copy_users_data(client: Any, earlier: Any, run_id: str, keys: Collection[str]) -> None:
    from mlflow.entities import Param, RunTag

    old, new = earlier.data, client.get_run(run_id).data
    params = (Param(key, value) for key, value in old.params.items() if key not in new.params)
    tags = (RunTag(key, value) for key, value in old.tags.items() if key not in new.tags and not _OWN_TAGS.match(key))
    for name, items in (("params", params), ("tags", tags)):
        while batch := list(islice(items, BATCH)):
            client.log_batch(run_id, **{name: batch}, synchronous=True)
    for key in old.metrics:
        if key not in keys and not key.startswith("summary/"):
            client.log_batch(run_id, client.get_metric_history(earlier.info.run_id, key), synchronous=True)


def _has_more(client: Any, earlier: Any, run_id: str) -> bool:
    """Return whether a run has files, models, datasets or nested runs that its successor lacks."""
    earlier_id = earlier.info.run_id
    inputs, outputs = earlier.inputs, getattr(earlier, "outputs", None)
    if (inputs and inputs.dataset_inputs) or (outputs and outputs.model_outputs):
        return True
    if client.search_runs([earlier.info.experiment_id], f"tags.`mlflow.parentRunId` = '{earlier_id}'", max_results=1):
        return True
    files = {path for path in _files(client, earlier_id) if not _OWN_SMALL_FILES.fullmatch(path)}
    if files and client.search_model_versions(f"run_id = '{earlier_id}'", max_results=1):
        return True
    return bool(files) and not files <= set(_files(client, run_id))


def _files(client: Any, run_id: str, folder: str | None = None) -> Iterator[str]:
    for item in client.list_artifacts(run_id, folder):
        yield from _files(client, run_id, item.path) if item.is_dir else [item.path]
