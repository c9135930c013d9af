"""Looking for NaN and infinities in a value without waiting for its device."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor


def nan_level(value: Any) -> float | Tensor:
    """NaN if any number in a nested value is NaN or infinite, and otherwise 0: a float unless a device holds some."""
    if isinstance(value, Tensor):
        if value.ndim or not value.is_floating_point():
            if not (value.is_floating_point() or value.is_complex()):
                return 0.0
            value = value.to_local() if hasattr(value, "to_local") else value
            value = value.detach().mul(0).sum().real
        level: float | Tensor = value.item() * 0.0 if value.is_cpu else value.detach() * 0
        return level
    if isinstance(value, float):
        return float(value) * 0.0
    if isinstance(value, numpy.ndarray | numpy.inexact):
        return 0.0 if value.dtype.kind not in "fc" or numpy.isfinite(value).all() else math.nan
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    levels = [nan_level(part) for part in parts]
    on_host = sum((level for level in levels if not isinstance(level, Tensor)), 0.0)
    on_device = [level for level in levels if isinstance(level, Tensor)]
    if on_host or not on_device:
        return on_host
    return torch.stack([level.to(on_device[0].device) for level in on_device]).sum()
