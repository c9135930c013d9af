"""`make gpu`: every test that is marked `cuda`, and a training step beside ignite's and a bare loop's.

It installs nothing, and needs only pytest, pytorch-ignite and the core's dependencies. Without a GPU it is a rehearsal.
"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import chdir, redirect_stderr
from itertools import repeat
from pathlib import Path
from statistics import median

from tests.quiet import ROOT, stay_on_loopback

TESTS_SECONDS = 330
ROUNDS = 5
TURN_SECONDS = 2.0
"""About how long each loop runs in each round."""


def declare_entry_points(folder):
    """Let a checkout that is not installed find its bindings."""
    try:
        importlib.metadata.distribution("trackhub-ml")
    except importlib.metadata.PackageNotFoundError:
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        info = folder / "trackhub_ml-0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: trackhub-ml\nVersion: 0\n")
        with (info / "entry_points.txt").open("w") as file:
            for group, points in project["entry-points"].items():
                print(f"[{group}]", *(f"{name} = {target}" for name, target in points.items()), sep="\n", file=file)
        sys.path.append(str(folder))
        os.environ["PYTHONPATH"] += os.pathsep + str(folder)


def run_tests():
    """Only the files with such tests are collected, since others import the trackers' SDKs."""
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda", "-p", "no:cacheprovider", *files]
    try:
        return subprocess.run(command, cwd=ROOT, timeout=TESTS_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"The tests did not end within {TESTS_SECONDS} s.")
        return False


def large_model(device):
    """A transformer, its optimizer, a loss and a batch. The rehearsal's is a miniature."""
    import torch
    from torch import nn

    width, depth, shape = (1024, 8, (16, 256)) if device == "cuda" else (64, 2, (4, 32))
    layers = [nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(depth)]
    model = nn.Sequential(*layers).to(device)
    batch = torch.randn(*shape, width, device=device), torch.randn(*shape, width, device=device)
    return model, torch.optim.SGD(model.parameters(), lr=1e-5), nn.MSELoss(), batch


def loops(model, optimizer, loss_fn, batch, device):
    """Each takes a number of steps, and keeps the loss of every one."""
    import ignite.contrib.engines.common
    import ignite.engine

    import trackhub

    def bare(steps):
        losses = []
        for x, y in repeat(batch, steps):
            optimizer.zero_grad()
            loss = loss_fn(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        yield len(losses)

    def theirs(steps):
        trainer, losses = ignite.engine.create_supervised_trainer(model, optimizer, loss_fn, device), []
        ignite.contrib.engines.common.setup_common_training_handlers(trainer, output_names=["loss"], **options)
        trainer.add_event_handler("ITERATION_COMPLETED", lambda: losses.append(trainer.state.output))
        trainer.run([batch] * steps)
        yield len(losses)

    def ours(steps):
        trainer = trackhub.create_supervised_trainer(model, optimizer, loss_fn, device)
        trackhub.setup_common_training_handlers(trainer, output_names=["loss"], **options)
        with trackhub.setup_logging(trainer, optimizer, log_every_iters=1, backends=[], provenance=False) as logger:
            yield "begin"
            trainer.run([batch] * steps)
            yield "end"
        yield len(trackhub.read_run(logger.run_dir).scalars["training/loss"].steps)

    options = {"clear_cuda_cache": False}
    return {"bare": bare, "ignite": theirs, "trackhub": ours}


def seconds_a_step(loop, steps, wait):
    """Opening and closing a logger are left out."""
    wait()
    started, ended, kept = time.perf_counter(), None, None
    for kept in loop(steps):
        wait()
        if kept == "begin":
            started = time.perf_counter()
        else:
            ended = ended or time.perf_counter()
    if kept != steps:
        sys.exit(f"{loop.__name__} kept {kept} of {steps} losses")
    return (ended - started) / steps


def compare(label, workload, device):
    import torch

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    sides, turn = loops(*workload(device), device), TURN_SECONDS if device == "cuda" else TURN_SECONDS / 10
    with Path("bars.txt").open("w") as bars, redirect_stderr(bars):
        for loop in sides.values():
            seconds_a_step(loop, 10, wait)
        steps = max(10, int(turn / seconds_a_step(sides["bare"], 10, wait)))
        rounds = [{name: seconds_a_step(loop, steps, wait) for name, loop in sides.items()} for _ in range(ROUNDS)]
    cells = [label, f"{median(each['bare'] for each in rounds) * 1e3:.2f} ms"]
    for name in ("ignite", "trackhub"):
        ratios = [each[name] / each["bare"] for each in rounds]
        cells.append(f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    print("|", " | ".join(cells), "|", flush=True)


def main():
    started = time.monotonic()
    stay_on_loopback()
    import torch

    from benchmarks.workloads import mlp

    device = "cuda" if torch.cuda.is_available() else "cpu"
    rehearsal = "A rehearsal on the CPU: the tests skip, and these figures say nothing about a GPU."
    where = torch.cuda.get_device_name() if device == "cuda" else rehearsal
    print(where, flush=True)
    with tempfile.TemporaryDirectory(prefix="trackhub-gpu-") as folder, chdir(folder):
        declare_entry_points(Path(folder))
        passed = run_tests()
        print(f"\nA step's time beside the bare loop's: the median and range of {ROUNDS} rounds.\n")
        print("| Model | Bare, with `.item()` | ignite | trackhub |\n|---|---|---|---|")
        compare("Small (MLP)", mlp, device)
        compare("Large (transformer)", large_model, device)
    print(f"\ntorch {torch.__version__}, {time.monotonic() - started:.0f} s in all. {where}")
    sys.exit(0 if passed else "Tests have failed.")


if __name__ == "__main__":
    main()
