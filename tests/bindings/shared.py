import torch

import trackhub
from tests.stand_in import OnDevice


def setup(engine, *args, **options):
    return trackhub.setup_logging(engine, *args, **{"log_every_iters": 1, "run_dir": "run", **options})


def curves(run_dir="run"):
    scalars = trackhub.read_run(run_dir).scalars
    return {key: dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True)) for key, curve in scalars.items()}


def steps(run_dir="run"):
    return {key: list(curve) for key, curve in curves(run_dir).items()}


class ToDevice(torch.autograd.Function):
    """Puts a host model's loss on the stand-in device, without a read on the way back."""

    @staticmethod
    def forward(context, loss):
        return OnDevice(loss.clone())

    @staticmethod
    def backward(context, gradient):
        return gradient.held
