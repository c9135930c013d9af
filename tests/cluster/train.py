"""The job that `make cluster` submits: DDP with a loader worker, which is slow until its folder has a file `hurry`."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trackhub
from trackhub import Events, distributed

run_dir = Path(os.environ["TRACKHUB_RUN_DIR"])
notes = Path(f"{run_dir}-notes")
notes.mkdir(parents=True, exist_ok=True)
torch.distributed.init_process_group("gloo")
torch.manual_seed(int(os.environ.get("SLURM_ARRAY_TASK_ID", "0")))
points = torch.randn(400 * distributed.get_world_size(), 8)
dataset = TensorDataset(points, points.sum(1, keepdim=True))
loader = DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset), num_workers=1)
network = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Linear(8, 1))
model = nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)  # For a bit-equal resume.
optimizer = torch.optim.Adam(model.parameters())
trainer = trackhub.create_supervised_trainer(model, optimizer, nn.MSELoss(), deterministic=True)


@trainer.on(Events.ITERATION_COMPLETED)
def dawdle():
    if distributed.get_rank() == 0:
        with (notes / "steps").open("a") as file:
            print(trainer.state.iteration, file=file)
    if not (notes / "hurry").exists():
        time.sleep(0.7)


with trackhub.setup_logging(trainer, optimizer, log_every_iters=1):
    trackhub.setup_common_training_handlers(
        trainer,
        to_save={"model": model, "optimizer": optimizer},
        output_path=run_dir / "checkpoints",
        resume_from="auto",
        with_pbars=False,
    )
    trainer.run(loader, max_epochs=3)
torch.distributed.destroy_process_group()
