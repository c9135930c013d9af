"""All that the adapter uses of W&B beyond its documented API: the SDK tells its caller of few failures."""

import importlib.util
import pkgutil
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trackhub.support.framing.wandb import last_records

NAMES = (
    "wandb.proto.wandb_internal_pb2:Record",
    "wandb.sdk.lib.service.service_connection:ServiceConnection.inform_finish",
    "wandb.sdk.wandb_config:Config._as_dict",
    "wandb.sdk.wandb_run:Run._config_callback",
    "wandb.sdk.wandb_setup:_WandbSetup.ensure_service",
)
RUN_ATTRIBUTES = ("_is_finished",)
_AUTH_MODULE = "wandb.sdk.lib.wbauth"
_UPLOADER_GAVE_UP = re.compile(rb'filestream: fatal error: (?:filestream: )?((?:(?! url=| path=)[^\n"]){0,200})')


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
    """Free the id of a run that failed to start, which the SDK would refuse on every retry."""
    import wandb

    service = wandb.setup().ensure_service()
    if "finish_timeout" not in wandb.Settings.model_fields:  # Such an SDK would wait for the run's exit for ever.
        service.make_interface(run_id).publish_exit(1)
    service.inform_finish(run_id)


def is_finished(sdk_run: Any) -> bool:
    """Return whether someone has finished the run."""
    return not sdk_run.disabled and bool(sdk_run._is_finished)


def show_in_config(sdk_run: Any, entries: Mapping[str, Any]) -> None:
    """Have a script read these entries in the run's config, and send W&B none of them."""
    config = sdk_run.config
    vars(config)["_as_dict"] = dict  # The SDK sends what this returns whenever a label changes.
    config._items.update({key: value for key, value in entries.items() if key not in config._locked})


def send_to_config(sdk_run: Any, path: tuple[str, ...], value: Any) -> None:
    """Send W&B one value of the config, and nothing else of its section."""
    if path[0] not in sdk_run.config._locked:  # A sweep has chosen those.
        sdk_run._config_callback(key=path if len(path) > 1 else path[0], val=value)


class UploaderLog:
    """The SDK's log of a run, which alone shows that its uploader has given up, as after a 403 or a 413."""

    def __init__(self, sdk_run: Any) -> None:
        self._path = Path(sdk_run.settings.log_internal)
        self._offset = 0
        self._failure: str | None = None

    def failure(self) -> str | None:
        """Return why the uploader gave up, if it has."""
        if self._failure is None:
            with suppress(FileNotFoundError), self._path.open("rb") as file:
                file.seek(self._offset)
                news = file.read()
                self._offset += news.rfind(b"\n") + 1
                found = _UPLOADER_GAVE_UP.search(news)
                self._failure = (found[1] or found[0]).decode(errors="replace") if found else None
        return self._failure


def is_complete(log: Path) -> bool:
    """Return whether an offline run's file shows its exit. After one failed write, the SDK silently writes no more."""
    from wandb.proto.wandb_internal_pb2 import Record

    return any(Record.FromString(record).HasField("exit") for record in last_records(log))
