"""The half of a step that training and evaluation share: from a batch to a prediction."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

Device = str | torch.device | None
_HOST = ("cpu", torch.device("cpu"))
_mode_of = attrgetter("training")


def map_tensors(function: Callable[[Any], Any], batch: Any) -> Any:
    """Return a batch of the same shape, with `function` applied to each tensor or other thing that has `to`."""
    if isinstance(batch, Tensor) or (hasattr(batch, "to") and not isinstance(batch, Mapping)):
        return function(batch)
    if isinstance(batch, Mapping):
        items = {key: map_tensors(function, value) for key, value in batch.items()}
        if isinstance(batch, MutableMapping):
            batch = copy.copy(batch)
            batch.update(items)
            return batch
        return items
    if isinstance(batch, list | tuple):
        parts = [map_tensors(function, part) for part in batch]
        return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        batch = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(batch, field.name, map_tensors(function, getattr(batch, field.name)))
    return batch


def move_pair(batch: Any, device: Device = None, non_blocking: bool = False) -> tuple[Any, Any]:
    """The default `prepare_batch`: split a batch into `(x, y)`, and move both to the device."""
    if not isinstance(batch, (list, tuple)) and isinstance(batch, Mapping):  # The first test is the quicker.
        raise ValueError(f"expected a batch of (x, y), not a mapping of {list(batch)}; split it with prepare_batch")
    try:
        x, y = batch
    except (TypeError, ValueError) as error:
        raise type(error)(f"expected a batch of (x, y) ({error}); split it with prepare_batch") from None
    if device is None:
        return x, y
    if type(x) is type(y) is Tensor:  # The usual batch, without the walk.
        if device in _HOST and x.is_cpu and y.is_cpu:  # `to` takes microseconds to do nothing.
            return x, y
        return x.to(device, non_blocking=non_blocking), y.to(device, non_blocking=non_blocking)
    return moved(x, device, non_blocking), moved(y, device, non_blocking)


def moved(batch: Any, device: Device, non_blocking: bool) -> Any:
    """Return a batch with its tensors, and whatever else has `to`, on the device."""

    def move(part: Any) -> Any:
        return part.to(device, non_blocking=non_blocking) if isinstance(part, Tensor) else part.to(device)

    return map_tensors(move, batch)


def call_model(model: nn.Module, x: Any) -> Any:
    """The default `model_fn`."""
    return model(x)


@dataclasses.dataclass(kw_only=True)
class Forward:
    """Moves a batch and runs a model on it, in one mode and precision."""

    model: nn.Module
    training: bool
    device: Device
    non_blocking: bool | None
    prefetch: bool
    prepare_batch: Callable[..., Any]
    model_fn: Callable[[nn.Module, Any], Any]
    model_transform: Callable[[Any], Any]
    amp_mode: str | None
    amp_dtype: torch.dtype | None

    def __post_init__(self) -> None:
        if self.amp_mode not in (None, "amp"):
            raise ValueError(f"amp_mode must be 'amp' or None, not {self.amp_mode!r}")
        if self.amp_dtype not in (None, torch.float16, torch.bfloat16):
            raise ValueError(f"amp_dtype must be torch.float16 or torch.bfloat16, not {self.amp_dtype!r}")
        if self.prefetch and self.device is None:
            raise ValueError("prefetch needs the device to copy to; pass device")
        self.uses_amp = bool(self.amp_mode or self.amp_dtype)
        to_cuda = self.device is not None and self.device_type == "cuda"
        if self.non_blocking is None:
            self.non_blocking = to_cuda
        self._side_stream: torch.cuda.Stream | None = None
        if self.prefetch and to_cuda:
            self._side_stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        self._modules: list[nn.Module] = []
        self._modes: list[bool] | None = None

    @property
    def device_type(self) -> str:
        """The type of `device`, or without one, of the device that the model is on."""
        if self.device is not None:
            return torch.device(self.device).type
        return next((parameter.device.type for parameter in self.model.parameters()), "cpu")

    def set_mode(self) -> None:
        """Put the model in training or evaluation mode, and note each module's, to notice a later change."""
        if self.training:
            self.model.train()
        else:
            self.model.eval()
        self._modules = list(self.model.modules())
        self._modes = list(map(_mode_of, self._modules))  # A model's own `train` may keep some layers frozen.

    def prepare(self, batch: Any) -> Any:
        """Return the batch as `(x, y)` on the device, with the model ready for it."""
        # Reading the flags is far cheaper than setting them.
        if list(map(_mode_of, self._modules)) != self._modes:
            self.set_mode()
        if self._side_stream is not None:
            batch = self._copy_on_side_stream(batch, self._side_stream)
        return self.prepare_batch(batch, device=self.device, non_blocking=self.non_blocking)

    def predict(self, x: Any, y: Any = None, loss_fn: Callable[[Any, Any], Tensor] | None = None) -> tuple[Any, Any]:
        """Return the prediction, and its loss if there is a `loss_fn`."""
        if not self.uses_amp:
            return self._predict(x, y, loss_fn)
        with torch.autocast(self.device_type, self.amp_dtype):
            return self._predict(x, y, loss_fn)

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context with the precision of `predict`."""
        return torch.autocast(self.device_type, self.amp_dtype) if self.uses_amp else nullcontext()

    def _predict(self, x: Any, y: Any, loss_fn: Callable[[Any, Any], Tensor] | None) -> tuple[Any, Any]:
        y_pred = self.model_transform(self.model_fn(self.model, x))
        return y_pred, None if loss_fn is None else loss_fn(y_pred, y)

    def _copy_on_side_stream(self, batch: Any, side: torch.cuda.Stream) -> Any:
        """Copy a batch to the device. The host runs ahead, so the copy overlaps the last step's kernels."""
        main = torch.cuda.current_stream(self.device)

        def move(part: Any) -> Any:
            if not (isinstance(part, Tensor) and part.is_cpu):
                return part
            copied = part.to(self.device, non_blocking=True)
            copied.record_stream(main)
            return copied

        with torch.cuda.stream(side):
            batch = map_tensors(move, batch)
        main.wait_stream(side)
        return batch
