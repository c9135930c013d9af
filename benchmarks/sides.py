"""One measurement, in a process of its own: `python -m benchmarks.sides FUNCTION JSON` writes `result.json`."""

import importlib
import json
import sys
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


def lightning(side, steps, url):
    import lightning

    import trackhub

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer, self.loss_fn, self.batch = mlp()

        def training_step(self, batch, index):
            loss = self.loss_fn(self.model(batch[0]), batch[1])
            self.log_dict({**SCALARS, "value_0": loss})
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
    else:
        own.experiment  # noqa: B018 - it opens the run, which is not part of the loop.
    trainer.fit(module, (module.batch for _ in range(steps)))
    if side == "trackhub":
        logger.close()
    check_arrived("mlflow", url, steps * len(SCALARS))
    return result


def between_bare_loops(bare, steps, run, finish, device="cpu"):
    """Times `run` between two bare loops, so that a drift in the machine's speed cancels."""
    import torch

    def timed(name, function):
        with stopwatch(result, name, steps):
            function()
            if device != "cpu":
                torch.cuda.synchronize()

    result = {}
    timed("before", bare)
    timed("loop", run())
    finish()
    timed("after", bare)
    return {"loop": result["loop"], "bare": (result["before"] + result["after"]) / 2}


def overhead(steps, backends, delivery, url=""):
    """What logging adds to the engine's loop."""
    import trackhub

    step, loggers = mlp_step(), []
    options = {"tensorboard": {"log_dir": "tb"}, "mlflow": {"tracking_uri": url, "experiment_name": Path.cwd().name}}

    def logged():
        trainer, chosen = trackhub.Engine(step), {name: options.get(name) for name in backends}
        loggers.append(trackhub.setup_logging(trainer, log_every_iters=1, backends=chosen, delivery=delivery))
        loggers[0].flush(timeout=120)  # The SDKs' start-up is no part of a step.
        return lambda: trainer.run(range(steps))

    result = between_bare_loops(
        lambda: trackhub.Engine(step).run(range(steps)), steps, logged, lambda: loggers[0].close()
    )
    for name in backends:
        check_arrived(name, url, steps * len(SCALARS))
    return result


def full_loop(side, steps, device):
    """The supervised trainer, common handlers and TensorBoard at every step."""
    from tests.backends.readers import read_tensorboard

    engines, _ = libraries(side)
    helpers = importlib.import_module("trackhub" if side == "trackhub" else "ignite.contrib.engines.common")
    step, (model, optimizer, loss_fn, batch), loggers = mlp_step(device), mlp(device), []

    def bare():
        for _ in range(steps):
            step()

    def full():
        trainer = engines.create_supervised_trainer(model, optimizer, loss_fn, device)
        helpers.setup_common_training_handlers(trainer, output_names=["loss"], log_every_iters=1)
        loggers.append(helpers.setup_tb_logging("tb", trainer, optimizer, log_every_iters=1))
        return lambda: trainer.run([batch] * steps)

    result = between_bare_loops(bare, steps, full, lambda: loggers[0].close(), device)
    if len(read_tensorboard("tb").scalars["training/loss"]) != steps:
        sys.exit("TensorBoard does not hold every loss")
    return result


if __name__ == "__main__":
    module, _, function = sys.argv[1].rpartition(".")
    measure = getattr(importlib.import_module(f"benchmarks.{module or 'sides'}"), function)
    Path("result.json").write_text(json.dumps(measure(**json.loads(sys.argv[2]))))
