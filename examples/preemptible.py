"""A training that can lose its machine at any moment. The same command goes on from its run and checkpoint in a bucket.

    TRACKHUB_RUN_DIR=s3://lab/runs/points python preemptible.py

docs/kubernetes.md has a Job that starts it.
"""

import argparse
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trackhub

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=100)
args = parser.parse_args()

trackhub.manual_seed(0)
points = torch.randn(2048, 16)
loader = DataLoader(TensorDataset(points, points[:, :4].argmax(1)), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters())
trainer = trackhub.create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), deterministic=True)

with trackhub.setup_logging(trainer, optimizer, log_every_iters=10, params=args):
    trackhub.setup_common_training_handlers(
        trainer,
        to_save={"model": model, "optimizer": optimizer},
        output_path=f"{os.environ['TRACKHUB_RUN_DIR']}/checkpoints",
        save_every_iters=200,
        resume_from="auto",
        background=True,
        with_pbars=False,
    )
    trainer.run(loader, max_epochs=args.epochs)
