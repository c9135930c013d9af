"""GPU memory and load."""

import gc
from typing import Any

import torch

from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.support.notices import WarnOnce


class GpuInfo:
    """Publishes `gpu:0 mem(%)` and `gpu:0 util(%)` for each GPU of the job, numbered as in `cuda:0`."""

    def __init__(self) -> None:
        try:
            import pynvml
        except ImportError as error:
            raise ModuleNotFoundError("GPU statistics need NVML's bindings: pip install nvidia-ml-py") from error
        from trackhub.support.gpus import job_gpus

        try:
            self._gpus = job_gpus()
        except pynvml.NVMLError as error:
            raise RuntimeError(f"GPU statistics need an NVIDIA GPU and its driver; NVML says: {error}") from error
        if not self._gpus:
            raise RuntimeError("GPU statistics need an NVIDIA GPU, and NVML finds none that this job may use")
        self._nvml = pynvml
        self._warn = WarnOnce()

    def attach(self, engine: Engine, name: str = "gpu", event_name: Any = Events.ITERATION_COMPLETED) -> None:
        """Update the figures on this event, with `name` in the place of "gpu"."""
        engine.add_event_handler(event_name, self.completed, name)

    def completed(self, engine: Engine, name: str) -> None:
        """Put the present figures in `engine.state.metrics`."""
        for index, gpu in self._gpus.items():
            for label, query in (("mem(%)", self._memory), ("util(%)", self._load)):
                key = f"{name}:{index} {label}"
                try:
                    engine.state.metrics[key] = query(gpu)
                except self._nvml.NVMLError as error:  # A partitioned GPU, for one, reports no load.
                    engine.state.metrics.pop(key, None)
                    self._warn(f"NVML cannot tell {key}: {error}", key)

    def _memory(self, gpu: Any) -> int:
        memory = self._nvml.nvmlDeviceGetMemoryInfo(gpu)
        return int(100 * memory.used / memory.total)

    def _load(self, gpu: Any) -> int:
        return int(self._nvml.nvmlDeviceGetUtilizationRates(gpu).gpu)


def empty_cuda_cache(_: Engine | None = None) -> None:
    """Hand unused CUDA memory back to the driver, including that of tensors which only garbage still holds."""
    gc.collect()
    torch.cuda.empty_cache()
