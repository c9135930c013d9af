"""Kill a job at random moments, delete its disk, and resume it on a new machine, with all it has in a real bucket.

It must end with the curve, the weights and the best models of an unbroken run. The jobs are forked from this process,
which spares them the import of torch.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import trackhub
from tests.quiet import stay_on_loopback
from tests.servers import S3Server, wait_for
from tests.training.toys import batches, linear, sgd, trainer_for, weights
from trackhub import Checkpoint, Events
from trackhub.mirror import copy
from trackhub.mirror.bucket import Bucket

FORK = multiprocessing.get_context("fork")


class Shared:
    """What the jobs tell this process, in memory that outlives them."""

    def __init__(self):
        self.steps, self.furthest, self.saved = (FORK.RawValue("q") for _ in range(3))


def train(place, shared, last_step=None, background=False):
    model = linear()
    optimizer = sgd(model, lr=0.01, momentum=0.9)
    trainer = trainer_for(model, optimizer, deterministic=True)
    trainer.register_events(Checkpoint.SAVED_CHECKPOINT)
    options = {"background": background, "n_saved": 2}
    score = lambda engine: engine.state.iteration // 10 + engine.state.iteration * 7 % 11  # noqa: E731
    saver = trackhub.DiskSaver(f"{place}/checkpoints", require_empty=False)
    best = Checkpoint(
        {"model": model}, saver, "best", score, global_step_transform=lambda *_: trainer.state.iteration, **options
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=7), best)

    @trainer.on(Events.ITERATION_COMPLETED)
    def after_step():
        shared.steps.value += 1
        shared.furthest.value = max(shared.furthest.value, trainer.state.iteration)
        if trainer.state.iteration == last_step:
            trainer.terminate()
        time.sleep(0 if last_step else 0.005)

    with trackhub.setup_logging(trainer, log_every_iters=1, run_dir=place):
        trackhub.setup_common_training_handlers(
            trainer,
            to_save={"model": model, "optimizer": optimizer},
            save_handler=saver,
            save_event=Events.ITERATION_COMPLETED(every=10),
            resume_from="auto",
            with_pbars=False,
            **options,
        )
        assert trainer.state.iteration >= shared.saved.value, f"{shared.saved.value} was saved, and is lost"
        shared.saved.value = trainer.state.iteration
        trainer.run(batches(23), max_epochs=10**6)


def start_on_new_machine(disk, *arguments):
    def main():
        os.chdir(disk)
        os.dup2(os.open(disk.with_suffix(".log"), os.O_WRONLY | os.O_CREAT), 2)
        os.environ.update(XDG_CACHE_HOME=str(disk / "cache"), XDG_STATE_HOME=str(disk / "state"))
        copy.LEASE, copy.INTERVAL = 1.0, 0.1
        train(*arguments)

    disk.mkdir()
    job = FORK.Process(target=main)
    job.start()
    return job


def kill_once(disk, url, shared, rng):
    """Most kills come some steps into the training, and the others while the job starts."""
    enough = shared.steps.value + (rng.randint(1, 30) if rng.random() < 0.8 else 0)
    is_early = enough == shared.steps.value
    job = start_on_new_machine(disk, url, shared, None, rng.random() < 0.5)
    wait_for(lambda: shared.steps.value >= enough or not job.is_alive())
    time.sleep(rng.uniform(0, 2 if is_early else 0.1))
    assert job.is_alive(), disk.with_suffix(".log").read_text()
    whole_machine = psutil.Process(job.pid)
    whole_machine.suspend()
    for process in [*whole_machine.children(recursive=True), whole_machine]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.join()
    assert job.exitcode == -signal.SIGKILL
    shutil.rmtree(disk)


def outcome(place, names):
    """Return the run's curves, and the weights in each checkpoint."""
    run, saved = trackhub.read_run(place), {}
    for name in names:
        Checkpoint.load_objects({"model": (model := linear(1))}, f"{place}/checkpoints/{name}")
        saved[name] = weights(model)
    return run.status, {key: (each.steps.tolist(), each.values.tolist()) for key, each in run.scalars.items()}, saved


def soak(url, scratch, kills, seed):
    torch.set_num_threads(1)
    sgd(linear())  # An optimizer imports much, which the jobs then inherit.
    rng, shared, unbroken = random.Random(seed), Shared(), scratch / "unbroken-run"
    for life in range(kills):
        kill_once(scratch / f"machine-{life}", url, shared, rng)
    last_step = shared.furthest.value + 15
    for disk, place, memory in ((scratch / "last", url, shared), (scratch / "unbroken", unbroken, Shared())):
        job = start_on_new_machine(disk, place, memory, last_step)
        job.join()
        assert job.exitcode == 0, disk.with_suffix(".log").read_text()
    expected = outcome(unbroken, os.listdir(unbroken / "checkpoints"))
    found = outcome(url, [name for name in Bucket(url).entries("checkpoints") if name.endswith(".pt")])
    assert [steps for steps, _ in found[1].values()] == [list(range(1, last_step + 1))]
    assert found == expected, (found[::2], expected[::2])
    print(f"{kills} machines lost; {shared.steps.value} steps trained for a run of {last_step}")
    print(f"its curve and its {len(found[2])} checkpoints are those of an unbroken run")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    stay_on_loopback()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        with S3Server(scratch) as server:
            os.environ.update(server.environment)
            soak("s3://lab/run", scratch, options.kills, options.seed)


if __name__ == "__main__":
    main()
