"""All that the adapter uses of MLflow beyond its documented API."""

import functools
import importlib.util
from collections.abc import Callable
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

from trackhub.backends.errors import UnavailableError

API = "/api/2.0/mlflow/"
NAMES = (
    "mlflow.environment_variables:MLFLOW_HTTP_REQUEST_MAX_RETRIES.get",
    "mlflow.store.artifact:mlflow_artifacts_repo",
    "mlflow.tracking.default_experiment.registry:get_experiment_id",
    "mlflow.tracking.fluent:_active_run_stack.get",
    "mlflow.utils.credentials:get_default_host_creds",
    "mlflow.utils.rest_utils:_get_http_response_with_retries",
    "mlflow.utils.rest_utils:http_request",
    "mlflow.utils.rest_utils:verify_rest_response",
)

in_our_call = ContextVar("in_our_call", default=False)
"""The changes that this module makes to the SDK have an effect only while this is set."""
our_workspace: ContextVar[str | None] = ContextVar("our_workspace", default=None)
"""The workspace of the one backend that this thread delivers to."""
our_uri = ContextVar("our_uri", default="")
"""Its tracking URI."""


def active_runs() -> list[Any] | None:
    """Return this thread's stack of active runs, or None if this version keeps it elsewhere, as `open` will say."""
    from mlflow.tracking import fluent

    try:
        stack: list[Any] = fluent._active_run_stack.get()
    except AttributeError:
        return None
    return stack


def default_experiment_id() -> str | None:
    """Return the experiment that MLflow's plugins choose, such as that of a Databricks notebook."""
    from mlflow.tracking.default_experiment.registry import get_experiment_id

    chosen = get_experiment_id()
    return None if chosen is None else str(chosen)


def post(uri: str, endpoint: str, body: bytes) -> Any:
    """Post JSON with the user's credentials, and return the reply, whatever its status."""
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    headers = {"Content-Type": "application/json"}
    return http_request(
        get_default_host_creds(uri), endpoint, "POST", data=body, extra_headers=headers, raise_on_status=False
    )


def raise_if_failed(response: Any, endpoint: str) -> None:
    """Raise MLflow's own error for a failed request."""
    from mlflow.utils.rest_utils import verify_rest_response

    verify_rest_response(response, endpoint)


@functools.cache
def scope_settings() -> None:
    """Give some of MLflow's environment settings another value within our calls.

    Its retries would hide an outage for minutes, and their jitter would draw on the user's random state.
    """
    from mlflow import environment_variables

    def override(name: str, ours: Callable[[], object]) -> None:
        setting = getattr(environment_variables, name, None)
        if setting is not None:  # Older versions have only the first.
            usual = setting.get
            setting.get = lambda: ours() if in_our_call.get() else usual()

    override("MLFLOW_HTTP_REQUEST_MAX_RETRIES", lambda: 0)
    override("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", lambda: True)
    override("MLFLOW_WORKSPACE", our_workspace.get)


@functools.cache
def scope_artifact_server() -> None:
    """Send our uploads to our server. Early versions look for it at the global tracking URI, whatever the client's."""
    from mlflow.store.artifact import mlflow_artifacts_repo

    usual = getattr(mlflow_artifacts_repo, "get_tracking_uri", None)
    if usual is not None:
        mlflow_artifacts_repo.get_tracking_uri = lambda: our_uri.get() if in_our_call.get() else usual()


@functools.cache
def scope_databricks_retries() -> None:
    """Switch off the retries of Databricks' own SDK within our calls, for the same reasons."""
    if not (importlib.util.find_spec("databricks") and importlib.util.find_spec("databricks.sdk._base_client")):
        return
    client: Any = importlib.import_module("databricks.sdk._base_client")
    usual = getattr(client, "retried", None)
    if usual is not None:  # Without it, delivery still works.
        client.retried = lambda **options: _once if in_our_call.get() else usual(**options)


def _once(request: Callable[..., Any]) -> Callable[..., Any]:
    """Stand in for Databricks' retries. MLflow drops the pause, and early versions fail on an error with no code."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return request(*args, **kwargs)
        except OSError as error:  # Databricks' errors are of this class too.
            pause = getattr(error, "retry_after_secs", None)
            if pause is not None:
                raise UnavailableError(f"Databricks is busy: {error}", pause) from error
            if not getattr(error, "error_code", True):
                raise OSError(f"Databricks: {error}") from error
            raise

    return call


@functools.cache
def check_replies() -> None:
    """Make an empty reply fail within our calls. The client takes it for success, but this API always sends JSON."""
    from mlflow.utils import rest_utils

    usual = rest_utils._get_http_response_with_retries

    def checked(*args: Any, **kwargs: Any) -> Any:
        response = usual(*args, **kwargs)
        is_ours = in_our_call.get() and API in response.url
        if is_ours and response.status_code == HTTPStatus.OK and not response.content.strip():
            raise UnavailableError("the reply is empty, so it is a proxy's and not MLflow's")
        return response

    rest_utils._get_http_response_with_retries = checked
