"""A Lightning module around the contract's task. As a script, it trains on two ranks."""

import sys
from pathlib import Path

import lightning

import trackhub
from trackhub.integrations import LightningLogger
from trackhub.testing import TrainingTask

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False, "logger": False}


class Hooks:
    def __init__(self, task, width=3):
        super().__init__()
        self.task = task
        self.save_hyperparameters({"width": width})

    def training_step(self, batch):
        loss = self.task(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index, dataloader_idx=0):
        self.log("val_loss", self.task(batch))

    def test_step(self, batch):
        self.log("test/loss", self.task(batch))

    def configure_optimizers(self):
        return self.task.optimizer


class Module(Hooks, lightning.LightningModule):
    pass


def make_trainer(package=lightning, **options):
    return package.Trainer(**{**QUIET, "accelerator": "cpu", "max_epochs": 2, **options})


if __name__ == "__main__":
    task = TrainingTask(Path())
    slot = LightningLogger(run_dir="slot")
    trainer = make_trainer(
        strategy=sys.argv[1], devices=2, use_distributed_sampler=False, logger=slot, log_every_n_steps=1
    )
    if sys.argv[1] == "ddp":
        trackhub.setup_logging(trainer, log_every_iters=1)
    trainer.fit(Module(task), task.batches, task.batches)
