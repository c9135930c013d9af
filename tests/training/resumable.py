"""A training with every source of randomness. As a script, it runs one stretch of it on each of two ranks."""

import os
import random
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import trackhub
from trackhub import Checkpoint, DeterministicEngine, Events


def noise():
    return random.random() + np.random.rand() + torch.rand(()).item()


class Noisy(Dataset):
    def __init__(self, size=20):
        self.size, self.loaded = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded += 1
        return torch.tensor([index, noise()])


class Training:
    def __init__(self, data, seed=0, device="cpu", wrap=lambda model: model):
        trackhub.manual_seed(seed)
        self.data, self.device, self.seen, self.completed = data, device, [], []
        self.model = wrap(nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5), nn.Linear(8, 1)).to(device))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        self.trainer = trainer = DeterministicEngine(self.step)
        self.to_save = {"trainer": trainer, "model": self.model, "optimizer": self.optimizer, "scheduler": scheduler}
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self.note_epoch)
        trainer.add_event_observer(Events.ITERATION_COMPLETED(every=3), noise)
        if isinstance(sampler := getattr(data, "sampler", None), DistributedSampler):
            trainer.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(trainer.state.epoch))

    def step(self, engine, batch):
        self.seen.append((engine.state.epoch, batch.tolist()))
        self.optimizer.zero_grad()
        loss = (self.model(batch.to(self.device)) - noise()).abs().mean()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def note_epoch(self, engine):
        self.completed.append((engine.state.epoch, float(engine.state.output), noise()))

    def save_on(self, event, folder="saved"):
        self.trainer.add_event_handler(event, Checkpoint(self.to_save, folder, n_saved=None))
        return self

    def load(self, iteration, folder="saved"):
        Checkpoint.load_objects(self.to_save, f"{folder}/checkpoint_{iteration}.pt")
        return self

    def run(self, max_epochs=3, **options):
        self.trainer.run(self.data, max_epochs=max_epochs, **options)
        return self

    def weights(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).tolist()


class OwnState:
    """A loader that keeps its own position, and whose order the global generators do not decide."""

    def __init__(self, seed=0):
        self.random, self.position, self.loaded = random.Random(seed), 0, 0

    def __len__(self):
        return 4

    def __iter__(self):
        while self.position < len(self):
            self.position += 1
            self.loaded += 1
            yield torch.tensor([[self.position, self.random.random()]])
        self.position = 0

    def state_dict(self):
        return {"random": self.random.getstate(), "position": self.position}

    def load_state_dict(self, state):
        self.random.setstate(state["random"])
        self.position = state["position"]


def run_on_rank(rank, resume_at):
    torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/group{resume_at}", rank=rank, world_size=2)
    dataset, results = Noisy(40), {}
    loaders = {
        "workers": DataLoader(dataset, 2, sampler=DistributedSampler(dataset), num_workers=1),
        "own state": OwnState(rank),
    }
    for name, loader in loaders.items():
        training = Training(loader, 10 * resume_at + rank, wrap=nn.parallel.DistributedDataParallel)
        if resume_at:
            training.load(resume_at, name)
        else:
            training.save_on(Events.ITERATION_COMPLETED, name)
        results[name] = training.run().seen, training.weights()

    # Scores that differ by rank must neither hang a save nor stop one rank alone.
    training, writes = Training(OwnState(rank), wrap=nn.parallel.DistributedDataParallel), []
    trainer, sign = training.trainer, -1 if rank else 1
    best = Checkpoint(training.to_save, lambda state, name: writes.append(name), "", lambda e: sign * e.state.iteration)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, best)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, trackhub.EarlyStopping(2, best.score_function, trainer))
    results["stop"] = training.run().trainer.state.iteration, len(writes)
    torch.save(results, f"rank{rank}-from{resume_at}.result")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # Optimizers import it; once here is cheaper than once per rank.

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for resume_at in map(int, sys.argv[1:]):
        torch.multiprocessing.start_processes(run_on_rank, (resume_at,), nprocs=2, start_method="fork")
