"""Where a W&B run goes, found without the SDK."""

import configparser
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trackhub.backends.options import settled_path

LOCATION_VARIABLES = {
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
    "id": "WANDB_RUN_ID",
    "mode": "WANDB_MODE",
    "dir": "WANDB_DIR",
}


def location_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that say where a run goes, with W&B's variables and settings files for those left out."""
    where = {key: options.get(key) or os.environ.get(variable) for key, variable in LOCATION_VARIABLES.items()}
    settings = options.get("settings")
    mode_in_settings = settings.get("mode") if isinstance(settings, Mapping) else None
    where["mode"] = options.get("mode") or mode_in_settings or where["mode"] or _stored_setting("mode")
    if where["dir"]:
        where["dir"] = settled_path(where["dir"], "dir")
    if where["mode"] != "offline":  # Then the folder is only a buffer.
        del where["dir"]
    if where["mode"] == "online":  # The default.
        del where["mode"]
    return {key: value for key, value in where.items() if value}


def server_in(settings: Any) -> str:
    """Return the server that a mapping or a `wandb.Settings` leads to. It is empty for the hosted service."""
    given = settings.get("base_url") if isinstance(settings, Mapping) else None
    if hasattr(settings, "base_url") and settings.base_url != type(settings)().base_url:
        given = settings.base_url
    return str(given or os.environ.get("WANDB_BASE_URL") or _stored_setting("base_url") or "").rstrip("/")


def _stored_setting(name: str) -> str | None:
    """Return what a command such as `wandb offline` has stored. The working directory's file wins over the user's."""
    user_folder = os.path.expanduser(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb")
    root = os.path.expanduser(os.environ.get("WANDB_DIR") or ".")
    local_folder = ".wandb" if os.path.exists(Path(root, ".wandb")) else "wandb"
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read([Path(user_folder, "settings"), Path(root, local_folder, "settings")])
    except (configparser.Error, UnicodeDecodeError):  # Reporting that is the SDK's job.
        return None
    return parser.get("default", name, fallback=None)
