"""Programs that know nothing of trackhub, with `trackhub exec` and without."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.workloads import SCALARS

EXEC = [sys.executable, "-m", "trackhub", "exec", "--"]
PROGRAM = """
import sys, time
{opening}
started = time.perf_counter()
for step in range({steps}):
    {call}
print((time.perf_counter() - started) / {steps})
{closing}
"""
CALLS = {
    "wandb.log": ("import wandb; wandb.init(id='a', mode='offline')", f"wandb.log({SCALARS})", "wandb.finish()"),
    "add_scalar": (
        "from torch.utils.tensorboard import SummaryWriter; writer = SummaryWriter('logs')",
        f"for tag, value in {SCALARS}.items(): writer.add_scalar(tag, value, step)",
        "writer.close()",
    ),
}


def unchanged():
    from benchmarks.harness import measure, show, versus

    pairs = measure("unchanged.starts")
    show("exec adds to a program's start", [(below - plain) * 1e3 for plain, below in pairs], " ms", most=100)
    for call in CALLS:
        versus(f"An unchanged {call}", "unchanged.loop", (10_000, 3000), {"loop": 5}, peer="real", call=call)


def starts(samples=30):
    """Return pairs of the seconds until a program's first line runs, without `exec` and with it."""

    def seconds(prefix):
        started = time.time()
        done = subprocess.run([*prefix, sys.executable, "-c", "import time; print(time.time())"], capture_output=True)
        return float(done.stdout) - started

    return [(seconds([]), seconds(EXEC)) for _ in range(samples)]


def loop(side, steps, call):
    """Under `exec` the run goes to the tracker that it went to without."""
    from tests.backends.readers import read_tensorboard, read_wandb

    opening, line, closing = CALLS[call]
    Path("program.py").write_text(PROGRAM.format(opening=opening, steps=steps, call=line, closing=closing))
    command = [*(EXEC if side == "trackhub" else []), sys.executable, "program.py"]
    environment = os.environ | {"TRACKHUB_BACKENDS": "wandb" if call == "wandb.log" else ""}
    seconds = json.loads(subprocess.check_output(command, env=environment))
    if side == "trackhub":
        stored = read_wandb("runs/uncategorized/a", "a") if call == "wandb.log" else read_tensorboard("logs")
        if (found := sum(len(stored.scalars[key]) for key in SCALARS)) != steps * len(SCALARS):
            sys.exit(f"the tracker holds {found} of {steps * len(SCALARS)} points")
    return {"loop": seconds}
