"""A progress bar that redraws by the clock and never waits for the device."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from time import monotonic
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from trackhub.device import ReadQueue
from trackhub.distributed import get_rank, held_here, is_dtensor, is_split
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events, name_of
from trackhub.engine.state import State
from trackhub.support.arguments import refuse_text
from trackhub.support.notices import WarnOnce

BAR_FORMAT = "{desc}[{n_fmt}/{total_fmt}] {percentage:3.0f}%|{bar}{postfix} [{elapsed}<{remaining}, {rate_fmt}]"
EVENT_ORDER = ["STARTED", "EPOCH_STARTED", "ITERATION_STARTED", "ITERATION_COMPLETED", "EPOCH_COMPLETED", "COMPLETED"]
LONGEST_VECTOR = 8
SECONDS_BETWEEN_REDRAWS = 0.1


class ProgressBar:
    """A tqdm bar, on rank 0 only. Keyword arguments go to tqdm; values on a device show one redraw late."""

    def __init__(self, persist: bool = False, bar_format: str | None = BAR_FORMAT, **tqdm_kwargs: Any) -> None:
        refuse_text(mininterval=tqdm_kwargs.get("mininterval"))
        self.persist = persist
        self.bar_format = bar_format
        self.tqdm_kwargs = tqdm_kwargs
        self.pbar: Any = None
        """The tqdm bar that is open, if any."""

    def log_message(self, message: str) -> None:
        """Print a line above the bar."""
        if get_rank() == 0:
            tqdm.write(message, file=self.tqdm_kwargs.get("file"))

    def attach(
        self,
        engine: Engine,
        metric_names: str | list[str] | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        event_name: Any = Events.ITERATION_COMPLETED,
        closing_event_name: Any = Events.EPOCH_COMPLETED,
        state_attributes: list[str] | None = None,
    ) -> None:
        """Advance on `event_name`, counting epochs or iterations, and start a new bar after `closing_event_name`."""
        if not (metric_names is None or metric_names == "all" or isinstance(metric_names, list | tuple)):
            raise TypeError(f"metric_names must be a list of names or 'all', not {metric_names!r}")
        if not (output_transform is None or callable(output_transform)):
            raise TypeError(f"output_transform must be callable, not {type(output_transform).__name__}")
        if isinstance(state_attributes, str):
            raise TypeError(f"state_attributes is a list of names: write [{state_attributes!r}]")
        if getattr(closing_event_name, "filter", None) is not None:
            raise ValueError("closing_event_name cannot have a filter")
        _check_order(name_of(event_name), name_of(closing_event_name))
        values = _Values(metric_names, output_transform, state_attributes)
        counts_epochs = event_name in (Events.EPOCH_STARTED, Events.EPOCH_COMPLETED)
        whole_run = closing_event_name != Events.EPOCH_COMPLETED
        display = _Display(self, values, counts_epochs, whole_run)
        observe = getattr(engine, "add_event_observer", engine.add_event_handler)
        observe(event_name, display.advance)
        observe(Events.STARTED if whole_run else Events.EPOCH_STARTED, display.open)
        for closing in (closing_event_name, Events.TERMINATE, Events.COMPLETED):
            engine.add_event_handler(closing, display.close)
        if isinstance(engine, Engine):  # On ignite's, a handler would swallow the exception.
            observe(Events.EXCEPTION_RAISED, display.abandon)


def _check_order(advancing: Any, closing: Any) -> None:
    are_ordered_events = advancing in EVENT_ORDER and closing in EVENT_ORDER
    if are_ordered_events and EVENT_ORDER.index(advancing) >= EVENT_ORDER.index(closing):
        raise ValueError(f"the bar would close on {closing} before it advances on {advancing}")


class _Display:
    """The bar of one engine."""

    def __init__(self, owner: ProgressBar, values: "_Values", counts_epochs: bool, whole_run: bool) -> None:
        self._owner = owner
        self._values = values
        self._counts_epochs = counts_epochs
        self._whole_run = whole_run  # Otherwise each epoch has a bar of its own.
        self._interval = owner.tqdm_kwargs.get("mininterval", SECONDS_BETWEEN_REDRAWS)
        self._bar: Any = None
        self._origin = 0  # The iteration at the bar's left end.
        self._epoch = 0  # At the last advance.
        self._next_redraw = 0.0  # 0 until the bar has advanced.

    def open(self, engine: Engine) -> None:
        """Start a new bar."""
        self.abandon()
        if get_rank() != 0:
            return
        state = engine.state
        self._origin = 0 if self._whole_run else _start_of_epoch(state)
        self._epoch = state.epoch
        self._next_redraw = 0.0
        options: dict[str, Any] = {
            "total": self._total(state),
            "leave": self._owner.persist,
            "bar_format": self._owner.bar_format,
            "unit": "epoch" if self._counts_epochs else "it",
            "position": None if self._is_in_terminal() else 0,  # Stacking bars would fill a log with cursor moves.
            **self._owner.tqdm_kwargs,
            "desc": f"{self._label(state)}: ",
            "initial": self._position(state),
            # `advance` keeps the clock, before any value is read.
            "mininterval": 0,
            "miniters": 0,
        }
        self._bar = self._owner.pbar = tqdm(**options)

    def advance(self, engine: Engine) -> None:
        """Redraw the bar, if that is due."""
        self._epoch = engine.state.epoch
        if self._bar is None:
            return
        now = monotonic()
        if now >= self._next_redraw:
            self._next_redraw = now + self._interval
            self._draw(engine.state, final=False)

    def close(self, engine: Engine) -> None:
        """End the bar, with its last values if it stays on the screen."""
        if self._bar is not None and self._owner.persist and self._next_redraw:
            self._draw(engine.state, final=True)
        self.abandon()

    def abandon(self, *_: object) -> None:
        """End the bar as it is."""
        if self._bar is not None:
            self._bar.close()
            self._bar = self._owner.pbar = None

    def _is_in_terminal(self) -> bool:
        stream = self._owner.tqdm_kwargs.get("file") or sys.stderr
        return hasattr(stream, "isatty") and stream.isatty()

    def _draw(self, state: State, final: bool) -> None:
        self._bar.set_postfix(self._values.read(state, final), refresh=False)
        self._bar.update(self._position(state) - self._bar.n)

    def _label(self, state: State) -> str:
        given = self._owner.tqdm_kwargs.get("desc")
        epochs = _count_epochs(state)
        if self._whole_run or epochs == 1:
            return given or ("Epoch" if self._counts_epochs else "Iteration")
        return f"{given or 'Epoch'} [{state.epoch}/{epochs or '?'}]"

    def _position(self, state: State) -> int:
        return self._epoch if self._counts_epochs else state.iteration - self._origin

    def _total(self, state: State) -> int | None:
        if self._counts_epochs:
            return _count_epochs(state)
        if not self._whole_run:
            return state.epoch_length
        if state.max_iters:
            return state.max_iters
        if state.max_epochs and state.epoch_length:
            return state.max_epochs * state.epoch_length
        return None


class _Values:
    """The numbers beside a bar."""

    def __init__(self, metric_names: Any, output_transform: Callable[[Any], Any] | None, attributes: Any) -> None:
        self._metric_names = metric_names
        self._output_transform = output_transform
        self._attributes = attributes
        self._warn = WarnOnce()
        self._reads: ReadQueue[list[str]] = ReadQueue()
        self._arrived: dict[str, list[float]] = {}

    def read(self, state: State, final: bool) -> dict[str, Any]:
        """Return the values to show. Those on a device are from the last redraw, unless this is the final one."""
        values = dict(_showable_items(self._select(state)))
        on_device = {name: value for name, value in values.items() if isinstance(value, Tensor) and not value.is_cpu}
        self._receive(final)
        if on_device and not self._reads:
            self._reads.put(list(on_device), list(on_device.values()))
            self._receive(final)
        shown: dict[str, Any] = {}
        for name, value in values.items():
            if not isinstance(value, Tensor):
                shown[name] = value
                continue
            numbers = self._arrived.get(name, []) if name in on_device else value.reshape(-1).tolist()
            if len(numbers) == 1:
                shown[name] = numbers[0]
            else:
                shown |= {f"{name}_{index}": number for index, number in enumerate(numbers)}
        return shown

    def _receive(self, wait: bool) -> None:
        for names, numbers in self._reads.take(wait=wait):
            self._arrived = dict(zip(names, numbers, strict=True))

    def _select(self, state: State) -> dict[str, Any]:
        values = {}
        wanted = state.metrics if self._metric_names == "all" else self._metric_names
        for name in wanted or ():
            if name in state.metrics:
                values[name] = state.metrics[name]
            else:
                self._warn(f"the progress bar finds no metric {name!r} among {list(state.metrics)}", name)
        if self._output_transform is not None and state.output is not None:
            output = self._output_transform(state.output)
            values |= output if isinstance(output, Mapping) else {"output": output}
        return values | {name: getattr(state, name, None) for name in self._attributes or ()}


def _showable_items(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield what fits on a line: numbers, text and short vectors."""
    for key, value in values.items():
        if isinstance(value, list | tuple) and len(value) <= LONGEST_VECTOR:
            value = dict(enumerate(value))
        if is_dtensor(value):  # This rank's part would pass for the whole.
            value = None if is_split(value) else held_here(value)
        if isinstance(value, Mapping):
            yield from _showable_items(value, f"{prefix}{key}_")
        elif isinstance(value, Number | str) or (isinstance(value, Tensor) and value.numel() <= LONGEST_VECTOR):
            yield f"{prefix}{key}", value


def _start_of_epoch(state: State) -> int:
    """Return the iteration after which the present epoch began, also if the run has resumed inside it."""
    if not state.epoch_length:
        return state.iteration
    return min(state.iteration, (state.epoch - 1) * state.epoch_length)


def _count_epochs(state: State) -> int | None:
    if state.max_iters is not None and state.epoch_length:
        return math.ceil(state.max_iters / state.epoch_length)
    return state.max_epochs
