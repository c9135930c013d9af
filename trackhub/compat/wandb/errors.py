"""`wandb.errors`. Where runs go to W&B these are the real package's classes, so one `except` catches both sides."""

from typing import Any

from trackhub.compat.wandb.real import real_package, unsupported

NAMES = ("Error", "UsageError", "CommError")


class _Error(Exception):
    """A call that W&B would refuse too."""


def __getattr__(name: str) -> Any:
    package = None if name.startswith("_") else real_package()
    if package is not None:
        return getattr(package.errors, name)
    if name in NAMES:
        return _Error
    raise AttributeError(unsupported(f"wandb.errors.{name}"))
