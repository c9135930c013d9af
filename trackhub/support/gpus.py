"""Finding the job's own NVIDIA GPUs through NVML, which starts no CUDA context."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pynvml


def job_gpus(*, may_start_cuda: bool = True) -> dict[int, Any]:
    """Return NVML's handle for each GPU that the job can use. Raises `NVMLError` without a working driver.

    Under `CUDA_VISIBLE_DEVICES` they have the job's own numbers, as in `cuda:0`, and otherwise those of `nvidia-smi`.
    Among several models CUDA puts the fastest first, so torch is asked. There is no answer until it has started CUDA.
    """
    pynvml.nvmlInit()
    allowed = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):  # The count includes GPUs that are denied or lost.
            allowed[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
    listing = os.environ.get("CUDA_VISIBLE_DEVICES")
    is_numbered = listing is None or listing[:1].isdecimal()
    if is_numbered and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and _are_mixed(allowed.values()):
        listing = _listing_of_torch(may_start_cuda)
    if listing is None:
        return allowed
    visible = {}
    for number, name in enumerate(listing.split(",")):
        gpu = _named(name.strip(), list(allowed.values()))
        if gpu is None:  # CUDA stops at the first entry that names none.
            break
        visible[number] = gpu
    return visible


def _are_mixed(gpus: Iterable[Any]) -> bool:
    names = set()
    for gpu in gpus:
        with suppress(pynvml.NVMLError):  # One that does not answer must not hide the others.
            names.add(pynvml.nvmlDeviceGetName(gpu))
    return len(names) > 1


def _listing_of_torch(may_start_cuda: bool) -> str:
    """Return the UUIDs of `cuda:0`, `cuda:1` and so on, as `CUDA_VISIBLE_DEVICES` would list them."""
    cuda: Any = sys.modules.get("torch.cuda")  # Another thread may be importing it.
    if not hasattr(cuda, "is_initialized") or not (may_start_cuda or cuda.is_initialized()):
        return ""
    return ",".join(f"GPU-{cuda.get_device_properties(index).uuid}" for index in range(cuda.device_count()))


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
