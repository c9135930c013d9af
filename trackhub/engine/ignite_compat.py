"""What lets pytorch-ignite's own handlers attach to our engine. Nothing else in the engine knows of ignite."""

import sys
from collections.abc import Collection
from typing import Any

# These modules check `isinstance(engine, ignite.engine.Engine)`, yet need nothing that our engine lacks.
_MODULES_THAT_CHECK_THE_CLASS = ("ignite.handlers.early_stopping", "ignite.handlers.logger_utils")


class IgniteCompatible:
    """A base of `Engine` with the two things that ignite's handlers use besides its public methods."""

    _events: dict[str, Any]

    @property
    def _allowed_events(self) -> Collection[str]:
        """The registered events, where ignite's progress bar looks for them."""
        return self._events

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Ignite's engine class for the modules that insist on it, and the true class for every other caller.

        `isinstance` falls back on this attribute when the true class does not match.
        """
        calling_module = sys._getframe(1).f_globals.get("__name__")
        if calling_module in _MODULES_THAT_CHECK_THE_CLASS:
            ignites_class: type = sys.modules["ignite.engine"].Engine
            return ignites_class
        return type(self)
