"""Kill two real gloo ranks at random while they save in every step, and load all that they leave.

Every gradient is -1, so the weights and the optimizer's state are known for each iteration, and a mixture of two
checkpoints shows. The ranks are forked from this process, which spares them the import of torch.
"""

import argparse
import datetime
import itertools
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import trackhub
from trackhub import Checkpoint, Events
from trackhub.checkpoints.files import read_checkpoint

WIDTH, RANKS = 512, 2
NAMES = {
    "numbered": {},
    "one name": {"filename_pattern": "last.pt"},
    "best 2": {"n_saved": 2, "score_function": lambda engine: engine.state.iteration},
}
KINDS = list(itertools.product(["ddp", "fsdp2", "fsdp1"], ["blocking", "background"], NAMES))
FORK = multiprocessing.get_context("fork")


def build(layout):
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    nn.init.zeros_(model.weight)
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if layout == "fsdp2":
        return fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    return FullyShardedDataParallel(model, device_id=torch.device("cpu")) if layout == "fsdp1" else model


def check(tensor, expected):
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    assert local.numel() and (local == expected).all(), f"{local.unique().tolist()} in the place of {expected}"


def train(rank, kind, folder, meeting, shared):
    layout, mode, names = kind
    os.dup2(os.open(folder.with_suffix(f".{rank}.log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    torch.distributed.init_process_group("gloo", meeting.as_uri(), datetime.timedelta(seconds=60), RANKS, rank)
    model = build(layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=1)  # Its buffer is minus the iteration.
    trainer = trackhub.create_supervised_trainer(model, optimizer, lambda output, _: -output.sum())
    trainer.register_events(Checkpoint.SAVED_CHECKPOINT)
    save = Checkpoint._save

    def noted_save(self, store, states, admission, *arguments, **options):
        shared.saving[rank] = True
        result = save(self, store, states, admission, *arguments, **options)
        shared.saving[rank] = False
        if rank == 0:
            shared.saved.value = int(admission.new.priority)
        return result

    Checkpoint._save = noted_save
    to_save = {"model": model, "optimizer": optimizer, "trainer": trainer}
    options = {"save_every_iters": 1, "with_pbars": False, "background": mode == "background", **NAMES[names]}
    trackhub.setup_common_training_handlers(trainer, to_save=to_save, output_path=folder, resume_from="auto", **options)
    done, (weight,) = trainer.state.iteration, optimizer.param_groups[0]["params"]
    assert done >= shared.saved.value, f"resumed at {done}, though {shared.saved.value} was saved"
    check(weight, done * (done + 1) / 2)
    if done:
        check(optimizer.state[weight]["momentum_buffer"], -done)
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: shared.started.__setitem__(rank, True))
    trainer.run([(torch.ones(1, WIDTH), 0)] * 4000, max_epochs=1)  # Beyond this, float32 would round the weights.


class Shared:
    """What the ranks tell this process, in memory that outlives them."""

    def __init__(self):
        self.started, self.saving = FORK.RawArray("b", RANKS), FORK.RawArray("b", RANKS)
        self.saved = FORK.RawValue("q")


def kill_once(kind, folder, shared, rng):
    """Start the ranks and kill one, and the other a little later. Returns whether that was during a save."""
    shared.started[:] = shared.saving[:] = [False] * RANKS
    meeting = folder.with_suffix(".meeting")
    meeting.unlink(missing_ok=True)
    ranks = [FORK.Process(target=train, args=(rank, kind, folder, meeting, shared)) for rank in range(RANKS)]
    try:
        for rank in ranks:
            rank.start()
        # The first save of a process is slow, so most kills wait for it, and the others fall inside it.
        least_saved = shared.saved.value + (rng.random() < 0.8)
        while not all(shared.started) or shared.saved.value < least_saved:
            assert all(rank.is_alive() for rank in ranks), [log.read_text() for log in folder.parent.glob("*.log")]
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.3))
        was_saving = any(shared.saving)
        rng.choice(ranks).kill()
        time.sleep(rng.choice([0, rng.uniform(0, 0.1)]))
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
    return was_saving


def load_all(folder, saved):
    """Load each checkpoint into a plain model, and return how many there are."""
    iterations = []
    for path in folder.glob("[!.]*"):
        model, done = build("plain"), read_checkpoint(path)["trainer"]["iteration"]
        Checkpoint.load_objects({"model": model}, path)
        check(model.weight, done * (done + 1) / 2)
        iterations.append(done)
    assert max(iterations, default=0) >= saved, f"{saved} was saved, and {iterations} are left"
    return len(iterations)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="in all, shared among the kinds of save")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.optim.SGD(build("plain").parameters())  # An optimizer imports much, which the ranks then inherit.
    rng, kills = random.Random(options.seed), max(1, options.kills // len(KINDS))
    totals = [0, 0]
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            folder, shared, in_saves, loaded = Path(scratch, "saved"), Shared(), 0, 0
            for _ in range(kills):
                in_saves += kill_once(kind, folder, shared, rng)
                loaded += load_all(folder, shared.saved.value)
            left = len(list(folder.iterdir()))
        totals = [totals[0] + in_saves, totals[1] + loaded]
        print(
            f"{', '.join(kind)}: {kills} kills, {in_saves} in a save; saved {shared.saved.value}; {left} entries left"
        )
        sys.stdout.flush()
    print(f"{kills * len(KINDS)} kills, {totals[0]} of them in a save; all {totals[1]} checkpoints left were whole")


if __name__ == "__main__":
    main()
