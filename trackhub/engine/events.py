"""Events, their filters and unions, and the handle that takes a handler off again."""

import inspect
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from numbers import Integral
from types import DynamicClassAttribute
from typing import Any, Protocol, Self

EventFilter = Callable[[Any, int], bool]


def accepts(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Return whether the function's signature allows this call."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-ins publish no signature.
        return True
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def name_of(event: Any) -> Any:
    """Return an event's name, by which a filtered event, a string and another library's event all find the same one."""
    return getattr(event, "_name_", event)


def members_of(event: Any) -> list[Any]:
    """Return the events of a union, or the single event."""
    return list(event) if isinstance(event, Iterable) and not isinstance(event, str) else [event]


@dataclass(frozen=True)
class Every:
    """The filter of `every=` alone, which the engine applies without calling it."""

    period: int

    def __call__(self, engine: Any, count: int) -> bool:
        return count % self.period == 0


@dataclass(frozen=True)
class Once:
    """The filter of `once=`."""

    counts: frozenset[int]

    def __call__(self, engine: Any, count: int) -> bool:
        return count in self.counts


@dataclass(frozen=True)
class Between:
    """The filter of `after=` and `before=`. Both ends are left out, and the period starts at the first count inside."""

    after: int
    before: float
    period: int

    def __call__(self, engine: Any, count: int) -> bool:
        return self.after < count < self.before and (count - self.after - 1) % self.period == 0


def _check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def _make_filter(
    event_filter: EventFilter | None, every: int | None, once: Any, before: int | None, after: int | None
) -> EventFilter | None:
    """Check the arguments of a call to an event, and return their filter: None if it would let everything through."""
    is_bounded = before is not None or after is not None
    kinds_given = [event_filter is not None, once is not None, every is not None or is_bounded]
    if kinds_given.count(True) != 1:
        raise ValueError("give exactly one kind of filter: event_filter, once, or any of every, before and after")
    for name, value, least in (("every", every, 1), ("before", before, 0), ("after", after, 0)):
        if value is not None:
            _check_count(name, value, least)

    if event_filter is not None:
        if not callable(event_filter):
            raise TypeError(f"event_filter must be callable, not {event_filter!r}; did you mean every= or once=?")
        if not accepts(event_filter, None, 0):
            raise ValueError(f"event_filter must take (engine, count), which {event_filter!r} does not")
        return event_filter
    if once is not None:
        is_list = isinstance(once, Sequence) and not isinstance(once, str) and len(once) > 0
        counts = once if is_list else [once]
        for count in counts:
            _check_count("once", count, 1)
        return Once(frozenset(counts))
    if is_bounded:
        return Between(after or 0, math.inf if before is None else before, every or 1)
    if every is not None and every > 1:
        return Every(int(every))
    return None


class CallableEventWithFilter:
    """An event. Calling it gives the same event with a filter: `Events.ITERATION_COMPLETED(every=10)`."""

    _name_: str
    _value_: str

    def __init__(self, value: str, event_filter: EventFilter | None = None, name: str | None = None) -> None:
        self.filter = event_filter
        """The function of `(engine, count)` that says when the event fires; None for always."""
        if not isinstance(self, Enum):
            self._value_ = value
            self._name_ = value if name is None else name

    @DynamicClassAttribute
    def name(self) -> str:
        """The name by which the event is matched, such as "EPOCH_COMPLETED"."""
        return self._name_

    @DynamicClassAttribute
    def value(self) -> str:
        """The value that its `EventEnum` gives it."""
        return self._value_

    def __call__(
        self,
        event_filter: EventFilter | None = None,
        every: int | None = None,
        once: int | Sequence[int] | None = None,
        before: int | None = None,
        after: int | None = None,
    ) -> "CallableEventWithFilter":
        """Filter on the event's counter: by `event_filter(engine, count)`, by `once`, or by any of the other three."""
        event_filter = _make_filter(event_filter, every, once, before, after)
        return CallableEventWithFilter(self._value_, event_filter, self._name_)

    def __or__(self, other: "CallableEventWithFilter | EventsList") -> "EventsList":
        return EventsList() | self | other

    def __eq__(self, other: object) -> bool:
        name = name_of(other)
        return self._name_ == name if isinstance(name, str) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._name_)

    def __repr__(self) -> str:
        if self.filter is None:
            return f"Events.{self._name_}"
        return f"Events.{self._name_}(filter={self.filter!r})"


class EventEnum(CallableEventWithFilter, Enum):
    """The base of a set of events. Subclass it, and pass the members to `Engine.register_events`."""

    def __new__(cls, value: str) -> Self:
        member = object.__new__(cls)
        member._value_ = value
        return member


class Events(EventEnum):
    """What every engine fires."""

    EPOCH_STARTED = "epoch_started"
    """An epoch begins. It also fires when a run resumes inside one."""
    EPOCH_COMPLETED = "epoch_completed"
    """An epoch has ended."""
    STARTED = "started"
    """A run begins, before its first epoch."""
    COMPLETED = "completed"
    """A run has ended without an exception."""
    ITERATION_STARTED = "iteration_started"
    """The batch is in `state.batch`, and the engine's function is about to be called."""
    ITERATION_COMPLETED = "iteration_completed"
    """The function has returned, and its result is in `state.output`."""
    EXCEPTION_RAISED = "exception_raised"
    """The run has raised. A handler gets the exception and swallows it; an observer only sees it."""
    GET_BATCH_STARTED = "get_batch_started"
    """A batch is about to be fetched. Its iteration is not yet counted."""
    GET_BATCH_COMPLETED = "get_batch_completed"
    """A batch has been fetched. Its iteration is not yet counted."""
    DATALOADER_STOP_ITERATION = "dataloader_stop_iteration"
    """The data has run out, and is about to start again."""
    TERMINATE = "terminate"
    """The run ends early: after `terminate`, or when `max_iters` is reached inside an epoch."""
    TERMINATE_SINGLE_EPOCH = "terminate_single_epoch"
    """The epoch ends early, after `terminate_epoch`. A handler may take the keyword `iter_counter`."""
    INTERRUPT = "interrupt"
    """The run pauses, after `interrupt`."""


class EventsList:
    """A union of events, made with `|`. A handler added to it is added to each."""

    def __init__(self) -> None:
        self._events: tuple[CallableEventWithFilter, ...] = ()

    def __or__(self, other: "CallableEventWithFilter | EventsList") -> "EventsList":
        if not isinstance(other, CallableEventWithFilter | EventsList):
            raise TypeError(f"only events can be joined with |, not {other!r}")
        union = EventsList()
        union._events = (*self._events, *members_of(other))
        return union

    def __getitem__(self, index: int) -> CallableEventWithFilter:
        return self._events[index]

    def __iter__(self) -> Iterator[CallableEventWithFilter]:
        return iter(self._events)

    def __len__(self) -> int:
        return len(self._events)

    def __repr__(self) -> str:
        return " | ".join(map(repr, self._events))


class _HasHandlers(Protocol):
    """What a handle needs of its engine."""

    def has_event_handler(self, handler: Callable[..., Any], event_name: Any = None) -> bool: ...

    def remove_event_handler(self, handler: Callable[..., Any], event_name: Any) -> None: ...


class RemovableEventHandle:
    """Takes a handler off its events, on `remove` or at the end of a `with` block. It holds the engine weakly."""

    def __init__(self, event_name: Any, handler: Callable[..., Any], engine: _HasHandlers) -> None:
        self.event_name = event_name
        """The event, or the union, that the handler is on."""
        self.engine = weakref.ref(engine)
        """A weak reference to the engine."""
        self._handler = handler

    def remove(self) -> None:
        """Take the handler off. Removing twice is harmless."""
        engine = self.engine()
        for event in members_of(self.event_name):
            if engine is not None and engine.has_event_handler(self._handler, event):
                engine.remove_event_handler(self._handler, event)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
