"""`wandb.errors`. Where the real package is in use these are its classes, so one `except` catches both sides."""

import sys
from typing import Any

from trackhub.compat.wandb.real import is_installed, real_package, unsupported

NAMES = ("Error", "UsageError", "CommError")


class _Error(Exception):
    """A call that W&B would refuse too."""


def __getattr__(name: str) -> Any:
    imported = sys.modules.get("wandb") if is_installed() else None
    package = None if name.startswith("_") else imported or real_package()
    if package is not None:
        return getattr(package.errors, name)
    if name in NAMES:
        return _Error
    raise AttributeError(unsupported(f"wandb.errors.{name}"))
