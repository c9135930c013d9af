"""Calls on MLflow's client: one attempt each, with its failures translated."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec

from trackhub.backends import failures
from trackhub.backends.errors import RefusedError, RejectedError, UnavailableError
from trackhub.backends.mlflow import private

LOG_BATCH = f"{private.API}runs/log-batch"
REFUSED_CODES = ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED")
UNAVAILABLE_CODES = ("TEMPORARILY_UNAVAILABLE", "RESOURCE_EXHAUSTED", "REQUEST_LIMIT_EXCEEDED")
MISSING_CODE = "RESOURCE_DOES_NOT_EXIST"
EXISTS_CODE = "RESOURCE_ALREADY_EXISTS"
INVALID_CODE = "INVALID_PARAMETER_VALUE"
TOO_LARGE = 413
# Not 400: MLflow answers so for any error of its database, and most of those pass.
_TELLING_STATUSES = (*failures.REFUSED_STATUSES, *failures.UNAVAILABLE_STATUSES, TOO_LARGE)
_STATUS_IN_MESSAGE = re.compile(r"(?:error code|too many) ([0-9]{3})\b")
_DATABASE_REJECTION = re.compile(r"\b(Data|Integrity)Error\b")


@contextmanager
def sdk_call(opening: bool) -> Iterator[None]:
    """Make each request in the block once, and raise its failure as delivery understands it.

    While `opening`, a run or experiment that does not exist is a wrong setting.
    """
    private.scope_settings()
    private.scope_artifact_server()
    private.check_replies()
    token = private.in_our_call.set(True)
    try:
        with failures.translating(partial(_meaning_of, opening=opening)):
            yield
    finally:
        private.in_our_call.reset(token)


def _meaning_of(error: Exception, opening: bool) -> Exception | None:
    """Return the error to raise for one of MLflow's, or None if it says nothing in particular."""
    from mlflow.exceptions import MlflowException

    if isinstance(error, RejectedError | RefusedError | UnavailableError):
        return None
    message = f"MLflow: {error}"
    status, headers = _http_reply(error)
    if status in _TELLING_STATUSES:
        return failures.error_for_status(status, message, headers)
    code = error.error_code if isinstance(error, MlflowException) else None
    is_gone = code == MISSING_CODE or (code == INVALID_CODE and "'active' state" in message)
    # A deleted run is no fault of the record in hand, and it can be restored.
    if code in REFUSED_CODES or (is_gone and not opening):
        return RefusedError(message)
    if is_gone or code == INVALID_CODE or _DATABASE_REJECTION.search(message):
        return RejectedError(message)
    if code in UNAVAILABLE_CODES:
        return UnavailableError(message)
    return None


def _http_reply(error: Exception) -> tuple[int, Any]:
    """Return the status and the headers of the reply behind an error, as far as it has kept them; else 0 and None."""
    for cause in failures.causes(error):
        response = getattr(cause, "response", None)
        if response is not None and hasattr(response, "status_code"):
            return response.status_code, response.headers
    quoted = _STATUS_IN_MESSAGE.search(str(error))
    return (int(quoted[1]) if quoted else 0), None


def log_metrics(client: Any, uri: str, run_id: str, metrics: list[dict[str, Any]]) -> None:
    """Send one batch of metrics, each a mapping in the form of MLflow's REST API."""
    from mlflow.entities import Metric

    if uri.startswith(("http://", "https://")):
        _post_metrics(uri, run_id, metrics)
        return
    entities = [Metric(item["key"], float(item["value"]), item["timestamp"], item["step"]) for item in metrics]
    with failures.rejecting("MLflow"):
        client.log_batch(run_id, entities, synchronous=True)


def _post_metrics(uri: str, run_id: str, metrics: list[dict[str, Any]]) -> None:
    """Post a batch whose body is encoded here: the client's own encoding would take much Python time from training."""
    response = private.post(uri, LOG_BATCH, msgspec.json.encode({"run_id": run_id, "metrics": metrics}))
    if response.status_code in failures.UNAVAILABLE_STATUSES:  # MLflow's own error would drop the headers.
        raise failures.error_for_status(
            response.status_code, f"MLflow answered HTTP {response.status_code}", response.headers
        )
    private.raise_if_failed(response, LOG_BATCH)


def milliseconds(seconds: float) -> int:
    """Return a time as MLflow stores it."""
    return round(seconds * 1000)
