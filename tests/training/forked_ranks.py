"""Real gloo ranks that are forked from one process, which spares each of them the import of torch."""

import datetime
import json
import multiprocessing
import os
import subprocess
import sys
import traceback
from pathlib import Path

import torch


def run_on_ranks(ranks, cases):
    """Run the cases, by name, on a new group. Each rank notes "ok" or the traceback, and ends at its first failure."""

    def main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        timeout = datetime.timedelta(seconds=120)
        torch.distributed.init_process_group("gloo", meeting.as_uri(), timeout, world_size=ranks, rank=rank)
        for name, case in cases.items():
            outcome = "ok"
            try:
                case()
                torch.distributed.barrier()
            except BaseException:
                outcome = traceback.format_exc()
            with Path(f"outcomes-{ranks}-{rank}.jsonl").open("a") as file:
                print(json.dumps([name, outcome]), file=file)
            if outcome != "ok":
                return

    meeting = Path(f"meeting-{ranks}").absolute()
    processes = [multiprocessing.get_context("fork").Process(target=main, args=[rank]) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def launch(module, folder):
    """Run a module that calls `run_on_ranks`, and return every rank's outcome by the name of the case."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    job = subprocess.run([sys.executable, "-m", module], cwd=folder, env=environment, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    outcomes = {}
    for path in sorted(folder.glob("outcomes-*")):
        for name, outcome in map(json.loads, path.read_text().splitlines()):
            outcomes.setdefault(name, []).append(outcome)
    return outcomes
