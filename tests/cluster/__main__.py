"""`make cluster`: the job script of docs/clusters.md on a real Slurm, and torchrun on two hosts. It needs root."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.cluster.slurm import HOSTS, enter_private_network, running, shell, slurm, two_hosts, wait_for
from tests.helpers import curve
from tests.quiet import ROOT, stay_on_loopback
from trackhub import read_run

STEPS = list(range(1, 301))
TASK = """
import os, sys, trackhub
task = int(os.environ["SLURM_PROCID"])
with trackhub.HubLogger(run_dir=sys.argv[1].format(task)) as logger:
    logger.log_metrics({"task": task}, 1)
"""


class Training:
    """One run of train.py, over all its starts."""

    def __init__(self, name):
        self.folder, self._notes = Path("runs", name), Path("runs", f"{name}-notes")
        self._notes.mkdir(parents=True)
        (self._notes / "steps").touch()

    def steps(self):
        return [int(step) for step in (self._notes / "steps").read_text().split()]

    def hurry(self):
        (self._notes / "hurry").touch()

    def wait_until_under_way(self):
        wait_for(lambda: len(self.steps()) >= 3, f"{self.folder} to train")

    def check_stopped(self):
        """The checkpoint is that of the last step that was made, and the run is closed."""
        last = self.steps()[-1]
        saved = [path.name for path in (self.folder / "checkpoints").iterdir()]
        assert (saved, last < STEPS[-1]) == ([f"training_checkpoint_{last}.pt"], True), (saved, last)
        assert read_run(self.folder).status == "killed"
        return last

    def check_finished(self, starts):
        """No step is missing or was made twice. Returns the losses."""
        run = read_run(self.folder)
        loss = run.scalars["training/loss"]
        assert (run.status, len(run.start_times)) == ("finished", starts), (run.status, run.start_times)
        assert loss.steps.tolist() == self.steps() == STEPS
        return loss.values.tolist()


def submit(name, *options):
    return shell("sbatch", "--parsable", f"--job-name={name}", *options, "job.sh")


def state_of(job):
    return set(shell("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T").split())


def wait_for_end(job):
    wait_for(lambda: not state_of(job) & {"PENDING", "RUNNING", "COMPLETING"}, f"job {job} to end")
    return state_of(job)


def check_as_unbroken(losses):
    """Compare with the array's first task, which has the same seed, if that has run."""
    if not Path("runs/array-0").exists():
        return "no unbroken run to compare with"
    assert losses == read_run("runs/array-0").scalars["training/loss"].values.tolist()
    return "every loss equals the unbroken run's"


def array():
    tasks = [Training(f"array-{index}") for index in range(2)]
    for task in tasks:
        task.hurry()
    assert wait_for_end(submit("array", "--array=0-1")) == {"COMPLETED"}
    assert tasks[0].check_finished(starts=1) != tasks[1].check_finished(starts=1)
    return "each task has a whole run of its own"


def requeue():
    training, job = Training("requeue-0"), submit("requeue")
    training.wait_until_under_way()
    shell("scontrol", "requeue", job)
    wait_for(lambda: state_of(job) == {"PENDING"}, "the job to be queued again")
    stopped = training.check_stopped()
    training.hurry()
    shell("scontrol", "update", f"JobId={job}", "StartTime=now")  # Or it would wait two minutes.
    assert wait_for_end(job) == {"COMPLETED"}
    return f"saved at step {stopped}; {check_as_unbroken(training.check_finished(starts=2))}"


def time_limit():
    training, job = Training("limit-0"), submit("limit", "--time=60")
    training.wait_until_under_way()
    elapsed_minutes = int(shell("squeue", "--noheader", f"--jobs={job}", "--format=%M").split(":")[0])
    shell("scontrol", "update", f"JobId={job}", f"TimeLimit={elapsed_minutes + 2}")  # The notice is due at once.
    wait_for_end(job)
    stopped = training.check_stopped()
    training.hurry()
    assert wait_for_end(submit("limit")) == {"COMPLETED"}
    return f"saved at step {stopped}; submitted again, {check_as_unbroken(training.check_finished(starts=2))}"


def submit_on_two_ranks(name, script):
    Path("two.sh").write_text(Path("job.sh").read_text().replace("=4 train.py", '=2 "$@"'))
    return shell("sbatch", "--parsable", f"--job-name={name}", "two.sh", script)


def validation():
    """A requeue in a long validation, which the next start makes up for."""
    training, job = Training("validation-0"), submit_on_two_ranks("validation", ROOT / "tests/cluster/validating.py")
    wait_for(Path("runs/validation-0-notes/validating").exists, "the job to validate")
    signalled = time.monotonic()
    shell("scontrol", "requeue", job)
    wait_for(lambda: state_of(job) == {"PENDING"}, "the job to be queued again")
    seconds = time.monotonic() - signalled
    assert os.listdir(training.folder / "checkpoints") == ["training_checkpoint_10.pt"]
    assert (read_run(training.folder).status, seconds < 30) == ("killed", True), seconds
    training.hurry()
    shell("scontrol", "update", f"JobId={job}", "StartTime=now")
    assert wait_for_end(job) == {"COMPLETED"}
    steps = {key: series.steps.tolist() for key, series in read_run(training.folder).scalars.items()}
    assert (steps["training/loss"], steps["validation/loss"]) == (list(range(1, 21)), [10, 20]), steps
    return f"saved and ended {seconds:.0f} s after the signal; the next start made up for that validation"


def sharded():
    """The example, through a requeue, with an alert set."""
    folder, alerts = Path("runs/sharded-0"), Path("alerts")
    folder.parent.mkdir(exist_ok=True)

    def start(name):
        return submit_on_two_ranks(name, ROOT / "examples/lab/sharded.py")

    alert = f'echo "$WATCH_EVENT $WATCH_STEP" >> {alerts}'
    with running("trackhub", "watch", "runs", "--exec", alert, stdout=subprocess.DEVNULL):
        job = start("sharded")
        wait_for(lambda: (folder / "run.json").exists() and read_run(folder).scalars, "the job to train")
        shell("scontrol", "requeue", job)
        wait_for(lambda: state_of(job) == {"PENDING"} and alerts.exists(), "the job to be queued again")
        stopped = max(int(series.steps[-1]) for series in read_run(folder).scalars.values())
        assert (folder / f"checkpoints/training_checkpoint_{stopped}.pt").is_dir()
        shell("scontrol", "update", f"JobId={job}", "StartTime=now")
        assert wait_for_end(job) == {"COMPLETED"}
        wait_for(lambda: "finished" in alerts.read_text(), "the second alert", 30)
    assert alerts.read_text().splitlines() == [f"killed {stopped}", "finished 640"]
    assert f"stopping on a signal at iteration {stopped}" in Path(f"slurm-{job}.out").read_text()

    assert wait_for_end(start("unbroken")) == {"COMPLETED"}
    for key in "training/loss", "validation/accuracy":
        assert set(curve(folder, key)) >= set(curve("runs/unbroken-0", key)), key
    return f"saved at step {stopped}, with an alert then and at the end; the curves equal the unbroken run's"


def plain_srun():
    for folder in ("runs/shared", "runs/own{}"):
        shell("srun", "--ntasks=3", "--output=srun.out", sys.executable, "-c", TASK, folder)
    runs = [read_run(f"runs/{name}") for name in ("shared", "own0", "own1", "own2")]
    seen = [(len(run.start_times), run.scalars["task"].values.tolist()) for run in runs]
    assert seen == [(1, [0]), (1, [0]), (1, [1]), (1, [2])], seen
    return "three tasks make one run in a shared folder, and three in their own"


def hosts():
    training = Training("hosts")
    environment = os.environ | {"TRACKHUB_RUN_DIR": str(training.folder), "GLOO_SOCKET_IFNAME": "cable"}
    with two_hosts() as prefixes, Path("hosts.out").open("w") as log, ExitStack() as stack:

        def start(node):
            meeting = ["--nnodes=2", f"--node-rank={node}", f"--master-addr={HOSTS[0]}", f"--local-addr={HOSTS[node]}"]
            command = [*prefixes[node], "torchrun", *meeting, "--nproc-per-node=2", "train.py"]
            return stack.enter_context(running(*command, env=environment, stdout=log, stderr=subprocess.STDOUT))

        nodes = [start(0), start(1)]
        training.wait_until_under_way()
        nodes[1].terminate()
        for node in nodes:
            node.wait(120)
        stopped = training.check_stopped()
        training.hurry()
        assert [node.wait(400) for node in [start(0), start(1)]] == [0, 0]
    outcome = check_as_unbroken(training.check_finished(starts=2))
    return f"a signal to the second host alone saved at step {stopped}; {outcome}"


CASES = {case.__name__: case for case in (validation, array, requeue, time_limit, sharded, plain_srun, hosts)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    chosen = parser.parse_args().only
    enter_private_network()
    stay_on_loopback()
    home = Path(tempfile.mkdtemp(prefix="trackhub-cluster-"))
    os.chdir(home)
    os.environ.update(HOME=str(home), GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    Path("job.sh").write_text(
        re.search(r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/clusters.md").read_text(), re.S)[1]
    )
    shutil.copy(ROOT / "tests/cluster/train.py", home)
    print(f"{shell('slurmd', '--version')}; after a failure, the logs stay in {home}", flush=True)
    with slurm(home / "slurm"):
        for name in chosen:
            started = time.monotonic()
            print(f"{name}: {CASES[name]()} ({time.monotonic() - started:.0f} s)", flush=True)
    shutil.rmtree(home)


main()
