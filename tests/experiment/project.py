"""A small experiment: 50 training examples in 7 batches, and 21 for validation in 3."""

from pathlib import Path

import torch

from trackhub import read_run

FACTORIES = """
import os
import signal

import torch
from torch import nn

from trackhub import Events


class Points(torch.utils.data.Dataset):
    def __init__(self, split):
        size = {"train": 50, "val": 21, "test": 5}[split]
        self.points = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.noise = 0.1 * (split == "train")

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point + self.noise * torch.randn(4), point[:3].argmax()


def dataset(split):
    return Points(split)


def network(hidden: int, dropout=0.2):
    return nn.Sequential(nn.Linear(4, hidden), nn.BatchNorm1d(hidden), nn.Dropout(dropout), nn.Linear(hidden, 3))


def broken(hidden):
    raise ValueError("the user's own error")


def stop(trainer, at=None, by="SIGKILL"):
    if at:
        trainer.add_event_handler(Events.ITERATION_STARTED(once=at), lambda: os.kill(os.getpid(), getattr(signal, by)))
"""
OPTIONS = """\
exp:
  dir: run
dataset:
  import: toy:dataset
  train_split: train
  eval_split: val
  batch_size: 8
model:
  network:
    import: toy:network
    hidden: 8
  criterion:
    name: cross_entropy
  metric:
    name: accuracy
    topk: [1, 2]
optimizer:
  name: adam
  lr: 0.05
  lr_scheduler: {name: StepLR, step_size: 1, gamma: 0.5}
engine:
  nb_epochs: 3
  saving_criteria: [loss:min, accuracy_top1:max]
views:
  enabled: false
"""


def write_project(folder):
    folder.mkdir()
    (folder / "toy.py").write_text(FACTORIES)
    (folder / "options.yaml").write_text(OPTIONS)
    return folder / "options.yaml"


def checkpoint(run, name="last"):
    return torch.load(Path(run) / "checkpoints" / f"{name}.pt", weights_only=True)


def assert_same_run(one, other):
    """Bit for bit in the weights and each batch's values; a mean may have been summed in another order."""
    for name in ("last", "best_loss"):
        torch.testing.assert_close(checkpoint(one, name)["model"], checkpoint(other, name)["model"], rtol=0, atol=0)
    curves, others = read_run(one).scalars, read_run(other).scalars
    assert curves.keys() == others.keys()
    for key, series in curves.items():
        assert series.steps.tolist() == others[key].steps.tolist(), key
        if "time/" not in key:
            assert abs(series.values - others[key].values).max() <= (1e-12 if "epoch/" in key else 0), key
