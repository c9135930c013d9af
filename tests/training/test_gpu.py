"""The readings come from a fake of NVML here; test_cuda.py asks the real one."""

import sys
from types import SimpleNamespace

import pynvml
import pytest

from tests.training.toys import echo
from trackhub import GpuInfo, TrackhubWarning, setup_common_training_handlers


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def test_memory_and_load_of_each_gpu(monkeypatch):
    fakes = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(used=gpu + 1, total=4),
        "nvmlDeviceGetUtilizationRates": lambda gpu: unsupported() if gpu else SimpleNamespace(gpu=90),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    engine = echo()
    setup_common_training_handlers(engine, with_gpu_stats=True, log_every_iters=2, with_pbars=False)
    with pytest.warns(TrackhubWarning, match="gpu:1 util") as caught:
        assert engine.run(range(4)).metrics == {"gpu:0 mem(%)": 25, "gpu:0 util(%)": 90, "gpu:1 mem(%)": 50}
    assert len(caught) == 1


def test_without_a_driver(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    with pytest.raises(RuntimeError, match="NVIDIA GPU and its driver"):
        GpuInfo()


def test_without_the_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(ModuleNotFoundError, match="pip install nvidia-ml-py"):
        GpuInfo()
