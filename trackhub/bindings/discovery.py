"""From a user's engine to its binding, through the `trackhub.engines` entry points."""

from typing import Any

from trackhub.bindings.base import Binding
from trackhub.support.plugins import PluginGroup

BINDINGS = PluginGroup("trackhub.engines", "binding", Binding)


def bind(engine: Any) -> Binding:
    """Return the engine's one binding, which is made at first need. Given a binding, return that."""
    binding: Binding | None = getattr(engine, "_trackhub_binding", None)
    if binding is not None and binding.engine is engine:  # A shallow copy of an engine has the original's mark.
        return binding
    if isinstance(engine, Binding):
        return engine
    binding_class = _binding_class_for(engine)
    return binding_class(engine)


def _binding_class_for(engine: object) -> type[Binding]:
    """Return the one class that fits. Only those named for a package that the engine comes from are imported."""
    offered = BINDINGS.offered()
    for package in _packages_of(engine):
        candidates = {BINDINGS.load(entry) for entry in offered.get(package, ())}
        fitting = [candidate for candidate in candidates if candidate.fits(engine)]
        if len(fitting) > 1:
            rivals = " and ".join(sorted(f"{rival.__module__}.{rival.__name__}" for rival in fitting))
            raise TypeError(f"{rivals} each claim this engine: choose by calling one of them on it first")
        if fitting:
            return fitting[0]
    raise TypeError(
        f"loggers cannot attach to a {type(engine).__name__}. They attach to the Engine or Trainer of: "
        f"{', '.join(offered)}. For a plain loop, Fabric and Accelerate see docs/own-engine.md; "
        "for another engine, docs/write-a-binding.md."
    )


def _packages_of(engine: object) -> list[str]:
    """Return the top-level packages of the engine's class and its bases, the nearest first."""
    packages = (base.__module__.partition(".")[0] for base in type(engine).__mro__)
    return list(dict.fromkeys(packages))
