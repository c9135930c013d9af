"""MLflow's active run, which its global functions such as `mlflow.log_param` write to."""

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from inspect import signature
from typing import Any, ClassVar

from trackhub.backends.mlflow import private
from trackhub.backends.mlflow.uris import URI_VARIABLE, absolute_uri
from trackhub.support.notices import warn


def users_run_id(tracking_uri: str, wanted_id: str | None) -> str | None:
    """Return the id of the run that the user has started on this thread, if it is at this address."""
    mlflow = sys.modules["mlflow"]
    active = mlflow.active_run()
    if active is None:
        return None
    if any(active is holder.run for holder in CurrentRun.holders):
        return None  # It is another logger's.
    if wanted_id not in (None, active.info.run_id):
        return None
    if absolute_uri(mlflow.get_tracking_uri()) != tracking_uri:
        return None
    return str(active.info.run_id)


def active_run_id() -> str | None:
    """Return the id of this thread's active run, be it the user's or a logger's. MLflow is not imported for this."""
    mlflow = sys.modules.get("mlflow")
    active = mlflow.active_run() if mlflow else None
    return None if active is None else str(active.info.run_id)


class CurrentRun:
    """Makes a run the active one of the thread that enters this, whenever the worker gets to open it.

    `start_run` and `end_run` would each wait for the server on the user's thread, and MLflow's exit hook would mark
    the run finished whatever had happened. So the run goes on and off MLflow's stack directly. Only a `nested` run
    goes on top of another.

    The user's thread enters and exits this; the delivery thread calls `set`.
    """

    holders: ClassVar[list["CurrentRun"]] = []
    """Those whose runs are on MLflow's stacks, of which each thread has its own."""
    _changing: ClassVar = threading.RLock()
    _on_last_exit: ClassVar = ExitStack()

    def __init__(self, tracking_uri: str, *, nested: bool) -> None:
        self.run: Any = None
        self._uri = tracking_uri
        self._nested = nested
        self._stack: list[Any] = []
        self._depth = 0

    def __enter__(self) -> None:
        stack = private.active_runs()
        if stack is None:
            return
        with self._changing:
            is_taken = bool(stack) or any(holder._stack is stack for holder in self.holders)
            # The first to come keeps the place: MLflow has one address for the global calls of all threads.
            if (is_taken and not self._nested) or any(holder._uri != self._uri for holder in self.holders):
                return
            self._on_last_exit.enter_context(_global_calls_reaching(self._uri))
            self._stack = stack
            self._depth = len(stack)
            self.holders.append(self)

    def set(self, run: Any) -> None:
        """Make the run, now that it is open, the active one, in place of any that was set before."""
        import mlflow

        earlier, self.run = self.run, mlflow.ActiveRun(run)
        if earlier in self._stack:
            self._stack[self._stack.index(earlier)] = self.run
        elif any(active.info.run_id == run.info.run_id for active in self._stack):
            return  # It is the user's own.
        elif len(self._stack) > self._depth:
            warn("an mlflow call came before the logger's run could be opened, and has started a run of its own")
        else:
            self._stack.append(self.run)

    def __exit__(self, *exception: object) -> None:
        stack = self._stack
        self._stack = []
        stack[:] = [run for run in stack if run is not self.run]
        with self._changing:
            if self in self.holders:
                self.holders.remove(self)
                if not self.holders:
                    self._on_last_exit.close()


@contextmanager
def _global_calls_reaching(uri: str) -> Iterator[None]:
    """Lend MLflow's global functions this address, unless they have it, and leave no trace of that afterwards."""
    import mlflow

    earlier = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    if earlier is not None and absolute_uri(earlier) == uri:
        yield
        return
    variable = os.environ.get(URI_VARIABLE)
    mlflow.set_tracking_uri(uri)  # It sets the variable too.
    yield
    if mlflow.get_tracking_uri() != uri:  # The user has chosen another since.
        return
    mlflow.set_tracking_uri(None)
    os.environ.pop(URI_VARIABLE, None)
    if earlier != variable:
        mlflow.set_tracking_uri(earlier)
    if variable is not None:
        os.environ[URI_VARIABLE] = variable


class RunCalls:
    """MLflow's global functions, aimed at one run where the client has the same call for a run's id."""

    def __init__(self, client: Any, run_id: str) -> None:
        self.client = client
        self.run_id = run_id

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.client, name, None)
        is_logging_call = name.startswith(("log_", "set_tag"))
        if method and is_logging_call and _first_parameter(method) == "run_id":
            return functools.partial(method, self.run_id)
        return getattr(sys.modules["mlflow"], name)


def _first_parameter(function: Any) -> str | None:
    return next(iter(signature(function).parameters), None)
