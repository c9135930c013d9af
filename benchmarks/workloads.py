"""The steps that the benchmarks time."""

import time
from contextlib import contextmanager

SCALARS = {f"value_{index}": index / 8 for index in range(10)}


@contextmanager
def stopwatch(result, name, per=1):
    started = time.perf_counter()
    yield
    result[name] = (time.perf_counter() - started) / per


def empty_step(engine, batch):
    return SCALARS


def mlp(device="cpu"):
    """A model, its optimizer, a loss and a batch, for a step of about 1 ms on a fast CPU core."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    batch = torch.randn(52, 784, device=device), torch.randint(10, (52,), device=device)
    # A rate this small keeps the loss from reaching denormal numbers, which would slow later steps.
    return model, torch.optim.SGD(model.parameters(), lr=1e-5), nn.CrossEntropyLoss(), batch


def mlp_step(device="cpu"):
    """Its output is the loss tensor and nine floats."""
    model, optimizer, loss_fn, (x, y) = mlp(device)

    def step(engine=None, batch=None):
        optimizer.zero_grad()
        loss = loss_fn(model(x), y)
        loss.backward()
        optimizer.step()
        return {**SCALARS, "value_0": loss.detach()}

    for _ in range(100):
        step()
    return step
