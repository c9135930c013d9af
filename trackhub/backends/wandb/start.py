"""Starting a run of the SDK: its settings, and what a failure to start means."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trackhub.backends.errors import RefusedError, RejectedError, UnavailableError
from trackhub.backends.failures import REFUSED_STATUSES, UNAVAILABLE_STATUSES, error_for_status, rejecting
from trackhub.backends.private_names import check_private_names
from trackhub.backends.wandb import private
from trackhub.support.files import make_private
from trackhub.support.notices import warn

ONLINE_MODES = ("online", "shared")
BRANCHINGS = ("fork_from", "resume_from")
DELETED = 409
SETTINGS = {
    # What the SDK would capture by itself can hold secrets: the command line, the console and the code.
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "sagemaker_disable": True,  # It would upload the job's hyperparameters, and replace the run's id.
    "quiet": True,
    "init_timeout": 30.0,
}


def settings_for(given: Any, *, is_replay: bool) -> dict[str, Any]:
    """Return our settings, overruled by the user's."""
    import wandb

    recent: dict[str, Any] = {"finish_timeout": 600.0, "finish_timeout_raises": True}
    if is_replay:  # By default the Stop button interrupts this process, and with it delivery to every tracker.
        recent["stop_fn"] = lambda: warn("Stop was pressed in W&B, but training is another process, so all goes on")
    known = {name: value for name, value in recent.items() if name in wandb.Settings.model_fields}
    if "finish_timeout" not in known:  # In an outage, such an SDK would hold up the exit for days.
        known |= {"x_graphql_retry_max": 3, "x_file_stream_retry_max": 6, "x_file_transfer_retry_max": 6}
    known["host"] = os.environ.get("WANDB_HOST", "")  # The SDK would send the machine's name.
    return SETTINGS | known | as_dict(given or {})


def rewound_id(options: Mapping[str, Any]) -> str | None:
    """Return the id of the run that `resume_from` names."""
    return str(options["resume_from"]).partition("?")[0] if options.get("resume_from") else None


def continue_run(arguments: dict[str, Any], *, is_first: bool, has_given_id: bool) -> None:
    """Have the arguments of `wandb.init` resume the run. A fork or a rewind excludes that, and happens only once."""
    branchings = {name for name in BRANCHINGS if arguments.get(name) or arguments["settings"].get(name)}
    if is_first and branchings:
        if "resume_from" in branchings and not has_given_id:
            arguments["id"] = None  # It is that of the run which is rewound.
        return
    for name in branchings:
        arguments.pop(name, None)
        arguments["settings"].pop(name, None)
    # Offline it makes `wandb sync` append this process's folder, which would else start at the first row again.
    if arguments["mode"] in ONLINE_MODES or (arguments["mode"] == "offline" and not is_first):
        arguments.setdefault("resume", "allow")


def start_run(arguments: Mapping[str, Any]) -> Any:
    """Call `wandb.init`."""
    import wandb

    if arguments["mode"] in ONLINE_MODES:
        check_key(arguments["settings"])
    # Early SDKs name a run's folder by the second, and overwrite one that is there.
    folder = f"run-{time.strftime('%Y%m%d_%H%M%S')}-{arguments['id']}"
    if any(Path(arguments["dir"], "wandb", name).exists() for name in (folder, f"offline-{folder}")):
        time.sleep(1)
    try:
        with rejecting("W&B", wandb.errors.UsageError):
            sdk_run = wandb.init(**arguments)
    except wandb.errors.CommError as error:
        rewound = str(arguments.get("resume_from") or arguments["settings"].get("resume_from"))
        private.forget_run(arguments["id"] or rewound.partition("?")[0])
        raise meaning_of(error) from error
    with suppress(OSError):  # The SDK's logs name the machine's paths. A disabled run has none.
        if not sdk_run.disabled:
            make_private(Path(sdk_run.settings.log_dir))
    return sdk_run


def check_key(settings: Mapping[str, Any]) -> None:
    """Raise if there is no API key. The SDK would ask for one on the terminal, in the middle of training."""
    import wandb

    with rejecting("W&B"):
        has_key = settings.get("api_key") or private.has_key(
            settings.get("base_url") or wandb.setup().settings.base_url
        )
    if not has_key:
        raise RefusedError("there is no API key: run `wandb login`, or set WANDB_API_KEY")


def run_on_service(path: str, given_settings: Any) -> Any:
    """Return the public API's object for a run, or None if the service has no such run."""
    import wandb

    check_private_names([private.key_lookup()])
    settings = settings_for(given_settings, is_replay=True)
    check_key(settings)
    overrides = {"base_url": settings["base_url"]} if settings.get("base_url") else None
    try:
        return wandb.Api(overrides, api_key=settings.get("api_key")).run(path)
    except wandb.errors.CommError as error:
        if "Could not find run" in str(error):
            return None
        raise meaning_of(error) from error


def meaning_of(error: Exception) -> Exception:
    """Return the error to raise for one of the service's, whose text alone tells the cause."""
    import wandb

    message = f"W&B: {error}"
    quoted = re.search(r"(?:error|HTTP|status:) ([0-9]{3})\b", message)
    status = int(quoted[1]) if quoted else None
    if isinstance(error, wandb.errors.AuthenticationError):
        return RefusedError(message)
    if status == DELETED and "deleted" in message:
        return RefusedError("W&B has deleted this run, and takes its id no more: sync with --option id=A_NEW_ID")
    if status is not None and status in (*REFUSED_STATUSES, *UNAVAILABLE_STATUSES):
        return error_for_status(status, message)
    if "invalid parameters" in message:
        return RejectedError(message)
    if re.search(r"(?i)timed out|timeout|deadline", message):  # The SDK retries an outage until its timeout.
        return UnavailableError(message)
    return OSError(message)


def as_dict(settings: Any) -> dict[str, Any]:
    """Return what the user has set, in a mapping or a `wandb.Settings`."""
    if isinstance(settings, Mapping):
        return dict(settings)
    if not hasattr(settings, "model_dump"):
        raise RejectedError(f"settings must be a mapping or a wandb.Settings, not {type(settings).__name__}")
    return dict(settings.model_dump(exclude_unset=True))
