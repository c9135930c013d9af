"""The import hook, which each Python below `trackhub exec` runs as it starts.

That may be an older Python, or one without trackhub, and must start as quickly as ever. So this imports nothing that
Python has not loaded already, until the program imports a module that is to be taken over.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

NAME = "trackhub.compat.startup.sitecustomize"
FOLDER = os.path.dirname(os.path.abspath(__file__))
VARIABLE = "_TRACKHUB_INSTALLED"
MODULES = ("wandb", "torch.utils.tensorboard.writer", "tensorboardX.writer")

is_installed = VARIABLE in os.environ
"""Whether the drop-ins take every call, and not only those made while a script has one of their runs open."""


class Finder:
    """Lets Python find each module as ever, and hands it to `takeover` once it has run."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        others = [finder for finder in sys.meta_path if finder is not Finder and hasattr(finder, "find_spec")]
        found = (finder.find_spec(name, path, target) for finder in others)
        spec: Any = next(filter(None, found), None)
        try:
            from trackhub.compat import takeover
        except ImportError as error:
            print(f"trackhub: {name} is left as it is, since {sys.executable} lacks trackhub: {error}", file=sys.stderr)
            return spec  # type: ignore[no-any-return]
        if spec is None or spec.origin is None:  # A bare folder such as ./wandb has no origin.
            return takeover.stand_in_for(name) if is_installed else None
        run_module = spec.loader.exec_module

        def run_and_take(module: ModuleType) -> None:
            run_module(module)
            takeover.take(module)

        spec.loader.exec_module = run_and_take
        return spec  # type: ignore[no-any-return]


def watch_imports() -> None:
    """Put the hook in place, if it is not."""
    if Finder not in sys.meta_path:
        sys.meta_path.insert(0, Finder)


def variables_for_children(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make each Python which inherits them run this module."""
    others = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    return {VARIABLE: "1", "PYTHONPATH": os.pathsep.join([FOLDER, *(other for other in others if other != FOLDER)])}


def _give_way() -> None:
    """Take this module's proper name, and run the `sitecustomize` that it has hidden."""
    sys.modules[NAME] = sys.modules.pop("sitecustomize")
    sys.path[:] = [entry for entry in sys.path if entry != FOLDER]
    __import__("sitecustomize")  # Python expects the error that says there is none.


if is_installed:
    watch_imports()
if __name__ == "sitecustomize":
    _give_way()
