"""How long a checkpoint holds training, blocking and in the background."""

import resource
import time
from statistics import median

import torch

import trackhub

LAYERS, WIDTH = 10, 2008  # With Adam's two moments, 484 MB.


def save(background, count=4):
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, WIDTH)).sum().backward()
    optimizer.step()
    engine = trackhub.Engine(lambda engine, batch: None)
    checkpoint = trackhub.Checkpoint({"model": model, "optimizer": optimizer}, "saved", background=background)
    peak_before = peak_bytes()
    held = []
    for engine.state.iteration in range(count):
        started = time.perf_counter()
        checkpoint(engine)
        held.append(time.perf_counter() - started)
        checkpoint.wait()
    size = checkpoint.last_checkpoint.stat().st_size
    copies = (peak_bytes() - peak_before) / size
    saved = torch.load(checkpoint.last_checkpoint, mmap=True)
    if not torch.equal(saved["model"]["0.weight"], model[0].weight):
        raise SystemExit("the checkpoint lacks the weights")
    checkpoint.last_checkpoint.unlink()
    return {"first": held[0], "held": median(held[1:]), "megabytes": size / 1e6, "copies": copies}


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
