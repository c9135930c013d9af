"""Joining a log handler to an engine's events."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trackhub.bindings.discovery import bind
from trackhub.engine.events import RemovableEventHandle, accepts, members_of

if TYPE_CHECKING:
    from trackhub.loggers.base import BaseLogger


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
    bound, session = bind(engine), logger._session

    def observe(event: Any) -> None:
        if session and session.is_open:
            log_handler(engine, logger, event, *args, **kwargs)

    handle = RemovableEventHandle(event_name, observe, bound)
    try:
        for event in members_of(event_name):
            bound.add_event_observer(event, observe, event)
    except ValueError as error:
        handle.remove()
        raise RuntimeError(f"cannot attach to {event_name!r}: {error}") from None
    if session:
        session.on_close.callback(handle.remove)
        session.engines.add(bound)
    return handle
