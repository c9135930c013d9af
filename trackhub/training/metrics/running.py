"""The exponential moving average."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trackhub.distributed import all_reduce, group_size, whole
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.support.arguments import refuse_text
from trackhub.training.metrics.base import PER_RANK, Metric, TorchMetric, unchanged


class RunningAverage(Metric):
    """`alpha * average + (1 - alpha) * value`, where the value is `src` on the last batch, or the transformed output.

    Values are averaged over the ranks. The result is a float for a host scalar and a tensor for one on a device.
    With `skip_nonfinite`, NaN and infinities leave the average as it was.
    """

    required_output_keys = None

    def __init__(
        self,
        src: Any = None,
        alpha: float = 0.98,
        output_transform: Callable[[Any], Any] | None = None,
        epoch_bound: bool | None = None,
        device: str | torch.device | None = None,
        skip_unrolling: bool = False,
        *,
        skip_nonfinite: bool = False,
    ) -> None:
        self.src = src if src is None or isinstance(src, Metric) else TorchMetric(src)
        refuse_text(alpha=alpha)
        if not 0 < alpha <= 1:
            raise ValueError(f"alpha must be above 0 and at most 1, not {alpha}")
        if src is None and output_transform is None:
            raise ValueError("give a metric as src, or an output_transform that picks the value to average")
        if src is not None and not (output_transform is None and device is None):
            raise ValueError("with src, give output_transform and device to that metric instead")
        self.alpha = alpha
        self._skip_nonfinite = skip_nonfinite
        self._default_usage = "single_epoch_running_batch_wise" if epoch_bound else "running_batch_wise"
        super().__init__(output_transform or unchanged, device or "cpu", skip_unrolling)

    def reset(self) -> None:
        """Forget the average, and reset `src`."""
        self._value: Any = None
        self._ranks = 0  # Asked at the first update, since asking takes longer than averaging.
        if self.src is not None:
            self.src.reset()

    def update(self, output: Any) -> None:
        """Blend one value into the average: that of `src` if there is one, and otherwise `output`."""
        if self.src is not None:
            value = _widened(self.src._compute_in_step())
            self.src.reset()
        else:
            value = _widened(output)
            self._ranks = self._ranks or group_size()
            if self._ranks > 1:
                value = all_reduce(value) / self._ranks
        old = self._value
        if not isinstance(value, float):
            self._value = self._blend_tensors(old, value)
        elif not self._skip_nonfinite or math.isfinite(value):
            self._value = value if old is None else self.alpha * old + (1 - self.alpha) * value

    def compute(self) -> Any:
        """Return the average, or None before the first value."""
        return self._value

    def attach(self, engine: Engine, name: str, usage: str | None = None) -> None:
        """Keep `engine.state.metrics[name]` up to date, by default after each iteration. `src` is attached too."""
        if self.src is not None and not engine.has_event_handler(self.src.iteration_completed):
            engine.add_event_handler(Events.ITERATION_COMPLETED, self.src.iteration_completed)
        super().attach(engine, name, usage)

    def detach(self, engine: Engine, usage: str | None = None) -> None:
        """Undo `attach`."""
        if self.src is not None and engine.has_event_handler(self.src.iteration_completed):
            engine.remove_event_handler(self.src.iteration_completed, Events.ITERATION_COMPLETED)
        super().detach(engine, usage)

    def iteration_completed(self, engine: Engine) -> None:
        """The handler that blends in the step's value."""
        self.update(self._output_transform(engine.state.output))

    def completed(self, engine: Engine, name: str) -> None:
        """The handler that puts the average in `engine.state.metrics`, once there is one."""
        if self._value is not None:
            engine.state.metrics[name] = self._value

    def state_dict(self) -> dict[str, Any]:
        """Return the average, which is the same on every rank; any one of them may call this alone."""
        value = self._value
        if isinstance(value, Tensor):
            value = _widened(value.cpu())
        return {PER_RANK: [{"_value": value, "src": None}]}

    def _pick_state(self, states: Sequence[Any]) -> Any:
        return states[0]

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        self._value = tree_map_only(Tensor, _widened, state["_value"])

    def _blend_tensors(self, old: float | Tensor | None, value: Tensor) -> Tensor:
        # Never in place: a logger may still hold the last result.
        if old is None:
            return value.clone()
        old = old.to(value) if isinstance(old, Tensor) else torch.full_like(value, old)
        blend = old.lerp(value, 1 - self.alpha)
        if not self._skip_nonfinite:
            return blend
        blend = blend.where(old.isfinite(), value)  # The first value of all may have been a bad one.
        return blend.where(value.isfinite(), old)


def _widened(value: Any) -> Any:
    """Return a float, or a detached tensor of at least 32 bits: in bf16 the average would soon stop moving."""
    if not isinstance(value, Tensor):
        try:
            return float(value)
        except (TypeError, ValueError):
            kind = type(value).__name__
            raise TypeError(f"RunningAverage takes a number or a tensor, not {kind}; use output_transform") from None
    if type(value) is not Tensor:
        value = whole(value)
    if value.is_cpu and not value.ndim:
        return float(value.item())
    return value.detach() if value.dtype in (torch.float32, torch.float64) else value.detach().float()
