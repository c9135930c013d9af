"""A Lightning module around the contract's task. As a script, it trains on two ranks."""

import sys
from pathlib import Path

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint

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


class Branch(Module):
    def training_step(self, batch):
        self.log("branch", float(self.hparams.width))
        return super().training_step(batch)


def make_trainer(package=lightning, **options):
    return package.Trainer(**{**QUIET, "accelerator": "cpu", "max_epochs": 2, **options})


if __name__ == "__main__":
    task = TrainingTask(Path())
    slot = LightningLogger(run_dir="slot")
    options = {"devices": 2, "use_distributed_sampler": False, "logger": slot, "log_every_n_steps": 1}
    module, origin = Module(task), None
    if len(sys.argv) > 2:
        name, origin = sys.argv[2:]
        module = Branch(task, len(name))
        options["callbacks"] = [ModelCheckpoint(name, "{step}", save_top_k=-1, every_n_train_steps=2)]
    trainer = make_trainer(strategy=sys.argv[1], enable_checkpointing="callbacks" in options, **options)
    if sys.argv[1] == "ddp":
        trackhub.setup_logging(trainer, log_every_iters=1)
    trainer.fit(module, task.batches, task.batches, ckpt_path=origin or None)
