"""Learning what a device or the other ranks know a few steps late, so that no step waits for it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy
import torch
from torch import Tensor

from trackhub.device import Snapshot
from trackhub.distributed import all_reduce, group_device, group_size

Reading = Future[list[list[float]]]


class Reader:
    """Reads tensors on a thread of its own, which starts at the first read and ends with the reader."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trackhub-reader")

    def read(self, tensors: Sequence[Tensor]) -> Reading:
        return self._thread.submit(Snapshot(tensors).wait)


class Alarm:
    """Gathers a level from each step, where anything but zero is trouble, and finds the first step that had any.

    A host number in a single process is judged at once. Other levels travel `interval` steps at a time. With several
    ranks a batch is judged when the next one leaves, so that every rank hears the alarm in the same call.
    """

    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._reader = Reader()
        self._waiting: list[tuple[int, float | Tensor]] = []
        self._travelling: tuple[Sequence[int], Reading] | None = None

    @cached_property
    def _alone(self) -> bool:
        """Asked once, at the first step: asking takes longer than the check."""
        return group_size() == 1

    def check(self, iteration: int, level: float | Tensor) -> int | None:
        """Add this step's level, a number or a 0-d tensor. Returns the iteration of the trouble once it is known."""
        alone = self._alone
        if alone and isinstance(level, float):
            return iteration if level else None
        self._waiting.append((iteration, level))
        if len(self._waiting) < self._interval or (alone and self._travelling and not self._travelling[1].done()):
            return None
        trouble = self._receive()
        if trouble is None:
            self._send()
        return trouble

    def settle(self) -> int | None:
        """Wait for the verdict on every level so far. Every rank must call this."""
        trouble = self._receive()
        if trouble is None and self._waiting:
            self._send()
            trouble = self._receive()
        return trouble

    def _send(self) -> None:
        iterations, levels = zip(*self._waiting, strict=True)
        self._waiting = []
        self._travelling = iterations, self._reader.read([all_reduce(stack(levels))])

    def _receive(self) -> int | None:
        if self._travelling is None:
            return None
        (iterations, reading), self._travelling = self._travelling, None
        for iteration, level in zip(iterations, reading.result()[0], strict=True):
            if level:
                self._waiting = []
                return iteration
        return None


def stack(values: Sequence[float | Tensor]) -> Tensor:
    """Numbers and 0-d tensors as one float32 vector, placed where reducing it over the ranks needs no wait."""
    device: torch.device | str | None = next((value.device for value in values if isinstance(value, Tensor)), None)
    device = device or (group_device() if group_size() > 1 else "cpu")
    # A fill is queued like any kernel, where a copy from the host may wait.
    parts = [value if isinstance(value, Tensor) else torch.full((), value, device=device) for value in values]
    return torch.stack([part.float() for part in parts])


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
