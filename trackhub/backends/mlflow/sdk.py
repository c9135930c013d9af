"""Calls on MLflow's client: one attempt each, with its failures translated."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

import msgspec

from trackhub.backends.errors import RefusedError, RejectedError, UnavailableError
from trackhub.backends.failures import (
    REFUSED_STATUSES,
    UNAVAILABLE_STATUSES,
    causes,
    error_for_status,
    rejecting,
    transport_errors,
)

API = "/api/2.0/mlflow/"
LOG_BATCH = f"{API}runs/log-batch"
REFUSED_CODES = ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED")
UNAVAILABLE_CODES = ("TEMPORARILY_UNAVAILABLE", "RESOURCE_EXHAUSTED", "REQUEST_LIMIT_EXCEEDED")
MISSING_CODE = "RESOURCE_DOES_NOT_EXIST"
EXISTS_CODE = "RESOURCE_ALREADY_EXISTS"
INVALID_CODE = "INVALID_PARAMETER_VALUE"
TOO_LARGE = 413
# Not 400: MLflow answers so for any error of its database, and most of those pass.
_TELLING_STATUSES = (*REFUSED_STATUSES, *UNAVAILABLE_STATUSES, TOO_LARGE)
_STATUS_IN_MESSAGE = re.compile(r"(?:error code|too many) ([0-9]{3})\b")
_DATABASE_REJECTION = re.compile(r"\b(Data|Integrity)Error\b")

_in_our_call = ContextVar("in_our_call", default=False)


@contextmanager
def sdk_call(*, opening: bool = False) -> Iterator[None]:
    """Make each request in the block once, and raise its failure as delivery understands it. Also a decorator.

    While `opening`, a run or experiment that does not exist is a wrong setting.
    """
    _scope_settings()
    _check_replies()
    token = _in_our_call.set(True)
    try:
        with transport_errors("MLflow"):
            try:
                yield
            except Exception as error:
                meaning = _meaning_of(error, opening)
                if meaning is None:
                    raise
                raise meaning from error
    finally:
        _in_our_call.reset(token)


def _meaning_of(error: Exception, opening: bool) -> Exception | None:
    """Return the error to raise for one of MLflow's, or None if it says nothing in particular."""
    from mlflow.exceptions import MlflowException

    if isinstance(error, RejectedError | RefusedError | UnavailableError):
        return None
    message = f"MLflow: {error}"
    status, headers = _http_reply(error)
    if status in _TELLING_STATUSES:
        return error_for_status(status, message, headers)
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
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if response is not None and hasattr(response, "status_code"):
            return response.status_code, response.headers
    quoted = _STATUS_IN_MESSAGE.search(str(error))
    return (int(quoted[1]) if quoted else 0), None


@functools.cache
def _scope_settings() -> None:
    """Give some of MLflow's environment settings another value within our calls, and only there.

    Its retries would hide an outage for minutes, and their jitter would draw on the user's random state.
    """
    from mlflow import environment_variables

    def override(setting: Any, value: object) -> None:
        usual = setting.get
        setting.get = lambda: value if _in_our_call.get() else usual()

    override(environment_variables.MLFLOW_HTTP_REQUEST_MAX_RETRIES, 0)
    override(environment_variables.MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT, True)


@functools.cache
def _check_replies() -> None:
    """Make an empty reply fail within our calls. The client takes it for success, but this API always sends JSON."""
    from mlflow.utils import rest_utils

    usual = rest_utils._get_http_response_with_retries

    def checked(*args: Any, **kwargs: Any) -> Any:
        response = usual(*args, **kwargs)
        is_ours = _in_our_call.get() and API in response.url
        if is_ours and response.status_code == HTTPStatus.OK and not response.content.strip():
            raise UnavailableError("the reply is empty, so it is a proxy's and not MLflow's")
        return response

    rest_utils._get_http_response_with_retries = checked


def log_metrics(client: Any, uri: str, run_id: str, metrics: list[dict[str, Any]]) -> None:
    """Send one batch of metrics, each a mapping in the form of MLflow's REST API."""
    from mlflow.entities import Metric

    if uri.startswith(("http://", "https://")):
        _post_metrics(uri, run_id, metrics)
        return
    entities = [Metric(item["key"], float(item["value"]), item["timestamp"], item["step"]) for item in metrics]
    with rejecting("MLflow"):
        client.log_batch(run_id, entities, synchronous=True)


def _post_metrics(uri: str, run_id: str, metrics: list[dict[str, Any]]) -> None:
    """Post a batch whose body is encoded here: the client's own encoding would take much Python time from training."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request, verify_rest_response

    response = http_request(
        get_default_host_creds(uri),
        LOG_BATCH,
        "POST",
        data=msgspec.json.encode({"run_id": run_id, "metrics": metrics}),
        extra_headers={"Content-Type": "application/json"},
        raise_on_status=False,
    )
    if response.status_code in UNAVAILABLE_STATUSES:  # MLflow's own error would drop the headers.
        raise error_for_status(response.status_code, f"MLflow answered HTTP {response.status_code}", response.headers)
    verify_rest_response(response, LOG_BATCH)
