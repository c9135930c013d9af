"""A policy-gradient job that knows only W&B: a learner, and actors in processes of their own.

export TRACKHUB_BACKENDS=mlflow MLFLOW_TRACKING_URI=http://127.0.0.1:5000
trackhub exec -- python train.py corridor      # kill it, and start it again
trackhub exec -- python evaluate.py corridor   # beside it, or afterwards
trackhub compare --metric evaluation/return:max
"""

import json
import multiprocessing
import random
import sys
from pathlib import Path

import numpy as np
import wandb

CELLS, MOVES, ACTORS, UPDATES, SAVE_EVERY = 6, 20, 2, 40, 10


def play(logits):
    """Walks along a corridor. Returns the reward, and the gradient of the walk's log probability."""
    right = 1 / (1 + np.exp(-logits))
    cell, gradient = 0, np.zeros(CELLS)
    for move in range(MOVES):
        went_right = random.random() < right[cell]
        gradient[cell] += went_right - right[cell]
        cell = cell + 1 if went_right else max(cell - 1, 0)
        if cell == CELLS:
            return 1 - move / MOVES, gradient
    return 0.0, gradient


def act(run, learner):
    """Plays with each policy that the learner sends."""
    while task := learner.recv():
        update, logits = task
        reward, gradient = play(logits)
        run.log({"rollout/return": reward}, step=update)
        learner.send(reward * gradient)


def main(name):
    run = wandb.init(project="rl", id=name, name=name, resume="allow", config={"lr": 0.5})
    folder = Path("checkpoints", name)
    folder.mkdir(parents=True, exist_ok=True)
    done = max((int(file.stem) for file in folder.glob("*.json")), default=0)
    logits = np.array(json.loads((folder / f"{done}.json").read_text())) if done else np.zeros(CELLS)

    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(ACTORS)]
    actors = [context.Process(target=act, args=(run, theirs)) for _, theirs in pipes]
    for actor in actors:
        actor.start()

    for update in range(done + 1, UPDATES + 1):
        for ours, _ in pipes:
            ours.send((update, logits))
        gradient = np.mean([ours.recv() for ours, _ in pipes], axis=0)
        logits += run.config.lr * gradient
        run.log({"training/grad_norm": np.linalg.norm(gradient)}, step=update, commit=True)
        if update % SAVE_EVERY == 0:
            (folder / "new").write_text(json.dumps(logits.tolist()))
            (folder / "new").replace(folder / f"{update}.json")

    for actor, (ours, _) in zip(actors, pipes, strict=True):
        ours.send(None)
        actor.join()
    run.finish()


if __name__ == "__main__":
    main(sys.argv[1])
