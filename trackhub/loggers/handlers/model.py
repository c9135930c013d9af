"""Handlers that log a model's weights and gradients, with one device read per call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from trackhub.bindings.base import step_of
from trackhub.bindings.discovery import bind
from trackhub.capture.scalars import is_scalar
from trackhub.loggers.handlers.output import MetricsLogger

Whitelist = Sequence[str] | Callable[[str, nn.Parameter], bool] | None


class ModelLogger(MetricsLogger, Protocol):
    """A logger, as far as these handlers need one."""

    def _log_histograms(self, tensors: Mapping[str, Any], step: int) -> None: ...


class _HistHandler:
    """Logs a histogram of each chosen parameter's weights or gradients, as `_subject` says."""

    _subject: ClassVar[str]

    def __init__(self, model: nn.Module, tag: str | None = None, whitelist: Whitelist = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if isinstance(whitelist, str):
            raise TypeError(f"whitelist must be a list of name prefixes, such as [{whitelist!r}], or a function")
        self.model, self.tag = model, tag
        self.weights: dict[str, nn.Parameter] = {}
        for full_name, parameter in model.named_parameters():
            name = full_name.replace("_orig_mod.", "")  # What `torch.compile` puts before each name.
            if _is_listed(whitelist, name, parameter):
                self.weights[name.replace(".", "/")] = parameter
        if not self.weights:
            raise ValueError(f"no parameter is chosen among {[name for name, _ in model.named_parameters()]}")

    def _tensors(self, suffix: str = "") -> dict[str, Tensor]:
        prefix = f"{self.tag}/{self._subject}{suffix}" if self.tag else f"{self._subject}{suffix}"
        found = {name: item.grad if self._subject == "grads" else item for name, item in self.weights.items()}
        return {f"{prefix}/{name}": tensor.detach() for name, tensor in found.items() if tensor is not None}

    def __call__(self, engine: Any, logger: ModelLogger, event_name: Any) -> None:
        logger._log_histograms(self._tensors(), step_of(bind(engine).state, event_name))


class _ScalarHandler(_HistHandler):
    """Logs one number for each chosen parameter instead of a histogram."""

    def __init__(
        self,
        model: nn.Module,
        reduction: Callable[[Tensor], float | Tensor] = torch.norm,
        tag: str | None = None,
        whitelist: Whitelist = None,
    ) -> None:
        super().__init__(model, tag, whitelist)
        if not callable(reduction) or not is_scalar(reduction(torch.ones(2, 2))):
            raise TypeError(f"reduction must be a function from a tensor to one number, which {reduction!r} is not")
        self.reduction = reduction

    def __call__(self, engine: Any, logger: ModelLogger, event_name: Any) -> None:
        tensors = self._tensors(f"_{getattr(self.reduction, '__name__', 'reduced')}")
        values = {key: self.reduction(_reducible(tensor)) for key, tensor in tensors.items()}
        logger.log_metrics(values, step_of(bind(engine).state, event_name))


class WeightsScalarHandler(_ScalarHandler):
    """Logs `reduction` of each parameter as `<tag>/weights_<reduction>/<name>`."""

    _subject = "weights"


class GradsScalarHandler(_ScalarHandler):
    """Logs `reduction` of each gradient as `<tag>/grads_<reduction>/<name>`. A missing gradient is skipped."""

    _subject = "grads"


class WeightsHistHandler(_HistHandler):
    """Logs a histogram of each parameter as `<tag>/weights/<name>`."""

    _subject = "weights"


class GradsHistHandler(_HistHandler):
    """Logs a histogram of each gradient as `<tag>/grads/<name>`. A missing gradient is skipped."""

    _subject = "grads"


def _is_listed(whitelist: Whitelist, name: str, parameter: nn.Parameter) -> bool:
    if whitelist is None:
        return True
    if callable(whitelist):
        return whitelist(name, parameter)
    return name.startswith(tuple(whitelist))


def _reducible(tensor: Tensor) -> Tensor:
    # A norm overflows in fp16, and has three digits in bf16.
    dense = tensor.to_dense() if tensor.is_sparse else tensor
    return dense.float() if dense.element_size() < 4 else dense
