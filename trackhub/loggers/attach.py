"""Joining a log handler to an engine's events."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from trackhub.bindings.base import Binding, Callback
from trackhub.bindings.discovery import bind
from trackhub.engine.events import RemovableEventHandle, accepts, members_of, name_of

if TYPE_CHECKING:
    from trackhub.loggers.base import BaseLogger


class _Subscriptions(RemovableEventHandle):
    def __init__(self, event_name: Any, log_handler: Callable[..., object], engine: Any) -> None:
        super().__init__(event_name, log_handler, engine)
        self.endings = ExitStack()

    def remove(self) -> None:
        self.endings.close()


def attach(
    logger: BaseLogger,
    engine: Any,
    log_handler: Callable[..., object],
    event_name: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> RemovableEventHandle:
    if not callable(log_handler) or not accepts(log_handler, engine, logger, event_name, *args, **kwargs):
        raise ValueError(f"a log handler must take (engine, logger, event_name), which {log_handler!r} does not")
    binding, session, events = bind(engine), logger._session, members_of(event_name)
    engine = binding.engine
    for event in events:
        _check_offered(binding, event)

    def callback_for(event: Any) -> Callback:
        call = partial(log_handler, engine, logger, event, *args, **kwargs)

        def callback() -> None:
            if session and session.is_open:
                call()

        return callback

    handle = _Subscriptions(event_name, log_handler, engine)
    for event in events:
        handle.endings.callback(binding.subscribe(event, callback_for(event)))
    if session:
        session.on_close.callback(handle.remove)
        session.engines[handle] = binding
        handle.endings.callback(session.engines.pop, handle, None)
    return handle


def _check_offered(binding: Binding, event: Any) -> None:
    if not (isinstance(name_of(event), str) and binding.offers(event)):
        offered = ", ".join(name_of(other) for other in binding.events if binding.offers(other))
        more = " and others, and takes custom ones by register_events" * hasattr(binding.engine, "register_events")
        raise RuntimeError(f"cannot attach to {event!r}: it is not an event of this engine, which has {offered}{more}")
