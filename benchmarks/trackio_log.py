"""Trackio's own `log` beside ours, into the same kind of store."""

import os
import sys

from benchmarks.workloads import SCALARS, stopwatch


def trackio():
    from benchmarks.harness import versus

    targets = {"loop": 5, "total": 1}
    versus("Trackio, empty step", "trackio_log.log", (10_000, 10_000), targets, peer="trackio")


def log(side, steps):
    os.environ["TRACKIO_DIR"] = os.path.abspath("store")
    import trackio

    import trackhub

    if side == "trackhub":
        logger = trackhub.HubLogger({"trackio": {"project": "bench"}})
        log_values, finish = logger.log_metrics, logger.close
    else:
        trackio.init("bench", auto_log_gpu=False, auto_log_cpu=False)
        log_values, finish = trackio.log, trackio.finish
    result = {}
    with stopwatch(result, "total", steps):
        with stopwatch(result, "loop", steps):
            for step in range(steps):
                log_values(SCALARS, step)
        finish()
    (run,) = trackio.SQLiteStorage.get_run_records("bench")
    found = sum(name in SCALARS for row in trackio.SQLiteStorage.get_logs("bench", run_id=run["id"]) for name in row)
    if found != steps * len(SCALARS):
        sys.exit(f"Trackio holds {found} of {steps * len(SCALARS)} points")
    return result
