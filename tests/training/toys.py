"""Small models and data for the tests of the training loop."""

import torch
from torch import nn
from torch.nn.functional import mse_loss

import trackhub
from tests.stand_in import OnDevice


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(3, 1)


def batches(count, nan_at=None, seed=1):
    """Pairs of four examples; the input of iteration `nan_at` holds a NaN."""
    generator = torch.Generator().manual_seed(seed)
    pairs = [(torch.randn(4, 3, generator=generator), torch.randn(4, 1, generator=generator)) for _ in range(count)]
    if nan_at:
        pairs[nan_at - 1][0][0, 0] = torch.nan
    return pairs


def on_device(pairs):
    return [(OnDevice(x), OnDevice(y)) for x, y in pairs]


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1, **options})


def trainer_for(model, optimizer=None, loss_fn=mse_loss, **options):
    return trackhub.create_supervised_trainer(model, optimizer or sgd(model), loss_fn, **options)


def collect(engine, event, read):
    """A list that gains `read(engine.state)` at each event."""
    seen = []
    engine.add_event_observer(event, lambda: seen.append(read(engine.state)))
    return seen


def weights(model):
    return torch.cat([parameter.detach().cpu().reshape(-1) for parameter in model.parameters()]).tolist()


def echo():
    """An engine whose output is its batch."""
    return trackhub.Engine(lambda engine, batch: batch)


def through_a_file(state):
    torch.save(state, "state.pt")
    return torch.load("state.pt", weights_only=True)
