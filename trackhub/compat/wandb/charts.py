"""`wandb.plot`, `wandb.Html` and their like, where runs do not go to W&B. A chart must not end a training."""

import importlib
from typing import Any

from trackhub.backends.wandb import WandBBackend
from trackhub.compat.wandb.data_types import Table, as_ours
from trackhub.loggers.hub import HubLogger
from trackhub.support.requirements import missing_packages

NAMES = ("plot", "plot_table", "Html", "Plotly", "Object3D", "Molecule")
"""The real package's names that only make a value to log, and so need no run and no server."""


class Maker:
    """One of `NAMES`, or a function in it. Without the real package, it is also the value that it makes."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> "Maker":
        if name.startswith("_"):
            raise AttributeError(name)
        return Maker(f"{self._name}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if missing_packages(WandBBackend.requires):
            return self
        function: Any = importlib.import_module("wandb")
        for part in self._name.split("."):
            function = getattr(function, part)
        return function(*map(_as_real, args), **{key: _as_real(value) for key, value in kwargs.items()})


def _as_real(value: Any) -> Any:
    """`wandb.plot` takes no table but the real package's."""
    if not isinstance(value, Table):
        return value
    return importlib.import_module("wandb").Table(value.columns, value.data, allow_mixed_types=True)


def kind_of(value: Any) -> str:
    """Return what to call a value that cannot be logged."""
    return f"wandb.{value._name}" if isinstance(value, Maker) else type(value).__name__


def log_nearest_form(value: Any, logger: HubLogger, key: str, step: int) -> bool:
    """Log a real chart's table, under W&B's name for that, or a page's markup. Returns False for any other value."""
    match type(value).__name__:
        case "CustomChart":
            as_ours(value.table)._log_to(logger, f"{key}_table", step)
        case "Html":
            logger.log_text(key, value.html, step)
        case _:
            return False
    return True
