"""Handlers that log a model's weights and gradients, with one device read per call."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from trackhub.bindings.base import step_of
from trackhub.bindings.discovery import bind
from trackhub.capture.scalars import is_scalar
from trackhub.distributed import is_dtensor, is_fsdp1, is_fsdp2, whole
from trackhub.loggers.handlers.output import MetricsLogger

Whitelist = Sequence[str] | Callable[[str, nn.Parameter], bool] | None

_WRAPPER_NAMES = re.compile(r"(_orig_mod|_fsdp_wrapped_module)\.")
"""What `torch.compile` and FSDP1 put into each name."""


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
        self._whitelist = whitelist
        for part in model.modules():
            if is_fsdp2(part):  # After a validation, FSDP2 has temporary parameters in place.
                part.reshard()  # type: ignore[operator]
        self._flat_parts = _fsdp1_parts(model)
        self.weights = {} if self._flat_parts else self._chosen(model.named_parameters())
        """The parameters that `whitelist` has chosen: a list of name prefixes, or a function of name and parameter."""
        if not (self.weights or self._flat_parts):
            raise ValueError(f"no parameter is chosen among {[name for name, _ in model.named_parameters()]}")
        if self._subject == "grads" and not all(part._use_orig_params for part in self._flat_parts.values()):
            raise ValueError("FullyShardedDataParallel gives each parameter's gradient only with use_orig_params=True")

    @property
    def every_rank(self) -> bool:
        """Whether the model is sharded, so that all ranks must take part."""
        return bool(self._flat_parts) or any(map(is_dtensor, self.weights.values()))

    def __call__(self, engine: Any, logger: ModelLogger, event_name: Any) -> None:
        step = step_of(bind(engine).state, event_name)
        for tensors in self._whole_tensors():
            logger._log_histograms(self._keyed(tensors), step)

    def _chosen(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> dict[str, nn.Parameter]:
        named = ((_WRAPPER_NAMES.sub("", name), parameter) for name, parameter in parameters)
        return {name.replace(".", "/"): item for name, item in named if _is_listed(self._whitelist, name, item)}

    def _whole_tensors(self) -> Iterator[dict[str, Tensor]]:
        """Yield the tensors by name: all at once, or of a sharded model a few at a time, since all may not fit."""
        if self._flat_parts:
            for path, part in self._flat_parts.items():
                with part.summon_full_params(part, recurse=False, writeback=False, with_grads=self._subject == "grads"):
                    yield self._subjects(self._chosen(_own_parameters(part.module, path)))
            yield self._subjects(self._chosen(_own_parameters(self.model, "")))
        elif self.every_rank:
            for name, tensor in self._subjects(self.weights).items():
                yield {name: whole(tensor)}
        else:
            yield self._subjects(self.weights)

    def _subjects(self, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
        found = {name: item.grad if self._subject == "grads" else item for name, item in parameters.items()}
        return {name: tensor.detach() for name, tensor in found.items() if tensor is not None}

    def _keyed(self, values: Mapping[str, Any], suffix: str = "") -> dict[str, Any]:
        prefix = f"{self.tag}/{self._subject}{suffix}" if self.tag else f"{self._subject}{suffix}"
        return {f"{prefix}/{name}": value for name, value in values.items()}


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
        """The function from a tensor to the one number that is logged."""

    def __call__(self, engine: Any, logger: ModelLogger, event_name: Any) -> None:
        values: dict[str, Any] = {}
        for tensors in self._whole_tensors():
            values |= {name: _kept(self.reduction(_reducible(tensor))) for name, tensor in tensors.items()}
        suffix = f"_{getattr(self.reduction, '__name__', 'reduced')}"
        logger.log_metrics(self._keyed(values, suffix), step_of(bind(engine).state, event_name))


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


def _fsdp1_parts(model: nn.Module) -> dict[str, Any]:
    """Return the modules whose parameters FSDP1 has flattened into one, by path."""
    return {path: module for path, module in model.named_modules() if is_fsdp1(module)}


def _own_parameters(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield a module's parameters by full name, without those of the FSDP1 parts in it."""
    if not is_fsdp1(module):
        yield from module.named_parameters(path, recurse=False)
        for name, child in module.named_children():
            yield from _own_parameters(child, f"{path}.{name}" if path else name)


def _kept(result: Any) -> Any:
    """Return a reduction's result, copied if it is a view of a tensor that may be freed."""
    return result.clone() if isinstance(result, Tensor) and result._base is not None else result


def _reducible(tensor: Tensor) -> Tensor:
    # A norm overflows in fp16, and has three digits in bf16.
    dense = tensor.to_dense() if tensor.is_sparse else tensor
    return dense.float() if dense.element_size() < 4 else dense
