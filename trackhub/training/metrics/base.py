"""What a metric is, and how it follows an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from trackhub.distributed import gather_objects, get_rank, group_size
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.support.notices import warn
from trackhub.training.metrics.padding import Padding, padding_of

PER_RANK = "__metric_state_per_rank"  # As in ignite's checkpoints.


class NotComputableError(RuntimeError):
    """The metric has seen no example yet."""


_owners_of_keys: WeakKeyDictionary[Engine, dict[str, tuple[int, str]]] = WeakKeyDictionary()
"""For each engine, the id and name of the metric that each key of its `state.metrics` belongs to."""


class Usage(NamedTuple):
    """The events on which a metric is reset, takes in a batch, and publishes its value."""

    reset: Events
    update: Events
    publish: Events


USAGES = {
    "epoch_wise": Usage(Events.EPOCH_STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED),
    "batch_wise": Usage(Events.ITERATION_STARTED, Events.ITERATION_COMPLETED, Events.ITERATION_COMPLETED),
    "running_epoch_wise": Usage(Events.STARTED, Events.EPOCH_COMPLETED, Events.EPOCH_COMPLETED),
    "running_batch_wise": Usage(Events.STARTED, Events.ITERATION_COMPLETED, Events.ITERATION_COMPLETED),
    "single_epoch_running_batch_wise": Usage(
        Events.EPOCH_STARTED, Events.ITERATION_COMPLETED, Events.ITERATION_COMPLETED
    ),
}


def unchanged(output: Any) -> Any:
    """The default `output_transform`."""
    return output


class Metric(ABC):
    """A value built up over batches. Subclasses write `reset`, `update` and `compute`.

    `state_dict` holds the attributes that a subclass names in `_state_dict_all_req_keys`.
    """

    required_output_keys: tuple[str, ...] | None = ("y_pred", "y")
    """The keys of an output that is a mapping, in the order in which `update` gets their values."""
    _state_dict_all_req_keys: tuple[str, ...] = ()
    _default_usage = "epoch_wise"
    _was_loaded = False  # Since the event that resets it last fired.
    _has_started = False  # That event has fired in this process.
    _padding: Padding | None = None  # Of the epoch that it adds up.

    def __init__(
        self,
        output_transform: Callable[[Any], Any] = unchanged,
        device: str | torch.device = "cpu",
        skip_unrolling: bool = False,
        metrics_result_mode: Literal["flatten", "named", "both"] = "both",
    ) -> None:
        if not callable(output_transform):
            raise TypeError(f"output_transform must be callable, not {type(output_transform).__name__}")
        if metrics_result_mode not in ("flatten", "named", "both"):
            raise ValueError(f"metrics_result_mode must be 'flatten', 'named' or 'both', not {metrics_result_mode!r}")
        self._output_transform = output_transform
        self._device = torch.device(device)  # For subclasses; the bundled metrics stay where their inputs are.
        self._skip_unrolling = skip_unrolling
        self._metrics_result_mode = metrics_result_mode
        self.reset()

    @abstractmethod
    def reset(self) -> None:
        """Forget every batch."""

    @abstractmethod
    def update(self, output: Any) -> None:
        """Take in one batch."""

    @abstractmethod
    def compute(self) -> Any:
        """Return the value over the batches since `reset`."""

    @staticmethod
    def from_torchmetrics(metric: Any, output_transform: Callable[[Any], Any] = unchanged) -> "Metric":
        """Wrap a torchmetrics metric or collection. It gets a tuple output as arguments, and a dict as keywords."""
        return TorchMetric(metric, output_transform)

    def attach(self, engine: Engine, name: str, usage: str | None = None) -> None:
        """Keep `engine.state.metrics[name]` up to date, by default at the end of each epoch."""
        _owners_of_keys.setdefault(engine, {})[name] = id(self), name
        events = self._events(usage)
        for event, handler in ((events.reset, self.started), (events.update, self.iteration_completed)):
            if not engine.has_event_handler(handler, event):
                engine.add_event_handler(event, handler)
        engine.add_event_handler(events.publish, self.completed, name)

    def detach(self, engine: Engine, usage: str | None = None) -> None:
        """Undo `attach`."""
        for key in [key for key, (metric, _) in _owners_of_keys.get(engine, {}).items() if metric == id(self)]:
            del _owners_of_keys[engine][key]
        handlers: list[Callable[..., None]] = [self.started, self.iteration_completed, self.completed]
        for event, handler in zip(self._events(usage), handlers, strict=True):
            if engine.has_event_handler(handler, event):
                engine.remove_event_handler(handler, event)

    def is_attached(self, engine: Engine, usage: str | None = None) -> bool:
        """Return whether the metric is attached with this usage."""
        return engine.has_event_handler(self.completed, self._events(usage).publish)

    def started(self, engine: Engine) -> None:
        """The handler that resets the metric, unless the run goes on from where its sums are."""
        was_loaded = self._was_loaded
        self._was_loaded = False
        self._has_started = True
        state = engine.state
        event = engine.last_event_name
        self._padding = padding_of(state) if event == Events.EPOCH_STARTED else None
        is_mid_run = event == Events.STARTED and state.iteration
        is_mid_epoch = event == Events.EPOCH_STARTED and state.epoch_length and state.iteration % state.epoch_length
        if not (is_mid_run or (was_loaded and is_mid_epoch)):
            self.reset()

    def iteration_completed(self, engine: Engine) -> None:
        """The handler that takes in the step's output."""
        output = engine.state.output
        if self._padding is not None and self._padding.is_in(engine.state):
            if self._padding.batch_size == 1:
                return
            output = self._padding.removed_from(output)
        output = self._output_transform(output)
        with torch.no_grad():
            for batch in self._batches(output):
                self.update(batch)

    def completed(self, engine: Engine, name: str) -> None:
        """The handler that puts the value in `engine.state.metrics`."""
        if engine.last_event_name == Events.EPOCH_COMPLETED and not (self._has_started or self._was_loaded):
            return  # A resume is completing an epoch whose batches another process saw.
        if engine.last_event_name == Events.ITERATION_COMPLETED:
            result = self._compute_in_step()
        else:
            result = tree_map_only(Tensor, on_host, self.compute())
        if isinstance(result, Mapping):
            if self._metrics_result_mode != "flatten" and name in result:
                raise ValueError(f"the metric's result has a key {name!r} too; attach it under another name")
            if self._metrics_result_mode != "named":
                engine.state.metrics.update(self._kept_apart(engine, name, result))
            if self._metrics_result_mode == "flatten":
                return
        engine.state.metrics[name] = result

    def _kept_apart(self, engine: Engine, name: str, result: Mapping[str, Any]) -> dict[str, Any]:
        """Return the result with each key that is another metric's put under this metric's name."""
        owners = _owners_of_keys.setdefault(engine, {})
        apart = {}
        for key, value in result.items():
            _, owner = owners.setdefault(key, (id(self), name))
            if owner != name:
                if f"{name}/{key}" not in owners:
                    warn(f"the metrics {owner!r} and {name!r} both give {key!r}, so the latter's is '{name}/{key}'")
                key = f"{name}/{key}"
                owners[key] = id(self), name
            apart[key] = value
        return apart

    def state_dict(self) -> dict[str, Any]:
        """Return the state of every rank, each of which must call this."""
        on_cpu = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), self._own_state())
        return {PER_RANK: gather_objects(on_cpu)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take this rank's part of what `state_dict` returned."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a mapping, not {type(state_dict).__name__}")
        if PER_RANK not in state_dict:
            raise ValueError(f"this is not the state_dict of a metric: its keys are {list(state_dict)}")
        self._load_own_state(tree_map_only(Tensor, Tensor.clone, self._pick_state(state_dict[PER_RANK])))
        self._was_loaded = True

    def _pick_state(self, states: Sequence[Any]) -> Any:
        if len(states) != group_size():
            raise ValueError(f"the metric was saved by {len(states)} ranks and cannot be loaded by {group_size()}")
        return states[get_rank() if len(states) > 1 else 0]

    def _own_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._state_dict_all_req_keys}

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        for name in self._state_dict_all_req_keys:
            setattr(self, name, state[name])

    def _compute_in_step(self) -> Any:
        """Like `compute`, but a result on a device may stay there."""
        return self.compute()

    def _events(self, usage: str | None) -> Usage:
        if usage is None:
            usage = self._default_usage
        usage = getattr(usage, "usage_name", usage)  # One of ignite's usage objects.
        if usage not in USAGES:
            error = ValueError if isinstance(usage, str) else TypeError
            raise error(f"usage must be one of {', '.join(USAGES)}, not {usage!r}")
        return USAGES[usage]

    def _batches(self, output: Any) -> Iterator[Any]:
        """Yield the arguments for `update`: the output itself, or one pair for each example of a pair of lists."""
        if isinstance(output, Mapping):
            output = self._by_keys(output)
        if self._skip_unrolling or not _holds_only_flat_lists(output):
            yield output
        elif len(output) != 2 or len(output[0]) != len(output[1]):
            raise ValueError(f"expected two lists of one length, not lengths {[len(part) for part in output]}")
        else:
            for prediction, target in zip(*output, strict=True):
                y_pred = torch.as_tensor(prediction)
                yield y_pred[None], torch.as_tensor(target, device=y_pred.device)[None]

    def _by_keys(self, output: Mapping[str, Any]) -> tuple[Any, ...]:
        keys = self.required_output_keys
        name = type(self).__name__
        if keys is None:
            raise TypeError(f"{name} cannot take a mapping; pick one of {list(output)} with output_transform")
        if not all(key in output for key in keys):
            raise ValueError(f"{name} needs the keys {list(keys)}, and the output has {list(output)}")
        return tuple(output[key] for key in keys)


class TorchMetric(Metric):
    """Drives a torchmetrics metric, which does its own reduction over the ranks."""

    def __init__(self, metric: Any, output_transform: Callable[[Any], Any] = unchanged) -> None:
        if not all(callable(getattr(metric, method, None)) for method in ("reset", "update", "compute")):
            raise TypeError(f"expected a trackhub or torchmetrics metric, not {type(metric).__name__}")
        self._metric = metric
        self._is_on_device = False
        super().__init__(output_transform)

    def reset(self) -> None:
        self._metric.reset()

    def update(self, output: Any) -> None:
        if not self._is_on_device and isinstance(self._metric, torch.nn.Module):
            self._is_on_device = True
            devices = [leaf.device for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and not leaf.is_cpu]
            if devices:
                self._metric.to(devices[0])
        if isinstance(output, Mapping):
            self._metric.update(**output)
        elif isinstance(output, tuple | list):
            self._metric.update(*output)
        else:
            self._metric.update(output)

    def compute(self) -> Any:
        return self._metric.compute()

    def state_dict(self) -> dict[str, Any]:
        raise TypeError("save the torchmetrics metric itself, after calling its persistent(True)")

    def _batches(self, output: Any) -> Iterator[Any]:
        is_pair = isinstance(output, Mapping) and "y_pred" in output and "y" in output
        yield self._by_keys(output) if is_pair else output


def as_metric(metric: Any) -> Any:
    """Return the metric with an `attach(engine, name)`, wrapping one from torchmetrics."""
    return metric if hasattr(metric, "attach") else TorchMetric(metric)


def on_host(tensor: Tensor) -> float | Tensor:
    """Return a 0-d tensor as a number, and any other on the CPU. Waits for the device."""
    return tensor.cpu() if tensor.ndim else tensor.item()


def _holds_only_flat_lists(output: Any) -> bool:
    return isinstance(output, Sequence) and len(output) > 0 and all(map(_is_flat_list, output))


def _is_flat_list(part: Any) -> bool:
    return isinstance(part, list | tuple) and all(isinstance(item, Tensor | int | float) for item in part)
