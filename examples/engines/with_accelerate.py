"""A loop under Accelerate. Set TRACKHUB_BACKENDS=tensorboard, say, to deliver to a tracker."""

import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from trackhub.integrations import AccelerateTracker

inputs = torch.randn(256, 8)
data = DataLoader(TensorDataset(inputs, (inputs.sum(1) > 0).long()), batch_size=32)
model = torch.nn.Linear(8, 2)
accelerator = Accelerator(log_with=AccelerateTracker())
model, optimizer, data = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5), data)

accelerator.init_trackers("example", config={"lr": 0.5})
for step, (features, labels) in enumerate((batch for _ in range(3) for batch in data), start=1):
    optimizer.zero_grad()
    loss = cross_entropy(model(features), labels)
    accelerator.backward(loss)
    optimizer.step()
    accelerator.log({"training/loss": loss}, step=step)
accelerator.end_training()
