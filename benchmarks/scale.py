"""Measurements of size. Each runs in a fresh process, so that its peak memory is its own."""

import os
import re
import sys
from pathlib import Path

from benchmarks.workloads import stopwatch


def measured(function):
    result = {}
    with stopwatch(result, "seconds"):
        function()
    # `getrusage` would count the parent's memory from before `exec`.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return result | {"megabytes": int(peak[1]) / 1000}


def write(run_dir, steps, keys, outage=False):
    import trackhub

    class Down(trackhub.Backend):
        def write_scalars(self, batch):
            raise ConnectionError("down")

    def log():
        names = [f"group_{index % 100}/value_{index}" for index in range(keys)]
        with trackhub.BaseLogger(*[Down()] * outage, run_dir=run_dir, close_timeout=0) as logger:
            for step in range(steps):
                logger.log_metrics(dict.fromkeys(names, 1 / (step + 1)), step)

    return measured(log)


def read(run_dir, points):
    import trackhub

    def count():
        found = sum(map(len, trackhub.read_run(run_dir).scalars.values()))
        if found != points:
            sys.exit(f"the run holds {found} of {points} points")

    return measured(count)


def command(words, output=None):
    from trackhub.cli.main import main

    result = measured(lambda: main(words) and sys.exit(f"trackhub {words[0]} failed"))
    return result | ({"file megabytes": os.path.getsize(output) / 1e6} if output else {})
