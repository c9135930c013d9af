"""The script that test_distributed.py starts under torchrun. Each rank writes what it saw in each case."""

import datetime
import json
import math
import os
import signal
import subprocess
import warnings
from pathlib import Path

import torch
import torchmetrics
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import trackhub
from tests.training.toys import batches, collect, echo, linear, trainer_for, weights
from trackhub import Events, StepEvents, distributed

RANK = distributed.get_rank()


def setup(trainer, **options):
    trackhub.setup_common_training_handlers(trainer, with_pbars=False, **options)
    return trainer


def reductions():
    mine = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).t() + RANK
    return {
        "numbers": [distributed.all_reduce(RANK + 2, op) for op in ("SUM", "PRODUCT", "MIN", "MAX", "AND", "OR")],
        "precise": [distributed.all_reduce(2**60 + RANK), distributed.all_reduce(0.1)],
        "tensor": distributed.all_reduce(mine).tolist(),
        "untouched": mine[0, 0].item() - RANK,
        "only": distributed.one_rank_only(1, with_barrier=True)(lambda: "ran")(),
    }


def metrics():
    scores, labels = torch.eye(3)[: 3 - 2 * RANK], torch.tensor([[0, 1, 0], [2]][RANK])
    theirs = torchmetrics.Accuracy("multiclass", num_classes=3)
    accuracy, vectors = trackhub.Accuracy(), trackhub.Average()
    evaluator = trackhub.create_supervised_evaluator(torch.nn.Identity(), {"ours": accuracy, "theirs": theirs})
    trackhub.RunningAverage(output_transform=lambda _: RANK).attach(evaluator, "running")
    values = evaluator.run([(scores, labels)]).metrics
    (restored := trackhub.Accuracy()).load_state_dict(accuracy.state_dict())
    if RANK == 1:
        vectors.update(torch.tensor([1.0, 2.0]))
    return values | {"again": accuracy.compute(), "restored": restored.compute(), "vectors": vectors.compute().tolist()}


def accumulation():
    def count_exchange(group, bucket):
        exchanges.append(trainer.state.iteration)
        return allreduce_hook(group, bucket)

    exchanges, model = [], DistributedDataParallel(linear())
    model.register_comm_hook(None, count_exchange)
    trainer = trainer_for(torch.compile(model, backend="eager"), gradient_accumulation_steps=3)
    trainer.run(batches(12)[RANK::2])
    return {"exchanges": exchanges, "weights": weights(model)}


def skipping():
    model = DistributedDataParallel(linear())
    trainer = trainer_for(model, loss_fn=lambda y_pred, y: y_pred.mean() + y.mean(), skip_nonfinite=True)
    updates, data = collect(trainer, StepEvents.OPTIMIZER_STEP_COMPLETED, lambda state: state.iteration), batches(4)
    data[1][1].fill_(math.inf if RANK else 0)
    with warnings.catch_warnings(action="ignore"):
        trainer.run(data)
    return {"updates": updates, "weights": weights(model)}


def nan_stop():
    losses = [math.nan if (RANK, iteration) == (1, 5) else 1.0 for iteration in range(1, 100)]
    plain, saving = setup(echo()), echo()
    setup(saving, to_save={"trainer": saving}, output_path="nan", save_every_iters=3)
    return [[engine.run(losses).iteration, str(engine.failure)] for engine in (plain, saving)]


def time_limit():
    stops = []
    for event in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED):
        engine, limit = echo(), trackhub.TimeLimit()
        engine.add_event_handler(event, limit)
        limit.limit_sec = -1 if RANK else limit.limit_sec
        stops.append(engine.run(range(20), max_epochs=5).iteration)
    return stops


def sigterm():
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append([path.name for path in Path("sigterm").iterdir()]))
    model = DistributedDataParallel(linear())
    trainer = setup(trainer_for(model), to_save={"model": model}, output_path="sigterm", save_on_sigterm=True)
    if RANK == 1:
        trainer.add_event_handler(StepEvents.FORWARD_COMPLETED(once=7), lambda: signal.raise_signal(signal.SIGTERM))
    trainer.run(batches(50))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return {"stopped": trainer.state.iteration, "heard": heard}


class Signalling(torch.utils.data.Dataset):
    """At one batch, does as a scheduler does: signals the rank and its worker, from a third process."""

    def __init__(self, number, at):
        self.batches, self.number, self.at = batches(30), number, at

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        if index == self.at:
            subprocess.run(f"kill -{int(self.number)} {os.getppid()} {os.getpid()}", shell=True, check=True)
        return self.batches[index]


def whole_job_signals():
    def loader(number, at):
        return torch.utils.data.DataLoader(Signalling(number, at), None, num_workers=1, multiprocessing_context="fork")

    def job(number, in_training=None, in_validation=None):
        folder = f"job{number}{in_training}"
        signal.signal(number, lambda *_: heard.append(os.listdir(folder)))
        model = DistributedDataParallel(linear())
        trainer = setup(trainer_for(model), to_save={"model": model}, output_path=folder, save_on_signals=[number])
        evaluator = trackhub.create_supervised_evaluator(model, {"loss": trackhub.Loss(torch.nn.MSELoss())})
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(loader(number, in_validation)))
        stops.append(trainer.run(loader(number, in_training), max_epochs=2).iteration)
        signal.signal(number, signal.SIG_DFL)

    heard, stops = [], []
    job(signal.SIGTERM, in_training=5)
    job(signal.SIGTERM, in_validation=5)
    job(signal.SIGUSR1, in_training=5)
    return {"heard": heard, "stops": stops}


def exact_resume():
    def command(folder, signal_at=None, **options):
        model = DistributedDataParallel(linear())
        trainer = trainer_for(model, deterministic=True, gradient_accumulation_steps=4)
        setup(trainer, to_save={"model": model}, output_path=folder, save_on_sigterm=True, **options)
        if signal_at and RANK == 1:
            trainer.on(StepEvents.FORWARD_COMPLETED(once=signal_at))(lambda: signal.raise_signal(signal.SIGTERM))
        stopped = trainer.run(batches(18, seed=RANK)).iteration
        distributed.barrier()
        return stopped, weights(model)

    signal.signal(signal.SIGTERM, lambda *_: None)
    stopped, _ = command("exact", signal_at=7)
    same = command("exact", resume_from="auto") == command("unbroken", save_every_iters=5, n_saved=None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return {"stopped": stopped, "same": same}


def separate_folders():
    engine = echo()
    if RANK == 0:
        Path("own0").mkdir()
        position = {"iteration": 4, "epoch_length": 9, "max_epochs": 1}
        torch.save(position, "own0/training_trainer_4.pt")
    try:
        setup(engine, to_save={"trainer": engine}, output_path=f"own{RANK}", resume_from="auto")
    except RuntimeError as error:
        return str(error)


def extra_metric():
    trainer = setup(echo(), output_names=["loss"])
    with trackhub.setup_logging(trainer, log_every_iters=1, run_dir="extra") as logger:

        @trainer.on(Events.ITERATION_COMPLETED)
        def log_extra():
            if RANK == 0 and trainer.state.iteration % 2:
                logger.log_metrics({"extra": 100.0}, step=trainer.state.iteration)

        return trainer.run([float(RANK)] * 6).iteration


def on_rank_0_alone():
    if RANK == 0:
        for background in (False, True):
            engine = echo()
            alone = trackhub.Checkpoint({"model": linear()}, f"alone{background}", background=background)
            engine.add_event_handler(Events.ITERATION_COMPLETED, alone)
            engine.run([0, 0])
    distributed.barrier()
    return sorted(path.name for path in Path().glob("alone*/*"))


def late_rank():
    """Rank 1 comes to its first save only when rank 0's file is there."""
    engine = echo()
    engine.register_events(trackhub.Checkpoint.SAVED_CHECKPOINT)
    saves = collect(engine, trackhub.Checkpoint.SAVED_CHECKPOINT, lambda state: state.iteration)
    best = trackhub.Checkpoint({"model": linear()}, "late", score_function=lambda engine: engine.state.output)
    distributed.barrier()
    for handler in (distributed.barrier, best) if RANK else (best, distributed.barrier):
        engine.add_event_handler(Events.ITERATION_COMPLETED, handler)
    engine.run([0.5, 0.25, 0.75])
    return saves


def uneven_scores():
    """The ranks would keep different scores, and the metric's state needs both of them."""
    saved, gathered, mean, engine = [], [], trackhub.Average(), echo()
    mean.state_dict = lambda gather=mean.state_dict: gathered.append(engine.state.iteration) or gather()
    save = lambda checkpoint, filename: saved.append(filename)  # noqa: E731
    best = trackhub.Checkpoint({"mean": mean}, save, score_function=lambda engine: engine.state.output)
    engine.register_events(best.SAVED_CHECKPOINT)
    events = collect(engine, best.SAVED_CHECKPOINT, lambda state: state.iteration)
    engine.add_event_handler(Events.ITERATION_COMPLETED, best)
    engine.run([[1, 2, 0, 3], [1, 0, 5, float("nan")]][RANK])
    return {"saved": saved, "gathered": gathered, "events": events, "best": best.last_checkpoint}


if __name__ == "__main__":
    size_before = distributed.get_world_size()
    torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
    cases = [reductions, metrics, accumulation, skipping, nan_stop, time_limit, sigterm, exact_resume]
    cases += [separate_folders, extra_metric, on_rank_0_alone, late_rank, whole_job_signals, uneven_scores]
    seen = {case.__name__: case() for case in cases} | {"sizes": [size_before, distributed.get_world_size()]}
    Path(f"rank{RANK}.json").write_text(json.dumps(seen))
    distributed.barrier()
    torch.distributed.destroy_process_group()
