"""The event engine: events, state and the loop. It needs no torch."""

import importlib
from typing import Any

from trackhub.engine.engine import Engine
from trackhub.engine.events import CallableEventWithFilter, EventEnum, Events, EventsList, RemovableEventHandle
from trackhub.engine.state import State

__all__ = ["CallableEventWithFilter", "Engine", "EventEnum", "Events", "EventsList", "RemovableEventHandle", "State"]


def __getattr__(name: str) -> Any:
    """Offer what `ignite.engine` has besides, which needs torch, only to those who ask for it."""
    if name in ("DeterministicEngine", "create_supervised_evaluator", "create_supervised_trainer"):
        return getattr(importlib.import_module("trackhub"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
