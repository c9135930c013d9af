"""Finding the job's own NVIDIA GPUs through NVML, which starts no CUDA context."""

import os
from contextlib import suppress
from typing import Any

import pynvml


def job_gpus() -> dict[int, Any]:
    """Return NVML's handle for each GPU that the job can use. Raises `NVMLError` without a working driver.

    Under `CUDA_VISIBLE_DEVICES` they have the job's own numbers, as in `cuda:0`, and otherwise those of `nvidia-smi`.
    """
    pynvml.nvmlInit()
    allowed = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):  # The count includes GPUs that are denied or lost.
            allowed[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
    listing = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listing is None:
        return allowed
    visible = {}
    for number, name in enumerate(listing.split(",")):
        gpu = _named(name.strip(), list(allowed.values()))
        if gpu is None:  # CUDA stops at the first entry that names none.
            break
        visible[number] = gpu
    return visible


def _named(name: str, allowed: list[Any]) -> Any:
    """Return the GPU that an index, a UUID or the start of one names. CUDA counts only those that it may use."""
    if name.isdecimal():
        return allowed[int(name)] if int(name) < len(allowed) else None
    with suppress(pynvml.NVMLError):
        if name.startswith("MIG-"):
            return pynvml.nvmlDeviceGetHandleByUUID(name)
        if name.startswith("GPU-"):
            matches = [gpu for gpu in allowed if pynvml.nvmlDeviceGetUUID(gpu).startswith(name)]
            return matches[0] if len(matches) == 1 else None
    return None
