"""All that the adapter uses of W&B beyond its documented API."""

import importlib.util
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from trackhub.support.framing.wandb import last_records

NAMES = (
    "wandb.proto.wandb_internal_pb2:Record",
    "wandb.sdk.interface.interface:InterfaceBase._make_exit",
    "wandb.sdk.interface.interface:InterfaceBase.deliver_poll_exit",
    "wandb.sdk.lib.service.service_connection:ServiceConnection.inform_finish",
    "wandb.sdk.wandb_config:Config._as_dict",
    "wandb.sdk.wandb_run:Run._config_callback",
    "wandb.sdk.wandb_setup:_WandbSetup.ensure_service",
)
RUN_ATTRIBUTES = ("_is_finished", "_run_status_checker", "_torch_history", "_wl")
_AUTH_MODULE = "wandb.sdk.lib.wbauth"


def key_lookup() -> str:
    """Return the name of the function with which this version of the SDK finds an API key."""
    is_recent = importlib.util.find_spec(_AUTH_MODULE) is not None
    return f"{_AUTH_MODULE}:authenticate_session" if is_recent else "wandb.sdk.lib.apikey:api_key"


def has_key(host: str) -> bool:
    """Return whether there are credentials. `wandb.login` says no while a run is open, and stores the host."""
    import wandb

    find = pkgutil.resolve_name(key_lookup())
    if find.__name__ == "authenticate_session":
        return find(host=host, source="trackhub", prompt=False, update_session=False) is not None
    settings = wandb.setup().settings.model_copy(update={"base_url": host})
    return bool(settings.identity_token_file or find(settings))


def forget_run(run_id: str) -> None:
    """Drop a run that failed to start or hangs. The SDK would refuse it on a retry, or wait for it at exit."""
    import wandb

    service = wandb.setup().ensure_service()
    if "finish_timeout" not in wandb.Settings.model_fields:  # Such an SDK would wait for the run's exit for ever.
        service.make_interface(run_id).publish_exit(1)
    service.inform_finish(run_id)


def is_finished(sdk_run: Any) -> bool:
    """Return whether someone has finished the run."""
    return not sdk_run.disabled and bool(sdk_run._is_finished)


def replace_log(sdk_run: Any, log: Callable[..., None]) -> None:
    """Have the run's `log` be this function, and `wandb.log` too if it is the current run."""
    import wandb

    sdk_run.log = log
    if wandb.run is sdk_run:
        vars(wandb)["log"] = log


def show_in_config(sdk_run: Any, entries: Mapping[str, Any]) -> None:
    """Have a script read these entries in the run's config, and send W&B none of them."""
    config = sdk_run.config
    vars(config)["_as_dict"] = dict  # The SDK sends what this returns whenever a label changes.
    config._items.update({key: value for key, value in entries.items() if key not in config._locked})


def send_to_config(sdk_run: Any, path: tuple[str, ...], value: Any) -> None:
    """Send W&B one value of the config, and nothing else of its section."""
    if path[0] not in sdk_run.config._locked:  # A sweep has chosen those.
        sdk_run._config_callback(key=path if len(path) > 1 else path[0], val=value)


def leave_unfinished(sdk_run: Any) -> None:
    """Have `finish` send the rest, and not tell the service that the run has ended."""
    from wandb.proto.wandb_internal_pb2 import RunExitRecord

    if "not_complete" in RunExitRecord.DESCRIPTOR.fields_by_name and not sdk_run.disabled:
        _interface_of(sdk_run)._make_exit = lambda exit_code: RunExitRecord(not_complete=True)


def redirect(sdk_run: Any, successor: Any) -> Any:
    """Have a run's object, which the script may hold, stand for its successor. Returns an object for the earlier run.

    The SDK's global functions, `config` and `summary` are all bound to that object, so they follow with no gap.
    """
    earlier = object.__new__(type(sdk_run))
    earlier.__dict__ = vars(sdk_run)
    for name in ("_config", "_torch_history"):
        vars(successor)[name] = vars(sdk_run)[name]
    sdk_run.__dict__ = vars(successor)
    successor._wl.remove_active_run(successor)
    return earlier


def wait_for_upload(artifact: Any) -> str:
    """Wait for a logged artifact, and return why it has failed, if it has. Its `wait` makes further requests."""
    return str(artifact._save_handle.wait_or(timeout=None).response.log_artifact_response.error_message)


def abandon(sdk_run: Any, artifact: Any) -> None:
    """End a run at once, and with it the wait for its artifact. The SDK would retry that for long, even at exit."""
    import wandb
    from wandb.sdk.lib import module

    sdk_run._is_finished = True
    sdk_run._wl.remove_active_run(sdk_run)
    if wandb.run is sdk_run:
        module.unset_globals()
    if sdk_run._run_status_checker is not None:
        sdk_run._run_status_checker.stop()
    forget_run(sdk_run.id)
    if (handle := artifact._save_handle) is not None:
        getattr(handle, "abandon", handle.cancel)()


def bytes_uploaded(sdk_run: Any) -> int:
    """Return how much of the run's files the SDK's process has sent."""
    reply = _interface_of(sdk_run).deliver_poll_exit().wait_or(timeout=5)
    return int(reply.response.poll_exit_response.pusher_stats.uploaded_bytes)


def _interface_of(sdk_run: Any) -> Any:
    return sdk_run._interface if hasattr(sdk_run, "_interface") else sdk_run._backend.interface  # In early SDKs.


def is_complete(log: Path) -> bool:
    """Return whether an offline run's file shows its exit. After one failed write, the SDK silently writes no more."""
    from wandb.proto.wandb_internal_pb2 import Record

    return any(Record.FromString(record).HasField("exit") for record in last_records(log))
