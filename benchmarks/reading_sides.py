"""What the group `reading` measures. This runs on today's code and on the release's, so it uses only public names."""

import contextlib
import io
import json
import re
import sys
import time
from pathlib import Path

import numpy as np

import trackhub
from trackhub.cli.main import main


def logger_for(run):
    return trackhub.HubLogger([], run_dir=run, provenance=False, close_timeout=600)


def write(run, keys, steps, dtype="float64"):
    """Random values, which compress least."""
    names = ["validation/loss", *(f"grad_norm/layers.{index // 10}.part_{index % 10}" for index in range(keys - 1))]
    rng = np.random.default_rng(0)
    with logger_for(run) as logger:
        for first in range(0, steps, 100):
            for step, row in enumerate(rng.random((min(100, steps - first), keys), dtype).tolist(), first):
                logger.log_metrics(dict(zip(names, row, strict=True)), step)
    return sum(path.stat().st_size for path in Path(run, "journal").iterdir()) / keys / steps


def write_media(run, count):
    rows = [[row, "some words " * 40] for row in range(200)]
    with logger_for(run) as logger:
        for step in range(100_000):
            logger.log_metrics({"validation/loss": 0.5}, step)
        for step in range(count):
            logger.log_image("sample", np.zeros((4, 4)), step)
            if step % 10 == 0:
                logger.log_table("samples", rows, step, columns=["id", "text"])


def resume(run, first, attempts):
    """Each attempt logs 60 steps, of which the next takes 10 back."""
    for attempt in range(first, first + attempts):
        with logger_for(run) as logger:
            logger.rewind(50 * attempt)
            for step in range(50 * attempt + 1, 50 * attempt + 61):
                logger.log_metrics({"validation/loss": 1 / step}, step)


def log_call(run, keys):
    """The seconds in one call, in bursts that leave the recorder time to keep up."""
    values, seconds = {f"value_{index}": index / 7 for index in range(keys)}, []
    with logger_for(run) as logger:
        for first in range(0, 100_000, 500):
            started = time.perf_counter()
            for step in range(first, first + 500):
                logger.log_metrics(values, step)
            seconds.append((time.perf_counter() - started) / 500)
            time.sleep(0.01)
    return float(np.mean(seconds))


def read(run, keys=None):
    return sum(map(len, trackhub.read_run(run, keys=keys).scalars.values()))


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()):
        return main(list(words))


if __name__ == "__main__":
    tiny, function, arguments = json.loads(sys.argv[1])
    write(tiny, 1, 10)  # Imports are made before the clock starts.
    read(tiny), command("compare", tiny), command("ls", tiny)
    started = time.perf_counter()
    result = globals()[function](*arguments)
    seconds = time.perf_counter() - started
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())  # `getrusage` would count the parent's.
    print(json.dumps({"seconds": seconds, "megabytes": int(peak[1]) / 1000, "result": result}))
