"""`wandb.plot`, `wandb.Html` and their like, where runs do not go to W&B. A chart must not end a training."""

import importlib
from contextlib import suppress
from typing import Any

from trackhub.compat.wandb.data_types import Chart, File, Html, Image, Table
from trackhub.compat.wandb.files import files_of
from trackhub.compat.wandb.real import is_installed

NAMES = ("plot", "plot_table", "Html", "Plotly", "Object3D", "Molecule")
"""The real package's names that only make a value to log, and so need no run and no server."""


class Maker:
    """One of `NAMES`, or a function in it. It also stands for a value that only the real package could make."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> "Maker":
        if name.startswith("_"):
            raise AttributeError(name)
        return Maker(f"{self._name}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_installed():
            with suppress(Exception):
                return self._own_value([*args, *kwargs.values()], kwargs.get("file_type"))
            return self
        function: Any = importlib.import_module("wandb")
        for part in self._name.split("."):
            function = getattr(function, part)
        return function(*map(_as_real, args), **{key: _as_real(value) for key, value in kwargs.items()})

    def _own_value(self, arguments: list[Any], file_type: str | None) -> Any:
        if self._name.startswith("plot"):
            return Chart(next(item for item in arguments if isinstance(item, Table)))
        if self._name == "Html":
            return Html(arguments[0])
        return Image(arguments[0]) if hasattr(arguments[0], "savefig") else File(files_of(arguments[0], file_type))


def _as_real(value: Any) -> Any:
    """`wandb.plot` takes no table but the real package's."""
    if not isinstance(value, Table):
        return value
    return importlib.import_module("wandb").Table(value.columns, value.data, allow_mixed_types=True)
