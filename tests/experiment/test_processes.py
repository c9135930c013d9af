import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.experiment.project import OPTIONS, assert_same_run, checkpoint
from trackhub import read_run, run_experiment

TWO_RANKS = """
import sys
import torch
import trackhub
from trackhub.cli.main import main

def fail(trainer):
    trainer.add_event_handler(trackhub.Events.ITERATION_STARTED(once=7), lambda: 1 / 0)

flags = ["--engine.save_every_iters", "3", "--exp.resume", "auto"]
torch.distributed.init_process_group("gloo")
try:
    trackhub.run_experiment(sys.argv[1], [*flags, "--exp.dir", "resumed"], setup=fail)
except ZeroDivisionError:
    torch.distributed.barrier()
    code = main(["run", sys.argv[1], *flags, "--exp.dir", "resumed"])
torch.distributed.destroy_process_group()
sys.exit(code)
"""


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=500)


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rendezvous = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    job = python("-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, *arguments)
    assert job.returncode == 0, job.stderr
    return job


@pytest.fixture(autouse=True)
def on_the_cpu(options):
    options.write_text(OPTIONS + "misc: {cuda: false}")


def test_a_kill_a_sigterm_and_auto_end_where_an_unbroken_run_does(options):
    flags = ["--engine.import", "toy:stop", "--engine.save_every_iters", "4", "--exp.resume", "auto"]
    Path("project/killed.yaml").write_text("__include__: options.yaml\nengine: {at: 11}")
    job = python("-m", "trackhub", "run", "project/killed.yaml", *flags)
    assert job.returncode == -signal.SIGKILL, job.stderr
    assert checkpoint("run")["trainer"]["iteration"] == 8

    Path("project/ended.yaml").write_text("__include__: options.yaml\nengine: {at: 14, by: SIGTERM}")
    job = python("-m", "trackhub", "run", "project/ended.yaml", *flags, "--views.enabled")
    assert job.returncode == 128 + signal.SIGTERM, job.stderr
    assert (checkpoint("run")["trainer"]["iteration"], read_run("run").status) == (14, "killed")
    assert '"killed"' in Path("run/view.html").read_text()

    run_experiment(options, flags)
    run_experiment(options, ["--exp.dir", "unbroken"])
    assert_same_run("run", "unbroken")


def test_two_ranks_make_one_run_and_resume_exactly(options):
    options.write_text(options.read_text().replace("batch_size: 8", "batch_size: 7"))
    job = torchrun("-m", "trackhub", "run", options, "--optimizer.lr", "5e-2")
    run = read_run("run")
    assert (run.status, len(run.start_times), job.stdout.count("epoch 3/3  eval")) == ("finished", 1, 1)
    assert run.scalars["validation/loss"].steps.tolist() == [4, 8, 12]
    alone = run_experiment(options, {"exp.resume": "last", "dataset.train_split": None}).metrics
    for name in ("loss", "accuracy_top1"):  # 21 examples do not divide by two, and none may count twice.
        assert alone[name] == pytest.approx(run.scalars[f"validation/{name}"].values[-1], rel=1e-5)

    Path("two_ranks.py").write_text(TWO_RANKS)
    torchrun("two_ranks.py", options)
    assert_same_run("run", "resumed")
