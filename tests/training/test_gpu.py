"""The readings come from a fake of NVML here; test_cuda.py asks the real one."""

import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from tests.servers import wait_for
from tests.training.toys import echo
from trackhub import GpuInfo, HubLogger, TrackhubWarning, read_run, setup_common_training_handlers


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def test_memory_and_load_of_each_gpu(monkeypatch):
    fakes = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetName": lambda gpu: "one model",
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(used=gpu + 1, total=4),
        "nvmlDeviceGetUtilizationRates": lambda gpu: unsupported() if gpu else SimpleNamespace(gpu=90),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    engine = echo()
    setup_common_training_handlers(engine, with_gpu_stats=True, log_every_iters=2, with_pbars=False)
    with pytest.warns(TrackhubWarning, match="gpu:1 util") as caught:
        assert engine.run(range(4)).metrics == {"gpu:0 mem(%)": 25, "gpu:0 util(%)": 90, "gpu:1 mem(%)": 50}
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("visible", "loads"),
    [
        (None, {0: 0, 2: 2, 3: 3}),
        ("2,0", {0: 3, 1: 0}),  # CUDA does not count the one that is denied.
        ("GPU-2", {0: 2}),
        ("0,-1,1", {0: 0}),
        ("", {}),
    ],
)
def test_only_the_jobs_own_gpus_count_and_a_denied_one_hides_no_other(visible, loads, monkeypatch):
    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return index

    fakes = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetName": lambda gpu: "one model",
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetUUID": lambda gpu: f"GPU-{gpu}abc",
        "nvmlDeviceGetMemoryInfo": lambda gpu: SimpleNamespace(used=1, total=4),
        "nvmlDeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=gpu),
        "nvmlDeviceGetPowerUsage": unsupported,
        "nvmlDeviceGetTemperature": unsupported,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with HubLogger(run_dir="run", system_metrics=1):
        wait_for(lambda: read_run("run").scalars)
    found = {key: curve.values[0] for key, curve in read_run("run").scalars.items() if "utilization" in key}
    assert found == {f"system/gpu{number}/utilization_percent": load for number, load in loads.items()}
    if loads:
        engine = echo()
        GpuInfo().attach(engine)
        metrics = engine.run([0]).metrics
        assert {number: metrics[f"gpu:{number} util(%)"] for number in loads} == loads
        assert len(metrics) == 2 * len(loads)


def test_among_several_models_the_numbers_are_those_of_torch(monkeypatch):
    fakes = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetName": lambda gpu: ["slow", "fast"][gpu],
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda gpu: f"GPU-{gpu}abc",
        "nvmlDeviceGetMemoryInfo": unsupported,
        "nvmlDeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=gpu),
        "nvmlDeviceGetPowerUsage": unsupported,
        "nvmlDeviceGetTemperature": unsupported,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid="1abc"))
    with HubLogger(run_dir="run", system_metrics=1):
        assert not any("gpu" in key for key in wait_for(lambda: read_run("run").scalars))
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        load = wait_for(lambda: read_run("run").scalars.get("system/gpu0/utilization_percent"))
    assert set(load.values) == {1}


def test_without_a_driver(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    with pytest.raises(RuntimeError, match="NVIDIA GPU and its driver"):
        GpuInfo()


def test_without_the_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(ModuleNotFoundError, match="pip install nvidia-ml-py"):
        GpuInfo()
