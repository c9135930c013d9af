"""Reading tensors without waiting for their device.

A snapshot is taken on the training thread, which only queues work on the device. Its `wait` blocks, so it belongs on
another thread. `ReadQueue` has such a thread, and `DeferredCheck` uses one to notice trouble a few steps late.
"""

import ctypes
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from trackhub.distributed import all_reduce, group_device, group_size, held_here

Label = TypeVar("Label")
Numbers = list[list[float]]
"""The elements of each of several tensors, flattened."""

SINGLE_THREADED_DEVICES = ("mps",)
"""Devices that crash when two threads use them. The training thread reads from these itself, and so waits."""
_RELAXED_CAPTURE_MODE = 2


class HostCopy:
    """A tensor on its way to the host. Nothing may write to the tensor afterwards: pass a fresh one."""

    def __init__(self, tensor: Tensor) -> None:
        self._arrived: Any = None
        self._device = tensor.device
        if tensor.is_cuda:
            with torch.cuda.device(tensor.device):
                if torch.cuda.is_current_stream_capturing():
                    raise RuntimeError("a tensor has no value while a CUDA graph is captured; log it after the replay")
                tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
                self._arrived = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
                self._arrived.record()
        elif tensor.device.type in SINGLE_THREADED_DEVICES:
            tensor = tensor.cpu()
        self._tensor = tensor

    def is_ready(self) -> bool:
        """Whether `wait` would return at once; False where the device cannot tell."""
        if self._arrived is None:
            return self._tensor.is_cpu
        with _on_background_thread(self._device):
            return bool(self._arrived.query())

    def wait(self) -> Tensor:
        """Return the tensor on the host. Blocks until the copy has arrived."""
        if self._arrived is not None:
            with _on_background_thread(self._device):
                self._arrived.synchronize()
        return self._tensor.cpu()


@contextmanager
def _on_background_thread(device: torch.device) -> Iterator[None]:
    """Let this thread ask about an event of this GPU.

    A new thread would make a context on GPU 0, and abort the capture of a CUDA graph on another thread.
    """
    exchange_mode = _capture_mode_switch()
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    with torch.cuda.device(device):
        exchange_mode(ctypes.byref(mode))
        try:
            yield
        finally:
            exchange_mode(ctypes.byref(mode))


@cache
def _capture_mode_switch() -> Callable[[Any], object]:
    """Return the driver's function that swaps a thread's capture mode. torch offers it only in C++."""
    if torch.version.hip:
        return lambda mode: None
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuThreadExchangeStreamCaptureMode


class Snapshot:
    """The numbers that some tensors hold now, in one copy per device. Later changes to the tensors do not show."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        tensors = [held_here(tensor) for tensor in tensors]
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
        """Whether `wait` would return at once."""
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
    """Return the most precise float type that the device has."""
    return torch.float32 if device.type == "mps" else torch.float64


class ReadQueue(Generic[Label]):
    """Reads tensors in the background, and hands their numbers back in order, each with the label that it was given.

    One thread, usually the training thread, calls all the methods. The queue's own thread only waits for snapshots.
    It starts at the first read and ends when the queue is collected.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trackhub-reader")
        self._reads: deque[tuple[Label, Future[Numbers] | None]] = deque()

    def __len__(self) -> int:
        return len(self._reads)

    def put(self, label: Label, tensors: Sequence[Tensor]) -> None:
        """Start to read the values that the tensors hold now. With no tensors, the label only keeps its turn."""
        read = self._thread.submit(Snapshot(tensors).wait) if tensors else None
        self._reads.append((label, read))

    def is_waiting(self) -> bool:
        """Return whether the oldest read is still under way."""
        if not self._reads:
            return False
        _, read = self._reads[0]
        return read is not None and not read.done()

    def take(self, *, wait: bool = False) -> Iterator[tuple[Label, Numbers]]:
        """Remove and yield the reads that have arrived, oldest first. With `wait`, block until all have."""
        while self._reads and (wait or not self.is_waiting()):
            label, read = self._reads.popleft()
            yield label, [] if read is None else read.result()


class DeferredCheck:
    """Finds the first step that raised a flag on any rank, without making a step wait for a device or a rank.

    A flag is a number or a 0-d tensor, and anything but zero is raised. A host number in a single process is judged
    at once. Other flags are sent `interval` steps at a time. With several ranks a batch is judged when the next one
    is sent, so that every rank gets the answer in the same call.
    """

    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._unsent: list[tuple[int, float | Tensor]] = []
        self._sent: ReadQueue[Sequence[int]] = ReadQueue()  # At most one batch, labelled with its iterations.

    @cached_property
    def _is_single_process(self) -> bool:
        # Asked once, at the first step: asking takes longer than the check.
        return group_size() == 1

    def check(self, iteration: int, flag: float | Tensor) -> int | None:
        """Add this step's flag. Returns the iteration of the first raised flag, once that is known."""
        if self._is_single_process and isinstance(flag, float):
            return iteration if flag else None
        self._unsent.append((iteration, flag))
        if len(self._unsent) < self._interval:
            return None
        if self._is_single_process and self._sent.is_waiting():
            return None
        raised_at = self._receive()
        if raised_at is None:
            self._send()
        return raised_at

    def settle(self) -> int | None:
        """Like `check`, but wait for the answer on every flag so far. Every rank must call this."""
        raised_at = self._receive()
        if raised_at is None and self._unsent:
            self._send()
            raised_at = self._receive()
        return raised_at

    def _send(self) -> None:
        iterations, flags = zip(*self._unsent, strict=True)
        self._unsent = []
        self._sent.put(iterations, [all_reduce(_stack(flags))])

    def _receive(self) -> int | None:
        for iterations, (flags,) in self._sent.take(wait=True):
            for iteration, flag in zip(iterations, flags, strict=True):
                if flag:
                    self._unsent = []
                    return iteration
        return None


def _stack(values: Sequence[float | Tensor]) -> Tensor:
    """Return numbers and 0-d tensors as one float32 vector, placed where reducing it over the ranks needs no wait."""
    device: torch.device | str | None = next((value.device for value in values if isinstance(value, Tensor)), None)
    if device is None:
        device = group_device() if group_size() > 1 else "cpu"
    # A fill is queued like any kernel, where a copy from the host may wait.
    parts = [value if isinstance(value, Tensor) else torch.full((), value, device=device) for value in values]
    return torch.stack([part.to(device, torch.float32) for part in parts])
