"""Reading tensors without waiting for their device.

A snapshot is taken on the training thread, which only queues work on the device. Its `wait` blocks, so it belongs on
another thread.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class HostCopy:
    """A tensor on its way to the host. Nothing may write to the tensor afterwards: pass a fresh one."""

    def __init__(self, tensor: Tensor) -> None:
        self._arrived: Any = None
        if tensor.is_cuda:
            with torch.cuda.device(tensor.device):
                if torch.cuda.is_current_stream_capturing():
                    raise RuntimeError("a tensor has no value while a CUDA graph is captured; log it after the replay")
                tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
                self._arrived = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
                self._arrived.record()
        self._tensor = tensor

    def is_ready(self) -> bool:
        """Whether `wait` would return at once; False where the device cannot tell."""
        return self._tensor.is_cpu and (self._arrived is None or self._arrived.query())

    def wait(self) -> Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tensor.cpu()


class Snapshot:
    """The numbers that some tensors hold now, in one copy per device. Later changes to the tensors do not show."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._sizes = [tensor.numel() for tensor in tensors]
        groups: dict[torch.device, dict[torch.dtype, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, tensor in enumerate(tensors):
            groups[tensor.device][tensor.dtype].append(index)
        self._copies: list[tuple[list[int], HostCopy]] = []
        for device, by_dtype in groups.items():
            # Each dtype is joined apart, since torch would promote a large integer beside a bf16 to bf16.
            parts = [
                torch.cat([tensors[index].detach().reshape(-1) for index in indices]).to(widest_float(device))
                for indices in by_dtype.values()
            ]
            order = [index for indices in by_dtype.values() for index in indices]
            self._copies.append((order, HostCopy(parts[0] if len(parts) == 1 else torch.cat(parts))))

    def is_ready(self) -> bool:
        return all(copy.is_ready() for _, copy in self._copies)

    def wait(self) -> list[list[float]]:
        """Each tensor's elements, flattened, in the order that the tensors were given."""
        result: list[list[float]] = [[] for _ in self._sizes]
        for order, copy in self._copies:
            numbers, start = copy.wait().tolist(), 0
            for index in order:
                result[index] = numbers[start : start + self._sizes[index]]
                start += self._sizes[index]
        return result


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
