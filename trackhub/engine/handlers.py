"""The handlers of one event, and what is worked out about each when it is added."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from trackhub.engine.events import EventFilter, Every, accepts, name_of

Handler = Callable[..., Any]
Place = tuple[str, int, int]
"""Of a handler: its event's name, its turn, and its index in that."""


class Turn(IntEnum):
    """When a handler runs among those of its event. Within a turn, they run in the order that they were added."""

    HANDLER = 0
    OBSERVER = 1
    FINAL_OBSERVER = 2


@dataclass(slots=True)
class Registration:
    """A handler on one event, with how and when to call it."""

    handler: Handler
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    takes_engine: bool
    takes_details: bool  # Whether it accepts the `iter_counter` of TERMINATE_SINGLE_EPOCH.
    has_arguments: bool  # Whether it needs anything besides the engine.
    filter: EventFilter | None
    iteration_period: int  # Stands in for the commonest filter, `every=` on iterations, to save a call. Otherwise 0.


class EventHandlers:
    """A live view of one event's handlers.

    A hot loop keeps this object and reads `in_use`, so that an event with no handler costs one attribute read.
    """

    __slots__ = ("by_turn", "current", "event", "in_use")

    def __init__(self, event: Any) -> None:
        self.event = event
        self.by_turn: list[list[Registration]] = [[] for _ in Turn]
        self.in_use = False
        self.current: Registration | None = None
        """The one that is being called, or that an exception has left."""

    def functions(self) -> list[Handler]:
        """Return the handlers and observers, in the order that they run."""
        return [entry.handler for entries in self.by_turn for entry in entries]

    def place_of_current(self) -> Place | None:
        """Return the place of `current`; None if there is none, or it has been removed."""
        for turn, entries in enumerate(self.by_turn):
            for index, entry in enumerate(entries):
                if entry is self.current:
                    return name_of(self.event), turn, index
        return None

    def starting_at(self, turn: int, index: int) -> list[list[Registration]]:
        """Return `by_turn` without the handlers that come before this place."""
        return [self.by_turn[turn][index:], *self.by_turn[turn + 1 :]]

    def add(self, entry: Registration, turn: Turn) -> None:
        """Put a handler last in its turn."""
        self.by_turn[turn].append(entry)
        self.in_use = True

    def remove(self, handler: Handler) -> None:
        """Take off every registration of the handler."""
        # New lists, since the old ones may be in the middle of firing.
        self.by_turn = [[entry for entry in entries if entry.handler != handler] for entries in self.by_turn]
        self.in_use = any(self.by_turn)


def plan_call(
    event: Any, counter: str | None, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Registration:
    """Work out how to call a handler on an event that `counter` counts. Raises ValueError if no call fits."""
    if not callable(handler):
        raise TypeError(f"a handler must be callable, not {handler!r}")
    name = name_of(event)
    event_filter = getattr(event, "filter", None)
    period = 0
    if isinstance(event_filter, Every) and counter == "iteration":
        period = event_filter.period
        event_filter = None

    positional = (Exception(), *args) if name == "EXCEPTION_RAISED" else args
    possible_details: list[dict[str, int]] = [{}]
    if name == "TERMINATE_SINGLE_EPOCH":
        possible_details.insert(0, {"iter_counter": 0})
    for details in possible_details:
        for engine in ((None,), ()):
            if accepts(handler, *engine, *positional, **kwargs | details):
                return Registration(
                    handler,
                    args,
                    kwargs,
                    takes_engine=bool(engine),
                    takes_details=bool(details),
                    has_arguments=bool(positional or kwargs or details),
                    filter=event_filter,
                    iteration_period=period,
                )
    raise ValueError(
        f"{handler!r} cannot handle {name}: with or without the engine first, "
        f"it does not take the arguments {positional} and the keywords {list(kwargs)}"
    )
