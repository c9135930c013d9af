"""What a metric is, and how it follows an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from trackhub.distributed import get_rank, group_size
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events

PER_RANK = "__metric_state_per_rank"  # As in ignite's checkpoints.


class NotComputableError(RuntimeError):
    """The metric has seen no example yet."""


class Usage(NamedTuple):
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
    return output


class Metric(ABC):
    """A value built up over batches. Subclasses write `reset`, `update` and `compute`.

    `state_dict` holds the attributes that a subclass names in `_state_dict_all_req_keys`.
    """

    required_output_keys: tuple[str, ...] | None = ("y_pred", "y")
    _state_dict_all_req_keys: tuple[str, ...] = ()
    _default_usage = "epoch_wise"
    _restored = False
    _following = False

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
        """The value over the batches since `reset`."""

    @staticmethod
    def from_torchmetrics(metric: Any, output_transform: Callable[[Any], Any] = unchanged) -> "Metric":
        """A torchmetrics metric or collection, fed the transformed output: a tuple as arguments, a dict by keyword."""
        return TorchMetric(metric, output_transform)

    def attach(self, engine: Engine, name: str, usage: str | None = None) -> None:
        """Keep `engine.state.metrics[name]` up to date, by default at the end of each epoch."""
        events = self._events(usage)
        for event, handler in ((events.reset, self.started), (events.update, self.iteration_completed)):
            if not engine.has_event_handler(handler, event):
                engine.add_event_handler(event, handler)
        engine.add_event_handler(events.publish, self.completed, name)

    def detach(self, engine: Engine, usage: str | None = None) -> None:
        handlers: list[Callable[..., None]] = [self.started, self.iteration_completed, self.completed]
        for event, handler in zip(self._events(usage), handlers, strict=True):
            if engine.has_event_handler(handler, event):
                engine.remove_event_handler(handler, event)

    def is_attached(self, engine: Engine, usage: str | None = None) -> bool:
        return engine.has_event_handler(self.completed, self._events(usage).publish)

    def started(self, engine: Engine) -> None:
        restored, self._restored, self._following = self._restored, False, True
        state, event = engine.state, engine.last_event_name
        mid_run = event == Events.STARTED and state.iteration
        mid_epoch = event == Events.EPOCH_STARTED and state.epoch_length and state.iteration % state.epoch_length
        if not (mid_run or (restored and mid_epoch)):
            self.reset()

    def iteration_completed(self, engine: Engine) -> None:
        output = self._output_transform(engine.state.output)
        with torch.no_grad():
            for batch in self._batches(output):
                self.update(batch)

    def completed(self, engine: Engine, name: str) -> None:
        if engine.last_event_name == Events.EPOCH_COMPLETED and not (self._following or self._restored):
            return  # A resume is completing an epoch whose batches another process saw.
        if engine.last_event_name == Events.ITERATION_COMPLETED:
            result = self._compute_in_step()
        else:
            result = tree_map_only(Tensor, on_host, self.compute())
        if isinstance(result, Mapping):
            if self._metrics_result_mode != "flatten" and name in result:
                raise ValueError(f"the metric's result has a key {name!r} too; attach it under another name")
            if self._metrics_result_mode != "named":
                engine.state.metrics.update(result)
            if self._metrics_result_mode == "flatten":
                return
        engine.state.metrics[name] = result

    def state_dict(self) -> dict[str, Any]:
        """The state of every rank, each of which must call this."""
        states = [tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), self._own_state())] * group_size()
        if len(states) > 1:
            torch.distributed.all_gather_object(states, states[0])
        return {PER_RANK: states}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a mapping, not {type(state_dict).__name__}")
        if PER_RANK not in state_dict:
            raise ValueError(f"this is not the state_dict of a metric: its keys are {list(state_dict)}")
        self._load_own_state(tree_map_only(Tensor, Tensor.clone, self._pick_state(state_dict[PER_RANK])))
        self._restored = True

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
        usage = getattr(usage, "usage_name", self._default_usage if usage is None else usage)
        if usage not in USAGES:
            error = ValueError if isinstance(usage, str) else TypeError
            raise error(f"usage must be one of {', '.join(USAGES)}, not {usage!r}")
        return USAGES[usage]

    def _batches(self, output: Any) -> Iterator[Any]:
        """The arguments for `update`: the output itself, or one pair for each example of a pair of lists."""
        if isinstance(output, Mapping):
            output = self._by_keys(output)
        if self._skip_unrolling or not (isinstance(output, Sequence) and output and all(map(_is_flat_list, output))):
            yield output
        elif len(output) != 2 or len(output[0]) != len(output[1]):
            raise ValueError(f"expected two lists of one length, not lengths {[len(part) for part in output]}")
        else:
            for prediction, target in zip(*output, strict=True):
                y_pred = torch.as_tensor(prediction)
                yield y_pred[None], torch.as_tensor(target, device=y_pred.device)[None]

    def _by_keys(self, output: Mapping[str, Any]) -> tuple[Any, ...]:
        keys, name = self.required_output_keys, type(self).__name__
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
        self._placed = False
        super().__init__(output_transform)

    def reset(self) -> None:
        self._metric.reset()

    def update(self, output: Any) -> None:
        if not self._placed and isinstance(self._metric, torch.nn.Module):
            self._placed = True
            devices = [leaf.device for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and not leaf.is_cpu]
            if devices:
                self._metric.to(devices[0])
        if isinstance(output, Mapping):
            self._metric.update(**output)
        else:
            self._metric.update(*(output if isinstance(output, tuple | list) else [output]))

    def compute(self) -> Any:
        return self._metric.compute()

    def state_dict(self) -> dict[str, Any]:
        raise TypeError("save the torchmetrics metric itself, after calling its persistent(True)")

    def _batches(self, output: Any) -> Iterator[Any]:
        is_pair = isinstance(output, Mapping) and "y_pred" in output and "y" in output
        yield self._by_keys(output) if is_pair else output


def as_metric(metric: Any) -> Any:
    """Something with `attach(engine, name)`."""
    return metric if hasattr(metric, "attach") else TorchMetric(metric)


def on_host(tensor: Tensor) -> float | Tensor:
    return tensor.cpu() if tensor.ndim else tensor.item()


def _is_flat_list(part: Any) -> bool:
    return isinstance(part, list | tuple) and all(isinstance(item, Tensor | int | float) for item in part)
