"""Keeping an engine's handlers, and calling them."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from trackhub.engine.events import (
    EventEnum,
    EventFilter,
    Events,
    Every,
    RemovableEventHandle,
    accepts,
    members_of,
    name_of,
)
from trackhub.engine.state import State

Handler = Callable[..., Any]
HandlerT = TypeVar("HandlerT", bound=Handler)
_IGNITE_TYPE_CHECKS = ("ignite.handlers.early_stopping", "ignite.handlers.logger_utils")


@dataclass(slots=True)
class Registration:
    """A handler on one event, with all that can be worked out before the event fires."""

    handler: Handler
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    takes_engine: bool
    takes_details: bool
    filter: EventFilter | None
    iteration_period: int  # Stands in for the commonest filter; 0 otherwise.


class Slot:
    """One event's handlers. The loop holds on to it, so that an event with none costs one attribute read."""

    __slots__ = ("event", "handlers", "in_use", "observers")

    def __init__(self, event: Any) -> None:
        self.event = event
        self.handlers: list[Registration] = []
        self.observers: list[Registration] = []
        self.in_use = False

    def holds(self, handler: Handler) -> bool:
        return any(entry.handler == handler for entry in self.handlers + self.observers)

    def drop(self, handler: Handler) -> None:
        # New lists, since the old ones may be in the middle of firing.
        self.handlers = [entry for entry in self.handlers if entry.handler != handler]
        self.observers = [entry for entry in self.observers if entry.handler != handler]
        self.in_use = bool(self.handlers or self.observers)


def _register(event: Any, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Registration:
    if not callable(handler):
        raise TypeError(f"a handler must be callable, not {handler!r}")
    name = name_of(event)
    positional = (Exception(), *args) if name == "EXCEPTION_RAISED" else args
    offers: list[dict[str, int]] = [{"iter_counter": 0}, {}] if name == "TERMINATE_SINGLE_EPOCH" else [{}]
    event_filter, period = getattr(event, "filter", None), 0
    if isinstance(event_filter, Every) and State.event_to_attr.get(name) == "iteration":
        period, event_filter = event_filter.period, None
    for details in offers:
        for engine in ((None,), ()):
            if accepts(handler, *engine, *positional, **kwargs | details):
                return Registration(handler, args, kwargs, bool(engine), bool(details), event_filter, period)
    raise ValueError(
        f"{handler!r} cannot handle {name}: with or without the engine first, "
        f"it does not take the arguments {positional} and the keywords {list(kwargs)}"
    )


class Dispatcher:
    """The half of `Engine` that knows events and handlers, and nothing of the loop."""

    def __init__(self) -> None:
        self.state = State()
        self.last_event_name: Any = None
        # ignite's own handlers look events up under this attribute's name.
        self._allowed_events: dict[str, Slot] = {}
        self.register_events(*Events)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Two modules of ignite refuse any class but its own, yet need nothing that this one lacks.

        `isinstance` falls back on this attribute. Every other caller is told the true class.
        """
        if sys._getframe(1).f_globals.get("__name__") in _IGNITE_TYPE_CHECKS:
            theirs: type = sys.modules["ignite.engine"].Engine
            return theirs
        return type(self)

    def register_events(self, *event_names: str | EventEnum, event_to_attr: dict[Any, str] | None = None) -> None:
        """Allow more events. `event_to_attr` names the state attribute that counts each; the caller advances it."""
        if not isinstance(event_to_attr, dict | None):
            raise ValueError(f"event_to_attr must be a dict of event to attribute name, not {event_to_attr!r}")
        for event in event_names:
            name = name_of(event)
            if not isinstance(event, str) and not (isinstance(name, str) and hasattr(event, "filter")):
                raise TypeError(f"an event must be a string or a member of an EventEnum, not {event!r}")
            self._allowed_events.setdefault(name, Slot(event))
            if event_to_attr and event in event_to_attr:
                State.event_to_attr[name] = event_to_attr[event]
        self.state._add_missing_counters()

    def has_registered_events(self, event: Any) -> bool:
        return name_of(event) in self._allowed_events

    def add_event_handler(self, event_name: Any, handler: Handler, *args: Any, **kwargs: Any) -> RemovableEventHandle:
        """Call `handler(engine, *args, **kwargs)` on an event or a union; the handler may leave out `engine`.

        Handlers run in the order that they were added. Raises ValueError if the signature does not fit.
        """
        return self._add(event_name, handler, args, kwargs, observer=False)

    def add_event_observer(self, event_name: Any, handler: Handler, *args: Any, **kwargs: Any) -> RemovableEventHandle:
        """Like `add_event_handler`, but it runs after all of the event's ordinary handlers, whenever those are added.

        An observer of EXCEPTION_RAISED sees the exception without swallowing it.
        """
        return self._add(event_name, handler, args, kwargs, observer=True)

    def on(self, event_name: Any, *args: Any, **kwargs: Any) -> Callable[[HandlerT], HandlerT]:
        """`add_event_handler` as a decorator."""

        def add(handler: HandlerT) -> HandlerT:
            self.add_event_handler(event_name, handler, *args, **kwargs)
            return handler

        return add

    def has_event_handler(self, handler: Handler, event_name: Any = None) -> bool:
        """Whether the handler is on this event, whatever its filter; with no event, on any."""
        names = self._allowed_events if event_name is None else map(name_of, members_of(event_name))
        return any(name in self._allowed_events and self._allowed_events[name].holds(handler) for name in names)

    def remove_event_handler(self, handler: Handler, event_name: Any) -> None:
        """Take the handler off this event, however often it was added. Raises ValueError if it is not on it."""
        slots = [self._slot(event) for event in members_of(event_name)]
        if not any(slot.holds(handler) for slot in slots):
            raise ValueError(f"{handler!r} is not a handler of {event_name}")
        for slot in slots:
            slot.drop(handler)

    def fire_event(self, event_name: Any) -> None:
        """Run the handlers of a registered event."""
        slot = self._slot(event_name)
        if slot.in_use:
            self._fire(slot)
        else:
            self.last_event_name = slot.event

    def _slot(self, event: Any) -> Slot:
        try:
            return self._allowed_events[getattr(event, "_name_", event)]
        except (KeyError, TypeError):
            raise ValueError(f"{event!r} is not an event of this engine; add it with register_events") from None

    def _add(
        self, event_name: Any, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any], observer: bool
    ) -> RemovableEventHandle:
        checked = [(self._slot(event), _register(event, handler, args, kwargs)) for event in members_of(event_name)]
        for slot, entry in checked:
            (slot.observers if observer else slot.handlers).append(entry)
            slot.in_use = True
        return RemovableEventHandle(event_name, handler, self)

    def _fire(self, slot: Slot, leading: tuple[Any, ...] = (), details: dict[str, Any] | None = None) -> None:
        self.last_event_name = slot.event
        for entries in (slot.handlers, slot.observers):
            for entry in entries:
                if entry.iteration_period and self.state.iteration % entry.iteration_period:
                    continue
                if entry.filter is not None and not entry.filter(self, self.state.get_event_attrib_value(slot.event)):
                    continue
                if leading or entry.args or entry.kwargs or entry.takes_details:
                    engine = (self,) if entry.takes_engine else ()
                    kwargs = entry.kwargs | details if details and entry.takes_details else entry.kwargs
                    entry.handler(*engine, *leading, *entry.args, **kwargs)
                elif entry.takes_engine:
                    entry.handler(self)
                else:
                    entry.handler()
