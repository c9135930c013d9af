"""Where released versions kept classes that have since moved. A pickle names a class by its module of that time."""

import importlib
import sys
from types import ModuleType

MOVED = {
    "experiment.files": {"Sources": "options.errors"},
    "experiment.mistakes": {"OptionsError": "options.errors", "MissingOption": "options.errors"},
    "experiment.options": {"Options": "options.options"},
    "notices": {"TrackhubWarning": "support.notices", "WarnOnce": "support.notices"},
    "training.checkpoint": {"CheckpointEvents": "checkpoints.checkpoint"},
    "training.step": {"StepEvents": "training.supervised.step"},
    "training.timing": {"Timer": "training.handlers.timing"},
}
"""For each former module, its classes and their modules now. Only a class that can use its old state belongs here."""


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        homes = MOVED[self.__name__.removeprefix("trackhub.")]
        if name not in homes:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"trackhub.{homes[name]}"), name)


def register_former_modules() -> None:
    """Let `pickle` find the former modules. Each imports a class's new home only when it is asked for that class."""
    for former in MOVED:
        name = f"trackhub.{former}"
        sys.modules.setdefault(name, _FormerModule(name))
