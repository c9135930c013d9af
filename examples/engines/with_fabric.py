"""A loop under Lightning Fabric. Set TRACKHUB_BACKENDS=tensorboard, say, to deliver to a tracker."""

import torch
from lightning import Fabric
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from trackhub.integrations import LightningLogger

inputs = torch.randn(256, 8)
data = DataLoader(TensorDataset(inputs, (inputs.sum(1) > 0).long()), batch_size=32)
model = torch.nn.Linear(8, 2)
fabric = Fabric(devices=1, loggers=LightningLogger(params={"lr": 0.5}))
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.5))
data = fabric.setup_dataloaders(data)

for step, (features, labels) in enumerate((batch for _ in range(3) for batch in data), start=1):
    optimizer.zero_grad()
    loss = cross_entropy(model(features), labels)
    fabric.backward(loss)
    optimizer.step()
    fabric.log("training/loss", loss, step=step)
fabric.logger.close()
