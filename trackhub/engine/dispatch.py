"""Keeping an engine's handlers, and calling them."""

from collections.abc import Callable
from typing import Any, TypeVar

from trackhub.engine.events import EventEnum, Events, RemovableEventHandle, members_of, name_of
from trackhub.engine.extensions import DispatchHook
from trackhub.engine.handlers import EventHandlers, Handler, Registration, Turn, plan_call
from trackhub.engine.ignite_compat import IgniteCompatible
from trackhub.engine.state import State

HandlerT = TypeVar("HandlerT", bound=Handler)


class Dispatcher(IgniteCompatible):
    """The half of `Engine` that knows events and handlers, and nothing of the loop."""

    def __init__(self) -> None:
        self.state = State()
        """The counters, the current batch and output, and the metrics."""
        self.last_event_name: Any = None
        """The event that is firing, or that fired last."""
        self._events: dict[str, EventHandlers] = {}
        self._own_counters: dict[Any, str] = {}  # Kept here too, since users may replace `state` with a new one.
        self._dispatch_hooks: list[DispatchHook] = []
        self.register_events(*Events)

    def register_events(self, *event_names: str | EventEnum, event_to_attr: dict[Any, str] | None = None) -> None:
        """Allow more events on this engine.

        `event_to_attr` names the state attribute that counts each. It starts at 0, and the caller advances it.
        """
        if not isinstance(event_to_attr, dict | None):
            raise ValueError(f"event_to_attr must be a dict of event to attribute name, not {event_to_attr!r}")
        for event in event_names:
            name = name_of(event)
            is_enum_member = isinstance(name, str) and hasattr(event, "filter")
            if not (isinstance(event, str) or is_enum_member):
                raise TypeError(f"an event must be a string or a member of an EventEnum, not {event!r}")
            self._events.setdefault(name, EventHandlers(event))
            if event_to_attr and event in event_to_attr:
                self._own_counters[name] = event_to_attr[event]
        self._give_counters_to_state()

    def has_registered_events(self, event: Any) -> bool:
        """Return whether this engine knows the event."""
        return name_of(event) in self._events

    def add_event_handler(self, event_name: Any, handler: Handler, *args: Any, **kwargs: Any) -> RemovableEventHandle:
        """Call `handler(engine, *args, **kwargs)` on an event or a union; the handler may leave out `engine`.

        Handlers run in the order that they were added. Raises ValueError if the signature does not fit.
        """
        return self._add(event_name, handler, args, kwargs, Turn.HANDLER)

    def add_event_observer(self, event_name: Any, handler: Handler, *args: Any, **kwargs: Any) -> RemovableEventHandle:
        """Like `add_event_handler`, but it runs after all of the event's ordinary handlers, whenever those are added.

        An observer of EXCEPTION_RAISED sees the exception without swallowing it.
        """
        return self._add(event_name, handler, args, kwargs, Turn.OBSERVER)

    def _add_final_observer(self, event_name: Any, handler: Handler, *args: Any, **kwargs: Any) -> RemovableEventHandle:
        """Like `add_event_observer`, but it runs after the observers too: the place for a save that follows logging."""
        return self._add(event_name, handler, args, kwargs, Turn.FINAL_OBSERVER)

    def _add_dispatch_hook(self, hook: DispatchHook) -> None:
        """Call `hook.before(engine, event)` and `hook.after(engine, event)` around each event that has handlers."""
        self._dispatch_hooks.append(hook)

    def on(self, event_name: Any, *args: Any, **kwargs: Any) -> Callable[[HandlerT], HandlerT]:
        """`add_event_handler` as a decorator."""

        def add(handler: HandlerT) -> HandlerT:
            self.add_event_handler(event_name, handler, *args, **kwargs)
            return handler

        return add

    def _handlers_of(self, event: Any) -> EventHandlers:
        """Return a live view of an event's handlers: `in_use` says whether it has any, and `functions()` lists them."""
        try:
            return self._events[getattr(event, "_name_", event)]
        except (KeyError, TypeError):
            raise ValueError(f"{event!r} is not an event of this engine; add it with register_events") from None

    def has_event_handler(self, handler: Handler, event_name: Any = None) -> bool:
        """Return whether the handler is on this event, whatever its filter; with no event, on any."""
        names = self._events if event_name is None else map(name_of, members_of(event_name))
        return any(handler in self._events[name].functions() for name in names if name in self._events)

    def remove_event_handler(self, handler: Handler, event_name: Any) -> None:
        """Take the handler off this event, however often it was added. Raises ValueError if it is not on it."""
        events = [self._handlers_of(event) for event in members_of(event_name)]
        if not any(handler in handlers.functions() for handlers in events):
            raise ValueError(f"{handler!r} is not a handler of {event_name}")
        for handlers in events:
            handlers.remove(handler)

    def fire_event(self, event_name: Any) -> None:
        """Run the handlers of a registered event."""
        handlers = self._handlers_of(event_name)
        if handlers.in_use:
            self._fire(handlers)
        else:
            self.last_event_name = handlers.event

    def _give_counters_to_state(self) -> None:
        if isinstance(self.state, State):
            self.state._add_counters(self._own_counters)

    def _add(
        self, event_name: Any, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any], turn: Turn
    ) -> RemovableEventHandle:
        counters = State.event_to_attr | self._own_counters
        # Every member of a union is checked before the handler is added to any.
        planned = [
            (self._handlers_of(event), plan_call(event, counters.get(name_of(event)), handler, args, kwargs))
            for event in members_of(event_name)
        ]
        for handlers, entry in planned:
            handlers.add(entry, turn)
        return RemovableEventHandle(event_name, handler, self)

    def _fire(
        self,
        handlers: EventHandlers,
        leading: tuple[Any, ...] = (),
        details: dict[str, Any] | None = None,
        by_turn: list[list[Registration]] | None = None,
    ) -> None:
        """Call an event's handlers, with `leading` before their own arguments and `details` for those that take it.

        Given `by_turn`, only those are called.
        """
        # This runs several times in each iteration, so the common cases make no call but the handler's.
        event = self.last_event_name = handlers.event
        if self._dispatch_hooks:
            for hook in self._dispatch_hooks:
                hook.before(self, event)
        for entries in by_turn or handlers.by_turn:
            if not entries:
                continue
            for entry in entries:
                if entry.iteration_period and self.state.iteration % entry.iteration_period:
                    continue
                if entry.filter is not None and not entry.filter(self, self.state.get_event_attrib_value(event)):
                    continue
                handlers.current = entry
                if entry.has_arguments:
                    engine = (self,) if entry.takes_engine else ()
                    kwargs = entry.kwargs | details if details and entry.takes_details else entry.kwargs
                    entry.handler(*engine, *leading, *entry.args, **kwargs)
                elif entry.takes_engine:
                    entry.handler(self)
                else:
                    entry.handler()
        handlers.current = None
        if self._dispatch_hooks:
            for hook in reversed(self._dispatch_hooks):
                hook.after(self, event)
