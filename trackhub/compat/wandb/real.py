"""Whether runs go to W&B, and the real package where they do."""

import importlib
from typing import Any

from trackhub.backends.wandb import WandBBackend
from trackhub.delivery.configured import chosen_backends
from trackhub.settings import read_settings
from trackhub.support.requirements import missing_packages


def is_installed() -> bool:
    """Return whether the real package is there."""
    return not missing_packages(WandBBackend.requires)


def backend_names() -> list[str]:
    """Return the backends of the settings; where none is configured, W&B if its package is installed."""
    settings = read_settings()
    if settings.backends.source == "default" and is_installed():
        return ["wandb"]
    return chosen_backends(settings)


def real_package() -> Any:
    """Return the module `wandb` if runs go to W&B, and otherwise None."""
    return importlib.import_module("wandb") if "wandb" in backend_names() and is_installed() else None


def unsupported(what: str) -> str:
    """Return the message for a part of W&B that has no kind of record."""
    return f"{what} is not supported by trackhub's drop-in; it works only where runs go to the backend 'wandb'"
