"""A progress bar that redraws by the clock and never waits for the device."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from time import monotonic
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from trackhub.device import ReadQueue
from trackhub.distributed import get_rank
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events, name_of
from trackhub.engine.state import State
from trackhub.support.notices import WarnOnce

BAR_FORMAT = "{desc}[{n_fmt}/{total_fmt}] {percentage:3.0f}%|{bar}{postfix} [{elapsed}<{remaining}, {rate_fmt}]"
ORDER = ["STARTED", "EPOCH_STARTED", "ITERATION_STARTED", "ITERATION_COMPLETED", "EPOCH_COMPLETED", "COMPLETED"]
LONGEST_VECTOR = 8


class ProgressBar:
    """A tqdm bar, on rank 0 only. Keyword arguments go to tqdm; values on a device show one redraw late."""

    def __init__(self, persist: bool = False, bar_format: str | None = BAR_FORMAT, **tqdm_kwargs: Any) -> None:
        self.persist = persist
        self.bar_format = bar_format
        self.tqdm_kwargs = tqdm_kwargs
        self.pbar: Any = None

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
        if getattr(closing_event_name, "filter", None) is not None:
            raise ValueError("closing_event_name cannot have a filter")
        names = name_of(event_name), name_of(closing_event_name)
        if names[0] in ORDER and names[1] in ORDER and ORDER.index(names[0]) >= ORDER.index(names[1]):
            raise ValueError(f"the bar would close on {names[1]} before it advances on {names[0]}")
        values = _Values(metric_names, output_transform, state_attributes)
        whole_run = closing_event_name != Events.EPOCH_COMPLETED
        display = _Display(self, values, event_name in (Events.EPOCH_STARTED, Events.EPOCH_COMPLETED), whole_run)
        engine.add_event_observer(event_name, display.advance)
        engine.add_event_observer(Events.STARTED if whole_run else Events.EPOCH_STARTED, display.open)
        engine.add_event_handler(closing_event_name, display.close)
        engine.add_event_handler(Events.TERMINATE | Events.COMPLETED, display.close)
        engine.add_event_observer(Events.EXCEPTION_RAISED, display.abandon)


class _Display:
    """The bar of one engine."""

    def __init__(self, owner: ProgressBar, values: "_Values", counts_epochs: bool, whole_run: bool) -> None:
        self._owner, self._values, self._counts_epochs, self._whole_run = owner, values, counts_epochs, whole_run
        self._interval = owner.tqdm_kwargs.get("mininterval", 0.1)
        self._bar: Any = None
        self._origin = self._epoch = 0
        self._due = 0.0

    def open(self, engine: Engine) -> None:
        self.abandon()
        if get_rank() != 0:
            return
        state, owner = engine.state, self._owner
        length = state.epoch_length
        self._origin, self._epoch, self._due = 0, state.epoch, 0.0
        if not self._whole_run:
            self._origin = min(state.iteration, (state.epoch - 1) * length) if length else state.iteration
        options: dict[str, Any] = {"total": self._total(state), "leave": owner.persist, "bar_format": owner.bar_format}
        options |= {"unit": "epoch" if self._counts_epochs else "it", **owner.tqdm_kwargs}
        options |= {"desc": f"{self._label(state)}: ", "initial": self._position(state)}
        options |= {"mininterval": 0, "miniters": 0}  # `advance` keeps the clock, before any value is read.
        self._bar = owner.pbar = tqdm(**options)

    def advance(self, engine: Engine) -> None:
        self._epoch = engine.state.epoch
        if self._bar is not None and (now := monotonic()) >= self._due:
            self._due = now + self._interval
            self._draw(engine.state, final=False)

    def close(self, engine: Engine) -> None:
        if self._bar is not None and self._owner.persist and self._due:
            self._draw(engine.state, final=True)
        self.abandon()

    def abandon(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = self._owner.pbar = None

    def _draw(self, state: State, final: bool) -> None:
        self._bar.set_postfix(self._values.read(state, final), refresh=False)
        self._bar.update(self._position(state) - self._bar.n)

    def _label(self, state: State) -> str:
        given, epochs = self._owner.tqdm_kwargs.get("desc"), _count_epochs(state)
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
        return state.max_iters or (state.max_epochs or 0) * (state.epoch_length or 0) or None


class _Values:
    """The numbers beside a bar."""

    def __init__(self, metric_names: Any, output_transform: Callable[[Any], Any] | None, attributes: Any) -> None:
        self._metric_names, self._output_transform, self._attributes = metric_names, output_transform, attributes
        self._warn = WarnOnce()
        self._reads: ReadQueue[list[str]] = ReadQueue()
        self._arrived: dict[str, list[float]] = {}

    def read(self, state: State, final: bool) -> dict[str, Any]:
        values = dict(_flatten(self._select(state)))
        on_device = {name: value for name, value in values.items() if isinstance(value, Tensor) and not value.is_cpu}
        self._receive(final)
        if on_device and not self._reads:
            self._reads.put(list(on_device), list(on_device.values()))
            self._receive(final)
        shown: dict[str, Any] = {}
        for name, value in values.items():
            if isinstance(value, Tensor):
                numbers = self._arrived.get(name, []) if name in on_device else value.reshape(-1).tolist()
                shown |= {f"{name}_{i}" if len(numbers) > 1 else name: number for i, number in enumerate(numbers)}
            else:
                shown[name] = value
        return shown

    def _receive(self, wait: bool) -> None:
        for names, numbers in self._reads.take(wait=wait):
            self._arrived = dict(zip(names, numbers, strict=True))

    def _select(self, state: State) -> dict[str, Any]:
        values = {}
        for name in state.metrics if self._metric_names == "all" else self._metric_names or ():
            if name in state.metrics:
                values[name] = state.metrics[name]
            else:
                self._warn(f"the progress bar finds no metric {name!r} among {list(state.metrics)}", name)
        if self._output_transform is not None and state.output is not None:
            output = self._output_transform(state.output)
            values |= output if isinstance(output, Mapping) else {"output": output}
        return values | {name: getattr(state, name, None) for name in self._attributes or ()}


def _flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """What fits on a line: numbers, text and short vectors."""
    for key, value in values.items():
        if isinstance(value, list | tuple) and len(value) <= LONGEST_VECTOR:
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}_")
        elif isinstance(value, Number | str) or (isinstance(value, Tensor) and value.numel() <= LONGEST_VECTOR):
            yield f"{prefix}{key}", value


def _count_epochs(state: State) -> int | None:
    if state.max_iters is not None and state.epoch_length:
        return -(-state.max_iters // state.epoch_length)
    return state.max_epochs
