"""From a user's engine to its binding, through the `trackhub.engines` entry points."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any

from trackhub.bindings.base import Binding

GROUP = "trackhub.engines"


def bind(engine: Any) -> Binding:
    """The engine's one binding, made at first need. A binding stands for its engine."""
    try:
        binding: Binding = engine._trackhub_binding
    except AttributeError:
        pass
    else:
        if binding.engine is engine:  # A shallow copy of an engine has the original's mark.
            return binding
    return engine if isinstance(engine, Binding) else _find(engine)(engine)


def _find(engine: object) -> type[Binding]:
    """Only bindings named for a package that the object's classes come from are imported."""
    offered = entry_points(group=GROUP)
    for package in dict.fromkeys(kind.__module__.partition(".")[0] for kind in type(engine).__mro__):
        fitting = {kind for kind in map(_load, offered.select(name=package)) if kind.fits(engine)}
        if len(fitting) > 1:
            rivals = " and ".join(sorted(f"{kind.__module__}.{kind.__name__}" for kind in fitting))
            raise TypeError(f"{rivals} each claim this engine: choose by calling one of them on it first")
        if fitting:
            return fitting.pop()
    raise TypeError(
        f"loggers cannot attach to a {type(engine).__name__}. They attach to the Engine or Trainer of: "
        f"{', '.join(sorted(offered.names))}. For a plain loop, Fabric and Accelerate see docs/own-engine.md; "
        "for another engine, docs/write-a-binding.md."
    )


def _load(entry: EntryPoint) -> type[Binding]:
    try:
        kind = entry.load()
    except Exception as error:
        raise ImportError(f"the binding {entry.value} failed to import: {error!r}") from error
    if not (isinstance(kind, type) and issubclass(kind, Binding)):
        raise TypeError(f"the binding {entry.value} is not a subclass of trackhub.Binding")
    return kind
