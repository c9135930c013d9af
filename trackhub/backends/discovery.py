"""Finding backends through the `trackhub.backends` entry points."""

from trackhub.backends.base import Backend
from trackhub.support.plugins import PluginGroup

BACKENDS = PluginGroup("trackhub.backends", "backend", Backend)  # type: ignore[type-abstract]


def registered_name(backend_class: type[Backend]) -> str | None:
    """Return the name under which an entry point offers this class, if one does. Nothing is imported."""
    package = backend_class.__module__.partition(".")[0]
    for name, entries in BACKENDS.offered().items():
        for entry in entries:
            if entry.attr == backend_class.__name__ and entry.module.partition(".")[0] == package:
                return name
    return None
