"""One measurement, in a process of its own: `python -m benchmarks.sides FUNCTION JSON` writes `result.json`."""

import importlib
import json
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


def image(side, steps, form):
    """Logs a 512x512 image now and then, as training does, and times the calls alone."""
    import numpy
    import torch
    from torch.utils.tensorboard import SummaryWriter

    import trackhub
    from tests.backends.readers import read_tensorboard

    rng = numpy.random.default_rng(0)
    shades = numpy.linspace(0, 0.8, 512) + 0.2 * rng.random((3, 512, 512))
    picture = torch.tensor(shades).float() if form == "floats" else torch.tensor(shades * 255).byte()
    logger = trackhub.TensorboardLogger("tb") if side == "trackhub" else SummaryWriter("tb")
    log = logger.log_image if side == "trackhub" else logger.add_image
    log("warm-up", picture, 0)
    seconds = 0
    for step in range(steps):
        time.sleep(0.1)
        started = time.perf_counter()
        log("image", picture, step)
        seconds += time.perf_counter() - started
    logger.close()
    if len(read_tensorboard("tb").images) != steps + 1:
        sys.exit("TensorBoard does not hold every image")
    return {"loop": seconds / steps}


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


if __name__ == "__main__":
    module, _, function = sys.argv[1].rpartition(".")
    measure = getattr(importlib.import_module(f"benchmarks.{module or 'sides'}"), function)
    Path("result.json").write_text(json.dumps(measure(**json.loads(sys.argv[2]))))
