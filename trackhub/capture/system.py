"""Sampling the machine in the background: CPU, memory, disk and GPUs."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import psutil

from trackhub.capture.recorder import Recorder
from trackhub.journal.folder import RunFolder
from trackhub.journal.records import SystemMetrics
from trackhub.runs.overview_reader import read_overview
from trackhub.support.notices import BackgroundThread, WarnOnce
from trackhub.support.waiting import Flag

FIRST_INTERVAL = 1.0
GIB = 2**30

Readings = dict[str, float]


class SystemSampler:
    """Puts a `SystemMetrics` record into the recorder every `interval` seconds, from a thread of its own.

    A record's step is the run's age in seconds, which goes on rising through a resume. No reading uses CUDA, so none
    waits for a device or starts a context on one.
    """

    def __init__(self, recorder: Recorder, folder: RunFolder, interval: float, prefix: str) -> None:
        self._recorder = recorder
        self._folder = folder
        self._prefix = f"system/{prefix}"
        self._last_steps: dict[str, int] = {}
        """By the run, since the attempt may turn out to start a new one."""
        self._interval = interval
        self._process = psutil.Process()
        self._stopped = Flag()
        self._warn = WarnOnce()
        BackgroundThread("system", self._run).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        gpus: dict[int, Any] | None = {}
        self._processor()  # A load is measured from the call before.
        pause = min(FIRST_INTERVAL, self._interval)
        while not self._stopped.wait(pause):
            pause = self._interval
            readings: Readings = {}
            for read in (self._processor, self._memory, self._disk):
                with suppress(OSError, psutil.Error):  # A container may hide some.
                    readings |= read()
            if gpus == {}:  # They may be known only once torch has started CUDA.
                gpus = self._find_gpus()
            for index, gpu in (gpus or {}).items():
                readings |= {f"gpu{index}/{name}": value for name, value in _gpu_readings(gpu)}
            with suppress(OSError, ValueError):  # The run may be between two places.
                self._record(readings)

    def _record(self, readings: Readings) -> None:
        now = time.time()
        run = self._folder.read_manifest()
        if run.id not in self._last_steps:
            earlier = read_overview(self._folder).readings.get(f"{self._prefix}cpu_percent")
            self._last_steps[run.id] = earlier.last.step if earlier else -1
        last_step = self._last_steps[run.id]
        step = self._last_steps[run.id] = max(last_step + 1, round(now - run.created))  # A clock may be behind.
        if not self._stopped.is_set():
            values = {self._prefix + name: float(value) for name, value in readings.items()}
            self._recorder.put(SystemMetrics(now, step, values))

    def _processor(self) -> Readings:
        return {"cpu_percent": psutil.cpu_percent(), "process_cpu_percent": self._process.cpu_percent()}

    def _memory(self) -> Readings:
        return {
            "memory_percent": psutil.virtual_memory().percent,
            "process_memory_gib": self._process.memory_info().rss / GIB,
        }

    def _disk(self) -> Readings:
        usage = psutil.disk_usage(str(self._folder.path))
        return {"disk_percent": usage.percent, "disk_free_gib": usage.free / GIB}

    def _find_gpus(self) -> dict[int, Any] | None:
        """Return None if there is no use in asking again."""
        import pynvml

        from trackhub.support.gpus import job_gpus

        try:
            return job_gpus(may_start_cuda=False)
        except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
            return None
        except pynvml.NVMLError as error:
            self._warn(f"system metrics leave out the GPUs, since NVIDIA's driver says: {error}")
            return None


def _gpu_readings(gpu: Any) -> Iterator[tuple[str, float]]:
    import pynvml

    def memory_percent() -> float:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu)
        return float(100 * memory.used / memory.total)

    readers: dict[str, Callable[[], float]] = {
        "utilization_percent": lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "memory_percent": memory_percent,
        "memory_gib": lambda: pynvml.nvmlDeviceGetMemoryInfo(gpu).used / GIB,
        "power_watts": lambda: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        "temperature_celsius": lambda: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    }
    for name, read in readers.items():
        with suppress(pynvml.NVMLError):  # Not every card has every reading.
            yield name, read()
