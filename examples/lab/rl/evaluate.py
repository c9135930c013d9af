"""A separate job that scores the new checkpoints of train.py, and logs into its run."""

import json
import sys
from pathlib import Path

import numpy as np
import wandb
from train import play

name = sys.argv[1]
with wandb.init(project="rl", id=name, settings=wandb.Settings(mode="shared", x_primary=False)) as run:
    for file in sorted(Path("checkpoints", name).glob("*.json"), key=lambda file: int(file.stem)):
        if file.with_suffix(".scored").exists():
            continue
        logits = np.array(json.loads(file.read_text()))
        run.log({"evaluation/return": np.mean([play(logits)[0] for _ in range(100)])}, step=int(file.stem))
        file.with_suffix(".scored").touch()
