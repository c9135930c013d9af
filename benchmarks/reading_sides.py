"""What reading.py and many.py measure. This runs on today's code and the release's, and uses names that both have."""

import contextlib
import io
import json
import os
import re
import shutil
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


def write_sweep(folder, runs):
    """A hundred runs are logged and delivered to TensorBoard, and the others are copies of those."""
    for index in range(runs):
        if index >= 100:
            copy_run(f"{folder}/{index % 100}", f"{folder}/{index}")
            continue
        params = {"lr": 10 ** -(index % 5), "width": 2 ** (index % 4), "seed": index}
        with trackhub.HubLogger(["tensorboard"], run_dir=f"{folder}/{index}", params=params) as logger:
            for step in range(100):
                logger.log_metrics({"training/loss": 1 / (step + 1), "validation/loss": index / (step + 1)}, step)


def copy_run(run, copy):
    """The copy has a name of its own, and shares the other files."""
    shutil.copytree(run, copy, copy_function=os.link)
    manifest = Path(copy, "run.json")
    content = json.loads(manifest.read_text()) | {"name": Path(copy).name}
    manifest.unlink()
    manifest.write_text(json.dumps(content))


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


def idle_looks(command, folder):
    """The CPU seconds of a look at runs that have all been read, with `watch`'s table or `serve`'s answer."""
    from trackhub.analysis.watching import DEFAULT_EVENTS, Triggers, Watch
    from trackhub.cli.board import Board
    from trackhub.report import live

    live.FRESH_SECONDS, live.READING_SECONDS = 0, 1e9
    watch, board = Watch([folder], Triggers.parse([DEFAULT_EVENTS])), Board(None, is_live=True)
    library = live.Library([folder])
    revision, seconds = 0, []
    for _ in range(12):
        started = time.process_time()
        if command == "watch":
            watch.look()
            with contextlib.redirect_stdout(io.StringIO()):
                board.show(list(watch.runs.values()))
        else:
            revision = library.state(revision)["revision"]
        seconds.append(time.process_time() - started)
    return float(np.mean(seconds[2:]))


if __name__ == "__main__":
    tiny, function, arguments = json.loads(sys.argv[1])
    write(tiny, 1, 10)  # Imports are made before the clock starts.
    read(tiny), command("compare", tiny), command("ls", tiny)
    started, used = time.perf_counter(), time.process_time()
    result = globals()[function](*arguments)
    times = {"seconds": time.perf_counter() - started, "cpu": time.process_time() - used}
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())  # `getrusage` would count the parent's.
    print(json.dumps({**times, "megabytes": int(peak[1]) / 1000, "result": result}))
