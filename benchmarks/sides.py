"""One measurement, in a process of its own: `python -m benchmarks.sides FUNCTION JSON` writes `result.json`."""

import importlib
import json
import os
import sys
import time
from pathlib import Path

from benchmarks.trackers import count_points, make_logger
from benchmarks.workloads import SCALARS, empty_step, mlp, mlp_step, stopwatch


def libraries(side):
    """The modules that hold the engine and the loggers."""
    names = ("trackhub", "trackhub") if side == "trackhub" else ("ignite.engine", "ignite.handlers")
    return map(importlib.import_module, names)


def check_arrived(tracker, url, expected):
    found = count_points(tracker, url)
    if found != expected:
        sys.exit(f"{tracker} holds {found} of {expected} points")


def engine(side, steps):
    engines, _ = libraries(side)
    trainer, result = engines.Engine(empty_step), {}
    with stopwatch(result, "loop", steps):
        trainer.run(range(steps))
    return result


def tracker(side, steps, name, url="", step="empty", engine_of=None):
    (engines, _), (_, loggers) = libraries(engine_of or side), libraries(side)
    trainer, result = engines.Engine(mlp_step() if step == "mlp" else empty_step), {}
    logger = make_logger(loggers, name, url)
    if (side, name) == ("ignite", "visdom"):  # Its own close would delete the plots before they are counted.
        logger.vis.close = lambda: None
    logger.attach_output_handler(trainer, engines.Events.ITERATION_COMPLETED, "training", output_transform=dict)
    with stopwatch(result, "total", steps):
        with stopwatch(result, "loop", steps):
            trainer.run(range(steps))
        logger.close()
        if (side, name) == ("ignite", "clearml"):  # Its own close leaves the last points in the SDK.
            logger.get_task().flush(wait_for_uploads=True)
    check_arrived(name, url, steps * len(SCALARS))
    return result


def lightning(side, steps, url, values):
    import lightning

    import trackhub

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer, self.loss_fn, self.batch = mlp()

        def training_step(self, batch, index):
            loss = self.loss_fn(self.model(batch[0]), batch[1])
            self.log_dict({**dict(list(SCALARS.items())[:values]), "value_0": loss})
            return loss

        def configure_optimizers(self):
            return self.optimizer

        def on_train_start(self):
            self.watch = stopwatch(result, "loop", steps)
            self.watch.__enter__()

        def on_train_end(self):
            self.watch.__exit__(None, None, None)

    result, module, label = {}, Module(), Path.cwd().name
    own = side == "lightning" and lightning.pytorch.loggers.MLFlowLogger(label, tracking_uri=url)
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=own, log_every_n_steps=1, **quiet)
    if side == "trackhub":
        logger = trackhub.setup_mlflow_logging(trainer, log_every_iters=1, tracking_uri=url, experiment_name=label)
    elif own:
        own.experiment  # noqa: B018 - it opens the run, which is not part of the loop.
    trainer.fit(module, (module.batch for _ in range(steps)))
    if side == "trackhub":
        logger.close()
    if side != "no logger":
        check_arrived("mlflow", url, steps * values)
    return result


def alternating(bare, loop, settle, steps, pairs, device="cpu", step_cpu_time=lambda: 0):
    """Times each stretch of `loop` beside the bare stretches around it, so that a drift in speed cancels.

    `outside` leaves out the CPU time of the step itself, and with it most of a shared machine's noise.
    """
    import torch

    def timed(function):
        already = step_cpu_time()
        with stopwatch(result := {}, "seconds", steps):
            function()
            if device != "cpu":
                torch.cuda.synchronize()
        return result | {"outside": result["seconds"] - (step_cpu_time() - already) / steps}

    results, before = [], timed(bare)
    for _ in range(pairs):
        during = timed(loop)
        settle()  # Or its background work would slow the bare loop.
        after = timed(bare)
        around = {name: (before[name] + after[name]) / 2 for name in after}
        results.append({"bare": around["seconds"], "added": {name: during[name] - around[name] for name in around}})
        before = after
    return results


def train_on(trainer, data):
    """A function that trains for one more epoch each time."""
    return lambda: trainer.run(data, max_epochs=trainer.state.epoch + 1)


def overhead(steps, pairs, backends, delivery, url):
    """What logging adds to the engine's loop."""
    import trackhub

    def step(engine, batch):
        nonlocal cpu_time
        started, output = time.thread_time(), train()
        cpu_time += time.thread_time() - started
        return output

    options = {"tensorboard": {"log_dir": "tb"}, "mlflow": {"tracking_uri": url, "experiment_name": Path.cwd().name}}
    train, cpu_time, cores = mlp_step(), 0.0, sorted(os.sched_getaffinity(0))
    trainer, chosen = trackhub.Engine(step), {name: options.get(name) for name in backends}
    if delivery == "process":  # The trainer keeps one core to itself; the child and the server share the others.
        os.sched_setaffinity(0, cores[1:])
    logger = trackhub.setup_logging(trainer, log_every_iters=1, backends=chosen, delivery=delivery, close_timeout=120)
    for thread in os.listdir("/proc/self/task") if delivery == "process" else ():
        os.sched_setaffinity(int(thread), cores[:1])
    logger.flush()
    bare, loop = (train_on(engine, range(steps)) for engine in (trackhub.Engine(step), trainer))
    results = alternating(bare, loop, logger.flush, steps, pairs, step_cpu_time=lambda: cpu_time)
    logger.close()
    for name in backends:
        check_arrived(name, url, pairs * steps * len(SCALARS))
    return results


def full_loop(side, steps, pairs, device):
    """The supervised trainer, common handlers and TensorBoard at every step."""
    from tests.backends.readers import read_tensorboard

    engines, _ = libraries(side)
    helpers = importlib.import_module("trackhub" if side == "trackhub" else "ignite.contrib.engines.common")
    model, optimizer, loss_fn, (x, y) = mlp(device)

    def bare():
        for _ in range(steps):
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            optimizer.step()

    bare()
    trainer = engines.create_supervised_trainer(model, optimizer, loss_fn, device)
    helpers.setup_common_training_handlers(trainer, output_names=["loss"], log_every_iters=1)
    logger = helpers.setup_tb_logging("tb", trainer, optimizer, log_every_iters=1)
    settle = logger.flush if side == "trackhub" else logger.writer.flush
    results = alternating(bare, train_on(trainer, [(x, y)] * steps), settle, steps, pairs, device)
    logger.close()
    if len(read_tensorboard("tb").scalars["training/loss"]) != pairs * steps:
        sys.exit("TensorBoard does not hold every loss")
    return results


if __name__ == "__main__":
    module, _, function = sys.argv[1].rpartition(".")
    measure = getattr(importlib.import_module(f"benchmarks.{module or 'sides'}"), function)
    Path("result.json").write_text(json.dumps(measure(**json.loads(sys.argv[2]))))
