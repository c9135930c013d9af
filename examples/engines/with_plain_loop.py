"""No engine at all. Set TRACKHUB_BACKENDS=tensorboard, say, to deliver to a tracker."""

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import trackhub

inputs = torch.randn(256, 8)
data = DataLoader(TensorDataset(inputs, (inputs.sum(1) > 0).long()), batch_size=32)
model = torch.nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

with trackhub.HubLogger(params={"lr": 0.5}) as logger:
    for step, (features, labels) in enumerate((batch for _ in range(3) for batch in data), start=1):
        optimizer.zero_grad()
        loss = cross_entropy(model(features), labels)
        loss.backward()
        optimizer.step()
        logger.log_metrics({"training/loss": loss}, step=step)

print({key: round(curve.values[-1].item(), 3) for key, curve in trackhub.read_run(logger.run_dir).scalars.items()})
