"""torchnet's hook engine: pip install --no-deps torchnet, and Visdom as docs/trackers/visdom.md says."""

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchnet.engine import Engine

import trackhub

inputs = torch.randn(256, 8)
data = DataLoader(TensorDataset(inputs, (inputs.sum(1) > 0).long()), batch_size=32)
model = torch.nn.Linear(8, 2)


def network(batch):
    scores = model(batch[0])
    return cross_entropy(scores, batch[1]), scores


engine = Engine()
engine.hooks["on_end_epoch"] = lambda state: engine.test(network, data)

with trackhub.setup_logging(engine, log_every_iters=4) as logger:
    engine.train(network, data, maxepoch=3, optimizer=torch.optim.SGD(model.parameters(), lr=0.5))

print({key: round(curve.values[-1].item(), 3) for key, curve in trackhub.read_run(logger.run_dir).scalars.items()})
