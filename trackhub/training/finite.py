"""Looking for NaN and infinities in a value without waiting for its device."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor


def nan_level(value: Any) -> float | Tensor:
    """Return NaN if any number in a nested value is NaN or infinite, and otherwise 0.

    The result is a float, unless some of the numbers are on a device. Levels can be added up, since NaN spreads.
    """
    # Zero times a finite number is zero, and zero times any other is NaN.
    if isinstance(value, Tensor):
        if type(value) is not Tensor and hasattr(value, "to_local"):  # A DTensor: each rank looks at its own part.
            value = value.to_local()
        if value.ndim or not value.is_floating_point():
            if not (value.is_floating_point() or value.is_complex()):
                return 0.0
            value = value.detach().mul(0).sum().real
        level: float | Tensor = value.item() * 0.0 if value.is_cpu else value.detach() * 0
        return level
    if isinstance(value, float):
        return float(value) * 0.0
    if isinstance(value, numpy.ndarray | numpy.inexact):
        is_finite = value.dtype.kind not in "fc" or numpy.isfinite(value).all()
        return 0.0 if is_finite else math.nan
    return _sum_levels([nan_level(part) for part in _parts_of(value)])


def nan_level_of_all(tensors: Sequence[Tensor]) -> float | Tensor:
    """Return `nan_level(tensors)`, in a few operations for all of a device's dense tensors in place of three each."""
    together: list[Tensor] = []
    apart: list[Tensor] = []
    for tensor in tensors:
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        is_plain = local.layout == torch.strided and local.is_floating_point() and local.numel() > 0
        fits = is_plain and not local.is_cpu and (not together or local.device == together[0].device)
        (together if fits else apart).append(local.detach())
    if together:  # The largest magnitude is finite just if all are, and cannot overflow.
        apart.append(torch.stack(torch._foreach_norm(together, math.inf)))
    return nan_level(apart)


def _parts_of(value: Any) -> Iterable[Any]:
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def _sum_levels(levels: list[float | Tensor]) -> float | Tensor:
    on_host = sum((level for level in levels if not isinstance(level, Tensor)), 0.0)
    on_device = [level for level in levels if isinstance(level, Tensor)]
    if on_host or not on_device:
        return on_host
    return torch.stack([level.to(on_device[0].device) for level in on_device]).sum()
