"""What commands such as `wandb offline` and `wandb login` store, read without the SDK."""

import configparser
import os
from pathlib import Path


def stored_setting(name: str) -> str | None:
    """Return a value in W&B's settings files. The working directory's wins over the user's."""
    user_folder = os.path.expanduser(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb")
    root = os.path.expanduser(os.environ.get("WANDB_DIR") or ".")
    local_folder = ".wandb" if os.path.exists(Path(root, ".wandb")) else "wandb"
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read([Path(user_folder, "settings"), Path(root, local_folder, "settings")])
    except (configparser.Error, UnicodeDecodeError):  # Reporting that is the SDK's job.
        return None
    return parser.get("default", name, fallback=None)
