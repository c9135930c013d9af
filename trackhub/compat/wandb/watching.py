"""`wandb.watch`: histograms of a model's gradients and parameters."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

Log = Callable[[str, Any], None]
KINDS = ("gradients", "parameters", "all", None)
_loss_scales: list[Any] = []
"""What a `GradScaler` has multiplied the loss by, while the backward pass from that loss runs."""


@functools.cache
def _watch_loss_scale() -> None:
    """A hook sees a gradient before the scaler has divided it, and nothing leads from a model to its scaler."""
    import torch

    scaler_class: Any = torch.amp.GradScaler
    scale_loss = scaler_class.scale

    def begin_pass(factor: Any, _: Any) -> None:
        _loss_scales[:] = [factor]
        torch.autograd.Variable._execution_engine.queue_callback(_loss_scales.clear)

    @functools.wraps(scale_loss)
    def scale(scaler: Any, outputs: Any) -> Any:
        scaled = scale_loss(scaler, outputs)
        for loss in scaled if isinstance(scaled, list | tuple) else [scaled]:
            if scaler.is_enabled() and getattr(loss, "requires_grad", False):
                loss.register_hook(functools.partial(begin_pass, scaler._scale))
        return scaled

    scaler_class.scale = scale


def _unscaled(gradient: Any) -> Any:
    return gradient / _loss_scales[0].to(gradient.device, non_blocking=True) if _loss_scales else gradient


class _EveryNth:
    """A hook that acts at every `period`-th call. A pickled or copied model gets one that never acts."""

    def __init__(self, period: int, act: Callable[..., None] | None) -> None:
        self._period = period
        self._act = act
        self._calls = itertools.count(1)

    def __call__(self, *args: Any) -> None:
        if self._act is not None and next(self._calls) % self._period == 0:
            self._act(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._period, None)


class Watcher:
    """The models that a run watches. Its methods take one, or several in a list."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._handles: dict[int, list[Any]] = {}

    def watch(self, models: Any, kind: str | None, period: int, first_number: int) -> None:
        """Hook into models. The keys of all but the run's first have its number."""
        if kind not in KINDS:
            raise ValueError(f"log must be 'gradients', 'parameters', 'all' or None, not {kind!r}")
        for model in _listed(models):
            self.unwatch(model)
            number = first_number + len(self._handles)
            prefix = f"graph_{number}" if number else ""
            self._handles[id(model)] = _hook_into(model, kind, max(period, 1), prefix, self._log)

    def unwatch(self, models: Any = None) -> None:
        """Take the hooks out of these models, or of all."""
        for model_id in list(self._handles) if models is None else map(id, _listed(models)):
            for handle in self._handles.pop(model_id, ()):
                handle.remove()


def _listed(models: Any) -> Sequence[Any]:
    return models if isinstance(models, list | tuple) else [models]


def _hook_into(model: Any, kind: str | None, period: int, prefix: str, log: Log) -> list[Any]:
    """Return the hooks' handles."""

    def log_parameters(*_: Any) -> None:
        for name, parameter in model.named_parameters():
            log(f"parameters/{prefix}{name}", parameter)

    def gradient_hook(name: str) -> _EveryNth:
        hook = _EveryNth(period, lambda gradient: log(f"gradients/{prefix}{name}", _unscaled(gradient)))
        vars(hook)["__torch_unserializable__"] = True  # Or `torch.save` warns that it leaves the hook out.
        return hook

    handles = []
    if kind in ("parameters", "all"):
        handles.append(model.register_forward_hook(_EveryNth(period, log_parameters)))
    if kind in ("gradients", "all"):
        _watch_loss_scale()
        trained = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
        handles += [parameter.register_hook(gradient_hook(name)) for name, parameter in trained]
    return handles
