"""A TensorBoard script in which only the import line has changed."""

import torch

from trackhub.compat import SummaryWriter  # was: from torch.utils.tensorboard import SummaryWriter

torch.manual_seed(0)
x = torch.randn(32, 4)
y = x[:, :2].argmax(1)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

with SummaryWriter("runs/linear") as writer:
    for step in range(10):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x[8:]), y[8:])
        loss.backward()
        optimizer.step()
        is_right = (model(x).argmax(1) == y).float()
        writer.add_scalar("Loss/train", loss, step)
        writer.add_scalars("Accuracy", {"train": is_right[8:].mean(), "val": is_right[:8].mean()}, step)
    writer.add_histogram("weight", model.weight, step)
