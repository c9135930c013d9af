"""`add_scalar` of torch's `SummaryWriter` beside the drop-in's."""

import sys

from benchmarks.workloads import SCALARS, stopwatch


def drop_ins():
    from benchmarks.harness import versus

    targets = {"loop": 10, "total": 1}
    versus("add_scalar, 10 a step", "drop_ins.add_scalar", (30_000, 3000), targets, peer="torch")


def add_scalar(side, steps):
    import torch.utils.tensorboard

    import trackhub.compat
    from tests.backends.readers import read_tensorboard

    writer = (trackhub.compat if side == "trackhub" else torch.utils.tensorboard).SummaryWriter("logs")
    result = {}
    with stopwatch(result, "total", steps):
        with stopwatch(result, "loop", steps):
            for step in range(steps):
                for tag, value in SCALARS.items():
                    writer.add_scalar(tag, value, step)
        writer.close()
    found = sum(map(len, read_tensorboard("logs").scalars.values()))
    if found != steps * len(SCALARS):
        sys.exit(f"TensorBoard holds {found} of {steps * len(SCALARS)} points")
    return result
