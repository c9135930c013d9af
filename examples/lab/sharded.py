"""Train a model that FSDP2 shards over the ranks. It saves on SIGTERM, and the same command goes on from there.

    TRACKHUB_RUN_DIR=runs/sharded torchrun --standalone --nproc-per-node=2 sharded.py

It runs on CPUs. docs/clusters.md has a job script that starts it under Slurm.
"""

import argparse
import os
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trackhub


def make_loader(size, seed):
    """Points in 16 dimensions, labelled by the largest of their first four coordinates."""
    points = torch.randn(size, 16, generator=torch.Generator().manual_seed(seed))
    dataset = TensorDataset(points, points[:, :4].argmax(1))
    return DataLoader(dataset, 32, sampler=DistributedSampler(dataset))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.001)
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    torch.distributed.init_process_group("gloo")
    trackhub.manual_seed(0)
    network = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
    model = fully_shard(network, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    trainer = trackhub.create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), deterministic=True)
    evaluator = trackhub.create_supervised_evaluator(model, {"accuracy": trackhub.Accuracy()})
    validation = make_loader(512, seed=1)
    trainer.add_event_handler(trackhub.Events.EPOCH_COMPLETED, lambda: evaluator.run(validation))

    with trackhub.setup_logging(trainer, optimizer, evaluator, log_every_iters=10, params=args):
        trackhub.setup_common_training_handlers(
            trainer,
            to_save={"model": model, "optimizer": optimizer},
            output_path=Path(os.environ["TRACKHUB_RUN_DIR"], "checkpoints"),
            resume_from="auto",
        )
        trainer.run(make_loader(2048, seed=0), max_epochs=args.epochs)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
