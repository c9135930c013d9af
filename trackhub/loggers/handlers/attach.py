"""Joining a log handler to an engine's events."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from trackhub.bindings.base import Binding, Callback
from trackhub.bindings.discovery import bind
from trackhub.distributed import RollCall, on_one_rank_alone
from trackhub.engine.events import RemovableEventHandle, accepts, members_of, name_of
from trackhub.loggers.handlers.output import StepFromEngine
from trackhub.session.session import Session


class _Subscriptions(RemovableEventHandle):
    """The handle of a log handler, which has a subscription for each of its events."""

    def __init__(self, event_name: Any, log_handler: Callable[..., object], engine: Any) -> None:
        super().__init__(event_name, log_handler, engine)
        self.endings = ExitStack()

    def remove(self) -> None:
        self.endings.close()


def attach(
    logger: object,
    session: Session | None,
    attachments: ExitStack,
    engine: Any,
    log_handler: Callable[..., object],
    event_name: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    records: bool = True,
) -> RemovableEventHandle:
    """Do the work of `BaseLogger.attach`. The handlers of a logger that `records` nothing itself run on any rank."""
    if not callable(log_handler) or not accepts(log_handler, engine, logger, event_name, *args, **kwargs):
        raise ValueError(f"a log handler must take (engine, logger, event_name), which {log_handler!r} does not")
    binding = bind(engine)
    events = members_of(event_name)
    engine = binding.engine
    for event in events:
        _check_offered(binding, event)

    every_rank = getattr(log_handler, "every_rank", False) is True
    roll_call = RollCall(f"the {type(log_handler).__name__} with the tag {getattr(log_handler, 'tag', None)!r}")

    def callback_for(event: Any) -> Callback:
        call = partial(log_handler, engine, logger, event, *args, **kwargs)
        if not records:
            return call

        def on_rank_0() -> None:
            if session and session.is_open and session.trainers.is_attached:
                token = on_one_rank_alone.set(True)
                try:
                    call()
                finally:
                    on_one_rank_alone.reset(token)

        def on_every_rank() -> None:
            is_attached = session is None or session.trainers.is_attached
            if is_attached and roll_call.all_came():
                call()

        return on_every_rank if every_rank else on_rank_0

    if session:
        steps = getattr(log_handler, "global_step_transform", None)
        is_named = isinstance(steps, StepFromEngine)
        session.trainers.watch(steps.binding if isinstance(steps, StepFromEngine) else binding, is_named=is_named)
    handle = _Subscriptions(event_name, log_handler, engine)
    for event in events:
        handle.endings.callback(binding.subscribe(event, callback_for(event)))
    attachments.callback(handle.remove)
    if session:
        session.trainers.engines[handle] = binding
        session.trainers.used.add(binding)
        handle.endings.callback(session.trainers.engines.pop, handle, None)
    return handle


def _check_offered(binding: Binding, event: Any) -> None:
    if not (isinstance(name_of(event), str) and binding.offers(event)):
        offered = ", ".join(name_of(other) for other in binding.events if binding.offers(other))
        if hasattr(binding.engine, "register_events"):
            offered += " and others, and takes custom ones by register_events"
        raise RuntimeError(f"cannot attach to {event!r}: it is not an event of this engine, which has {offered}")
