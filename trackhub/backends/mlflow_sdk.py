"""Where MLflow's process-wide habits are kept from the run: its retries, its errors and its active run."""

import functools
import os
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from inspect import signature
from typing import Any, ClassVar, ParamSpec, TypeVar

import msgspec

from trackhub.support.notices import warn

P = ParamSpec("P")
R = TypeVar("R")

REFUSED = {"UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED"}
MISSING = {"RESOURCE_DOES_NOT_EXIST"}
REJECTED = {"INVALID_PARAMETER_VALUE"}

_in_our_call = ContextVar("in_our_call", default=False)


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


def sdk_call(method: Callable[P, R]) -> Callable[P, R]:
    """One attempt, whose failure is raised as the kind that delivery understands."""

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        from mlflow.exceptions import MlflowException

        _scope_settings()
        token = _in_our_call.set(True)
        try:
            return method(*args, **kwargs)
        except Exception as error:
            code = error.error_code if isinstance(error, MlflowException) else None
            http_status = getattr(getattr(error, "response", None), "status_code", None)
            # A deleted run is no fault of the record in hand, and it can be restored.
            gone = code in MISSING or (code in REJECTED and "'active' state" in str(error))
            if code in REFUSED or http_status in (401, 403) or (gone and method.__name__ != "open"):
                raise PermissionError(str(error)) from error
            # BAD_REQUEST stands for any error of the server's database, most of which pass.
            never_fits = http_status == 413 or re.search(r"error code 413|\b(Data|Integrity)Error\b", str(error))
            if gone or code in REJECTED or never_fits:
                raise ValueError(f"MLflow: {error}") from error
            raise
        finally:
            _in_our_call.reset(token)

    return call


def log_metrics(client: Any, uri: str, run_id: str, metrics: list[dict[str, Any]]) -> None:
    """Over HTTP the body is written here: the client's own encoding would take much Python time from training."""
    from mlflow.entities import Metric
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request, verify_rest_response

    if not uri.startswith(("http://", "https://")):
        client.log_batch(
            run_id, [Metric(**item | {"value": float(item["value"])}) for item in metrics], synchronous=True
        )
        return
    endpoint, body = "/api/2.0/mlflow/runs/log-batch", msgspec.json.encode({"run_id": run_id, "metrics": metrics})
    options = {"data": body, "extra_headers": {"Content-Type": "application/json"}, "raise_on_status": False}
    verify_rest_response(http_request(get_default_host_creds(uri), endpoint, "POST", **options), endpoint)


def users_run(tracking_uri: str, wanted: str | None) -> str | None:
    """The id of the run that the user has started on this thread, if it is at this address."""
    mlflow = sys.modules["mlflow"]
    active = mlflow.active_run()
    is_ours = CurrentRun.holder and active is CurrentRun.holder.run
    if active is None or is_ours or wanted not in (None, active.info.run_id):
        return None
    return active.info.run_id if settled_uri(mlflow.get_tracking_uri()) == tracking_uri else None


def settled_uri(uri: str) -> str:
    path = uri.removeprefix("sqlite:///")
    return uri.rstrip("/") if path == uri else f"sqlite:///{os.path.abspath(path)}"


class CurrentRun:
    """Makes a run the active one of the thread that enters this, whenever the worker gets to open it.

    `start_run` and `end_run` would each wait for the server on the user's thread, and MLflow's exit hook would mark
    the run finished whatever had happened. So the run goes on and off MLflow's stack directly.
    """

    holder: ClassVar["CurrentRun | None"] = None

    def __init__(self, tracking_uri: str) -> None:
        self.run: Any = None
        self._uri = tracking_uri
        self._stack: list[Any] = []

    def __enter__(self) -> None:
        import mlflow

        self._stack = mlflow.tracking.fluent._active_run_stack.get()
        self._earlier_uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
        # The first to come keeps the place: MLflow has one address for all its global calls.
        if self._stack or CurrentRun.holder:
            self._stack = []
        else:
            CurrentRun.holder = self
            mlflow.set_tracking_uri(self._uri)

    def set(self, run: Any) -> None:
        import mlflow

        self.run = mlflow.ActiveRun(run)
        if self._stack:
            warn("an mlflow call came before the logger's run could be opened, and has started a run of its own")
        else:
            self._stack.append(self.run)

    def __exit__(self, *exception: object) -> None:
        import mlflow

        stack, self._stack = self._stack, []
        stack[:] = [run for run in stack if run is not self.run]
        if CurrentRun.holder is self:
            CurrentRun.holder = None
            mlflow.set_tracking_uri(self._earlier_uri)


class RunCalls:
    """MLflow's global functions, aimed at one run where the client has the same call for a run's id."""

    def __init__(self, client: Any, run_id: str) -> None:
        self.client, self.run_id = client, run_id

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.client, name, None)
        if method and name.startswith(("log_", "set_tag")) and next(iter(signature(method).parameters)) == "run_id":
            return functools.partial(method, self.run_id)
        return getattr(sys.modules["mlflow"], name)
