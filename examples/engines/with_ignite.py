"""pytorch-ignite's own engine. Set TRACKHUB_BACKENDS=tensorboard, say, to deliver to a tracker."""

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Loss
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import trackhub

inputs = torch.randn(256, 8)
data = DataLoader(TensorDataset(inputs, (inputs.sum(1) > 0).long()), batch_size=32)
model = torch.nn.Linear(8, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
trainer = create_supervised_trainer(model, optimizer, cross_entropy)
evaluator = create_supervised_evaluator(model, {"loss": Loss(cross_entropy)})
trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(data))

with trackhub.setup_logging(trainer, optimizer, evaluator, log_every_iters=4) as logger:
    trainer.run(data, max_epochs=3)

print({key: round(curve.values[-1].item(), 3) for key, curve in trackhub.read_run(logger.run_dir).scalars.items()})
