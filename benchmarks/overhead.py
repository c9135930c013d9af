"""What a loop adds to a bare one: a few percent, on machines whose speed wanders by far more."""

import importlib
import os
import sys
import time
from itertools import repeat
from pathlib import Path
from types import FunctionType

from benchmarks.sides import check_arrived, libraries
from benchmarks.workloads import SCALARS, mlp, mlp_step

TURN = 10
TURNS = 150
STRETCH = 3000


def stolen_seconds():
    """How long the hypervisor has kept this thread's one core from running."""
    (core,) = os.sched_getaffinity(0)
    row = next(line for line in Path("/proc/stat").read_text().splitlines() if line.startswith(f"cpu{core} "))
    return int(row.split()[8]) / os.sysconf("SC_CLK_TCK")


class Clock:
    """Splits the training thread's time per step into working, which is its CPU time, and waiting."""

    def __init__(self, batch, device):
        self.batch, self.device = batch, device
        self.steps = self.working = self.waiting = 0

    def timed(self, steps):
        """Batches to train on. The first is not timed: it pays for the change from one loop to the other."""
        yield self.batch
        wall, cpu = self._read()
        yield from repeat(self.batch, steps)
        wall_after, cpu_after = self._read()
        self.steps += steps
        self.working += cpu_after - cpu
        self.waiting += wall_after - wall - (cpu_after - cpu)

    def _read(self):
        if self.device != "cpu":
            sys.modules["torch"].cuda.synchronize()
        return time.perf_counter() - stolen_seconds(), time.thread_time()


def compare(bare, trainer, settle, samples, batch=None, device="cpu"):
    """Seconds a step that `trainer` adds to `bare(batches)`, which runs inside the trainer's data.

    Work is compared in turns so short that both loops meet the same machine. Background threads would hold up both
    alike there, so waiting is compared in long stretches, with nothing left to deliver during the bare ones.
    """
    results = []
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    def batches():
        for _ in range(samples):
            bare_turns, turns, bare_stretches, stretch = (Clock(batch, device) for _ in range(4))
            settle()
            bare(bare_stretches.timed(STRETCH // 2))
            for _ in range(TURNS):
                bare(bare_turns.timed(TURN))
                yield from turns.timed(TURN)
            yield from stretch.timed(STRETCH)
            settle()
            bare(bare_stretches.timed(STRETCH // 2))
            results.append(
                {
                    "bare": bare_turns.working / bare_turns.steps,
                    "working": (turns.working - bare_turns.working) / turns.steps,
                    "waiting": (stretch.waiting - bare_stretches.waiting) / STRETCH,
                }
            )

    trainer.run(batches())
    return results


def use_one_path():
    """The set-up skips `log_metrics` only if that is `BaseLogger`'s own, so `HubLogger` gets an equal copy."""
    import trackhub

    original = trackhub.BaseLogger.log_metrics
    trackhub.HubLogger.log_metrics = FunctionType(original.__code__, original.__globals__, None, original.__defaults__)


def empty_steps(one_path, steps=15_000):
    """The training thread's CPU time for an empty step that the set-up logs."""
    import trackhub

    if one_path:
        use_one_path()
    trainer = trackhub.Engine(lambda engine, batch: SCALARS)
    with trackhub.setup_logging(trainer, log_every_iters=1, backends=[], provenance=False):
        started = time.thread_time()
        trainer.run(range(steps))
        return (time.thread_time() - started) / steps


def logging(samples, backends, delivery="thread", url="", one_path=False):
    """What logging adds to the engine's loop. With no backends there is no logger, which shows the method's error."""
    import trackhub

    if one_path:
        use_one_path()
    step, cores = mlp_step(), sorted(os.sched_getaffinity(0))
    trainer, bare = trackhub.Engine(step), lambda batches: trackhub.Engine(step).run(batches)
    if not backends:
        return compare(bare, trainer, lambda: None, samples)
    options = {"tensorboard": {"log_dir": "tb"}, "mlflow": {"tracking_uri": url, "experiment_name": Path.cwd().name}}
    chosen = {name: options.get(name) for name in backends}
    if delivery == "process":  # The trainer keeps one core to itself; the child and the server share the others.
        os.sched_setaffinity(0, cores[1:])
    logger = trackhub.setup_logging(trainer, log_every_iters=1, backends=chosen, delivery=delivery, close_timeout=120)
    for thread in os.listdir("/proc/self/task") if delivery == "process" else ():
        os.sched_setaffinity(int(thread), cores[:1])
    results = compare(bare, trainer, logger.flush, samples)
    logger.close()
    for name in backends:
        check_arrived(name, url, trainer.state.iteration * len(SCALARS))
    return results


def full_loop(side, samples, device):
    """The supervised trainer, common handlers and TensorBoard at every step."""
    from tests.backends.readers import read_tensorboard

    engines, _ = libraries(side)
    helpers = importlib.import_module("trackhub" if side == "trackhub" else "ignite.contrib.engines.common")
    model, optimizer, loss_fn, batch = mlp(device)

    def bare(batches):
        for x, y in batches:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            optimizer.step()

    bare(repeat(batch, 100))
    trainer = engines.create_supervised_trainer(model, optimizer, loss_fn, device)
    helpers.setup_common_training_handlers(trainer, output_names=["loss"], log_every_iters=1)
    logger = helpers.setup_tb_logging("tb", trainer, optimizer, log_every_iters=1)
    results = compare(
        bare, trainer, logger.flush if side == "trackhub" else logger.writer.flush, samples, batch, device
    )
    logger.close()
    if len(read_tensorboard("tb").scalars["training/loss"]) != trainer.state.iteration:
        sys.exit("TensorBoard does not hold every loss")
    return results
