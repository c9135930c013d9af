"""The SDK's `Run`: the user's own, that of a managed job, or a quiet one of ours. Its private names are all here."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from trackhub.backends.options import is_true

NAME_FIELDS = ("owner", "project", "run_uuid")
STATUSES = {"finished": "succeeded", "failed": "failed", "killed": "stopped"}
NAMES = ("traceml.tracking:Run._set_exit_handler", "traceml.tracking:Run._init_artifacts_tracking")
RUN_ATTRIBUTES = ("_event_logger", "_is_offline", "_run_data")


def make_sdk_run(where: Mapping[str, Any], client: Any, token: str | None) -> Any:
    """Return a `Run` that has used no network, captures nothing and sets no hook."""
    from polyaxon import settings
    from polyaxon.client import PolyaxonClient
    from polyaxon.exceptions import PolyaxonException
    from traceml.tracking import Run

    class QuietRun(Run):  # type: ignore[misc]
        def _ignore(self, *args: Any, **kwargs: Any) -> None: ...

        _set_exit_handler = _init_artifacts_tracking = refresh_data = _ignore

    if settings.CLIENT_CONFIG.no_op:
        raise ValueError("POLYAXON_NO_OP is set, so Polyaxon would take nothing: unset it, or leave this backend out")
    if client is None:
        config = settings.CLIENT_CONFIG.model_copy()
        config.host = where.get("host", config.host)
        config.retries = 0
        client = PolyaxonClient(config, token)
    names = [where.get(key) for key in NAME_FIELDS]
    captures = dict.fromkeys(("track_code", "track_env", "track_logs"), False)
    try:
        run = QuietRun(*names, client, is_offline="is_offline" in where, auto_create=False, **captures)
    except PolyaxonException as error:
        raise ValueError(f"Polyaxon: {error}") from error
    del QuietRun.refresh_data  # Only the constructor's call was unwanted.
    return run


def is_offline(sdk_run: Any) -> bool:
    """Return whether the run is stored in its folder alone."""
    return bool(sdk_run._is_offline)


def event_writer_of(sdk_run: Any) -> Any:
    """Return the writer of the events that the user logs through the SDK, if it has been started."""
    return sdk_run._event_logger


def set_row(sdk_run: Any, row: Any) -> None:
    """Give the run its row, as the server has it."""
    sdk_run._run_data = row


def names_of(sdk_run: Any) -> dict[str, Any]:
    """Return the owner, the project and the UUID of an SDK run."""
    return {field: getattr(sdk_run, field) for field in NAME_FIELDS}


def managed_job() -> dict[str, str]:
    """Return the names of the job that Polyaxon runs this process in. Empty outside a cluster."""
    parts = os.environ.get("POLYAXON_RUN_INSTANCE", "").split(".")
    if len(parts) != 4 or not is_true(os.environ.get("POLYAXON_IS_MANAGED")):
        return {}
    owner, project, _, run_uuid = parts
    return {"owner": owner, "project": project, "run_uuid": run_uuid}


def options_allow(options: Mapping[str, Any], names: Mapping[str, Any]) -> bool:
    """Return whether the options ask for neither a new run nor another one than that with these names."""
    if is_true(options.get("is_new")):
        return False
    return all(options.get(field) in (None, value) for field, value in names.items())


def users_run(options: Mapping[str, Any]) -> Any:
    """Return the run that is passed in, or the live one of `polyaxon.tracking.init` if the options allow it."""
    passed = options.get("run")
    if passed is not None:
        if not hasattr(passed, "get_artifacts_path"):
            raise TypeError(f"run must be a polyaxon.tracking.Run, not a {type(passed).__name__}")
        return passed
    run: Any = getattr(sys.modules.get("traceml.tracking"), "TRACKING_RUN", None)
    if not hasattr(run, "_run_data") or run.status in STATUSES.values():
        return None
    names = names_of(run) | {"host": run.client.config.host.rstrip("/")}
    return run if options_allow(options, names) else None
