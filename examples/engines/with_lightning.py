"""Lightning's Trainer. Set TRACKHUB_BACKENDS=tensorboard, say, to deliver to a tracker."""

import lightning
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import trackhub


class Classifier(lightning.LightningModule):
    def __init__(self, lr=0.5):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(8, 2)

    def training_step(self, batch):
        return cross_entropy(self.layer(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", cross_entropy(self.layer(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)


inputs = torch.randn(256, 8)
data = DataLoader(TensorDataset(inputs, (inputs.sum(1) > 0).long()), batch_size=32)
trainer = lightning.Trainer(max_epochs=3, devices=1, logger=False, enable_checkpointing=False)

with trackhub.setup_logging(trainer, log_every_iters=4) as logger:
    trainer.fit(Classifier(), data, data)

print({key: round(curve.values[-1].item(), 3) for key, curve in trackhub.read_run(logger.run_dir).scalars.items()})
