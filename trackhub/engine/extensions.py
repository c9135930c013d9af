"""What other code can add to an engine besides handlers: state parts, checks before a save and dispatch hooks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol


class StatePart(NamedTuple):
    """State that is saved under a key of its own in an engine's state dict. See `Engine.add_state_part`."""

    save: Callable[[], Any]
    load: Callable[[Any], None]
    is_complete: Callable[[], bool] | None = None


class StateParts:
    """The parts of one engine, and the loaded state that no part has claimed yet."""

    def __init__(self) -> None:
        self._parts: dict[str, StatePart] = {}
        self._unclaimed: dict[str, Any] = {}

    def add(self, key: str, part: StatePart) -> None:
        """Register a part, and give it the state that was loaded before it came."""
        self._parts[key] = part
        if key in self._unclaimed:
            part.load(self._unclaimed.pop(key))

    def save(self) -> dict[str, Any]:
        """Return the state of each part that has any."""
        states = {key: part.save() for key, part in self._parts.items()}
        return {key: state for key, state in states.items() if state}

    def load(self, state_dict: Mapping[str, Any]) -> None:
        """Give each part its state, or an empty dict, and keep the rest for parts that register later."""
        self._unclaimed = dict(state_dict)
        for key, part in self._parts.items():
            part.load(self._unclaimed.pop(key, {}))

    def discard_unclaimed(self) -> None:
        """Let go of loaded state, which is out of date once the run moves on."""
        self._unclaimed = {}

    def are_complete(self) -> bool:
        """Return whether a save now would hold all that each part needs for an exact resume."""
        return all(part.is_complete is None or part.is_complete() for part in self._parts.values())


class DispatchHook(Protocol):
    """Brackets all the handlers and observers of an event, whenever they were added."""

    def before(self, engine: Any, event: Any) -> None:
        """Called before the first handler."""

    def after(self, engine: Any, event: Any) -> None:
        """Called after the last observer, unless a handler raised."""


class SaveCheck(ABC):
    """A handler that can veto checkpoints. It is one of an engine's save checks while it is on any of its events."""

    @abstractmethod
    def _allows_save(self, engine: Any) -> bool:
        """Return whether the engine's state is fit to save. Called on every rank; may wait for a device."""
