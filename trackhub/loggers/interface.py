"""`BaseLogger` as pytorch-ignite has it: an interface for a logger whose own handlers call its tracker."""

from abc import ABCMeta
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from trackhub.engine.events import RemovableEventHandle
from trackhub.loggers.handlers.attach import attach
from trackhub.loggers.handlers.output import OptimizerParamsHandler, OutputHandler


class LoggerInterface(metaclass=ABCMeta):  # noqa: B024
    """Attaches handlers, and keeps no state. So a subclass may use any attribute, and need not call `__init__`."""

    def attach(
        self, engine: Any, log_handler: Callable[..., object], event_name: Any, *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Call `log_handler(engine, logger, event_name, ...)` on an event, after the event's ordinary handlers."""
        return attach(self, None, ExitStack(), engine, log_handler, event_name, args, kwargs, records=False)

    def attach_output_handler(self, engine: Any, event_name: Any, *args: Any, **kwargs: Any) -> RemovableEventHandle:
        """Attach an `OutputHandler` made of the remaining arguments."""
        return self.attach(engine, self._create_output_handler(*args, **kwargs), event_name)

    def attach_opt_params_handler(
        self, engine: Any, event_name: Any, *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Attach an `OptimizerParamsHandler` made of the remaining arguments."""
        return self.attach(engine, self._create_opt_params_handler(*args, **kwargs), event_name)

    def _create_output_handler(self, *args: Any, **kwargs: Any) -> Callable[..., object]:
        return OutputHandler(*args, **kwargs)

    def _create_opt_params_handler(self, *args: Any, **kwargs: Any) -> Callable[..., object]:
        return OptimizerParamsHandler(*args, **kwargs)

    def close(self) -> None:  # noqa: B027
        """Let go of the tracker."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()


def keep_interface_only(subclass: type, recording_base: Any) -> None:
    """If a subclass of `BaseLogger` makes its own handlers, as one written for ignite does, take the recording away.

    Its `run_dir`, `_session` or `log_metrics` then mean what its author meant, also through `__getattr__`.
    """
    heirs = [each for each in subclass.__mro__ if recording_base in each.__bases__]
    is_ours = any(each.__module__.startswith("trackhub.") for each in heirs)
    if is_ours or getattr(subclass, "_create_output_handler", None) is LoggerInterface._create_output_handler:
        return
    for heir in heirs:
        heir.__bases__ = tuple(LoggerInterface if base is recording_base else base for base in heir.__bases__)
        recording_base.register(heir)
