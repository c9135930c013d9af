"""bootstrap.pytorch's engine: pip install --no-deps bootstrap.pytorch."""

from types import SimpleNamespace

import torch
from bootstrap.engines.engine import Engine
from bootstrap.lib.options import Options
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import trackhub

# Its reader of option files needs PyYAML 5 and Python 3.9, so the options are set by hand.
Options._Options__instance = object.__new__(Options)
Options().options = {
    "exp": {"dir": "."},
    "misc": {"seed": 1},
    "dataset": {"eval_split": "val"},
    "engine": {"nb_epochs": 3, "print_freq": 100, "debug": False},
}


class Model(torch.nn.Linear):
    def forward(self, batch):
        return {"loss": cross_entropy(super().forward(batch[0]), batch[1])}


inputs = torch.randn(256, 8)
data = DataLoader(TensorDataset(inputs, (inputs.sum(1) > 0).long()), batch_size=32)
engine = Engine()
engine.dataset = {mode: SimpleNamespace(split=mode, make_batch_loader=lambda: data) for mode in ("train", "eval")}
engine.model = Model(8, 2)
engine.optimizer = torch.optim.SGD(engine.model.parameters(), lr=0.5)

with trackhub.setup_logging(engine, log_every_iters=4) as logger:
    engine.train()

print({key: round(curve.values[-1].item(), 3) for key, curve in trackhub.read_run(logger.run_dir).scalars.items()})
