"""A job for `make cluster` whose validation takes minutes, until its folder has a file `hurry`. It sets no option for
SIGTERM, and its loaders' workers come from a fork server or are persistent."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trackhub
from trackhub import Events


def main():
    run_dir = Path(os.environ["TRACKHUB_RUN_DIR"])
    notes = Path(f"{run_dir}-notes")
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    points = torch.randn(721, 8)
    data = TensorDataset(points, points.sum(1, keepdim=True))
    options = {"sampler": DistributedSampler(data), "num_workers": 1, "persistent_workers": True}
    training = DataLoader(data, 40, multiprocessing_context="fork", **options)
    validation = DataLoader(data, 1, multiprocessing_context="forkserver", **options)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    trainer = trackhub.create_supervised_trainer(model, optimizer, nn.MSELoss())
    evaluator = trackhub.create_supervised_evaluator(model, {"loss": trackhub.Loss(nn.MSELoss())})
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation))

    @evaluator.on(Events.ITERATION_COMPLETED)
    def dawdle():
        if not (notes / "hurry").exists():
            (notes / "validating").touch()
            time.sleep(0.5)

    to_save = {"model": model, "optimizer": optimizer}
    trackhub.setup_common_training_handlers(
        trainer, to_save=to_save, output_path=run_dir / "checkpoints", resume_from="auto", with_pbars=False
    )
    with trackhub.setup_logging(trainer, optimizer, evaluator):
        trainer.run(training, max_epochs=2)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
