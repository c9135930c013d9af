"""Handlers that log a model's weights and gradients, with one device read per call."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trackhub.bindings.discovery import bind
from trackhub.capture.scalars import is_scalar
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.handlers import step_of

Whitelist = Sequence[str] | Callable[[str, nn.Parameter], bool] | None


class _HistHandler:
    _subject: ClassVar[str]

    def __init__(self, model: nn.Module, tag: str | None = None, whitelist: Whitelist = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if isinstance(whitelist, str):
            raise TypeError(f"whitelist must be a list of name prefixes, such as [{whitelist!r}], or a function")
        self.model, self.tag = model, tag
        self.weights = {
            name.replace("_orig_mod.", "").replace(".", "/"): parameter
            for name, parameter in model.named_parameters()
            if _is_listed(whitelist, name.replace("_orig_mod.", ""), parameter)
        }
        if not self.weights:
            raise ValueError(f"no parameter is chosen among {[name for name, _ in model.named_parameters()]}")

    def _tensors(self, suffix: str = "") -> dict[str, Tensor]:
        prefix = f"{self.tag}/{self._subject}{suffix}" if self.tag else f"{self._subject}{suffix}"
        found = {name: item.grad if self._subject == "grads" else item for name, item in self.weights.items()}
        return {f"{prefix}/{name}": tensor.detach() for name, tensor in found.items() if tensor is not None}

    def __call__(self, engine: Any, logger: BaseLogger, event_name: Any) -> None:
        logger._log_histograms(self._tensors(), step_of(bind(engine).state, event_name))


class _ScalarHandler(_HistHandler):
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

    def __call__(self, engine: Any, logger: BaseLogger, event_name: Any) -> None:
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
    return whitelist is None or (whitelist(name, parameter) if callable(whitelist) else name.startswith((*whitelist,)))


def _reducible(tensor: Tensor) -> Tensor:
    # A norm overflows in fp16, and has three digits in bf16.
    dense = tensor.to_dense() if tensor.is_sparse else tensor
    return dense.float() if dense.element_size() < 4 else dense
