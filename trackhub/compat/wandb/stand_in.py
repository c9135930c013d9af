"""What `import wandb` gives after `install`, where the real package is missing."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from trackhub.compat import wandb
from trackhub.compat.takeover import Module
from trackhub.compat.wandb import errors, util

SUBMODULES = (
    *("errors", "util", "plot", "data_types", "wandb_run", "sdk", "sdk.data_types", "sdk.wandb_run"),
    *("sdk.lib", "sdk.lib.config_util", "sdk.lib.runid"),
)
"""Those that frameworks import from."""


class _Module(Module):
    """The package, or one of its modules. Each has the drop-in's names."""

    def __getattr__(self, name: str) -> Any:
        if name == "__version__" or not name.startswith("__"):
            elsewhere = {"generate_id": util.generate_id, "ConfigError": errors.Error, "RunDisabled": wandb.Run}
            return elsewhere.get(name) or getattr(wandb.plot if self.__name__ == "wandb.plot" else wandb, name)
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or isinstance(value, _Module):
            vars(self)[name] = value
        else:
            setattr(wandb, name, value)


class StandIn:
    """Finds and makes those modules. Their specs have no origin, so the package still counts as missing."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the spec of one of the modules."""
        if name != "wandb" and name not in [f"wandb.{module}" for module in SUBMODULES]:
            return None
        return ModuleSpec(name, cls, is_package=True)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> ModuleType:
        """Return a new module."""
        return _Module(spec.name)

    @classmethod
    def exec_module(cls, module: ModuleType) -> None:
        """Let the package's modules be found."""
        if cls not in sys.meta_path:
            sys.meta_path.append(cls)
