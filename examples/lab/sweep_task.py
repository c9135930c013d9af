"""What the two sweeps train: a small network that says which of three products is the largest."""

import torch
from torch import nn

import trackhub

points = torch.randn(768, 6, generator=torch.Generator().manual_seed(0))
labels = (points[:, :3] * points[:, 3:]).argmax(1)
batches = list(zip(points.split(32), labels.split(32), strict=True))
TRAINING, VALIDATION = batches[:16], batches[16:]


def build(lr, hidden, seed):
    """Return a trainer, its optimizer, and an evaluator that runs after each epoch."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, hidden), nn.ReLU(), nn.Linear(hidden, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    trainer = trackhub.create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss())
    evaluator = trackhub.create_supervised_evaluator(model, {"loss": trackhub.Loss(nn.CrossEntropyLoss())})
    trainer.add_event_handler(trackhub.Events.EPOCH_COMPLETED, lambda: evaluator.run(VALIDATION))
    return trainer, optimizer, evaluator
