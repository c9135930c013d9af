"""An Optuna study with pruning, in which each trial trains three seeds. Each training is a run.

python sweep_optuna.py
trackhub compare runs --over seed --metric loss:last
"""

import statistics
import time

import optuna
from sweep_task import TRAINING, build

import trackhub

SEEDS = (1, 2, 3)


def train(trial, lr, hidden, seed):
    trainer, optimizer, evaluator = build(lr, hidden, seed)

    def prune_if_hopeless():
        trial.report(evaluator.state.metrics["loss"], trainer.state.epoch)
        if trial.should_prune():
            raise optuna.TrialPruned

    if seed == SEEDS[0]:  # Optuna takes one value for each step of a trial.
        trainer.add_event_handler(trackhub.Events.EPOCH_COMPLETED, prune_if_hopeless)
    run_dir = f"runs/{trial.study.study_name}/trial{trial.number}-seed{seed}"
    params = {**trial.params, "trial": trial.number, "seed": seed}
    with trackhub.setup_logging(trainer, optimizer, evaluator, log_every_iters=4, run_dir=run_dir, params=params):
        trainer.run(TRAINING, max_epochs=6)
    return evaluator.state.metrics["loss"]


def objective(trial):
    lr = trial.suggest_float("lr", 0.01, 3, log=True)
    hidden = trial.suggest_categorical("hidden", [8, 64])
    return statistics.mean(train(trial, lr, hidden, seed) for seed in SEEDS)


study = optuna.create_study(
    study_name=time.strftime("optuna-%Y%m%d-%H%M%S"),  # A new study gets new folders.
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=2),
)
study.optimize(objective, n_trials=8)
