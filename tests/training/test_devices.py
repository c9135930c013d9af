"""What devices ask of logging, as far as the stand-in can show it. The rest is in test_cuda.py."""

import math
import threading

import pytest
import torch

import trackhub
from tests import stand_in
from tests.helpers import curve
from tests.stand_in import OnDevice
from tests.training.toys import echo
from trackhub import Checkpoint, Events, device
from trackhub.training.deterministic import randomness
from trackhub.training.finite import nan_level_of_all


def test_a_device_that_allows_one_thread_is_read_by_the_training_thread_alone(monkeypatch):
    monkeypatch.setattr(device, "SINGLE_THREADED_DEVICES", ("meta",))
    monkeypatch.setattr(stand_in, "reads", [])
    engine = echo()
    trackhub.setup_common_training_handlers(engine, output_names=["loss"], log_every_iters=1)
    with trackhub.setup_logging(engine, log_every_iters=1, run_dir="run") as logger:
        engine.run([OnDevice(torch.tensor(2.0))] * 20)
        logger.log_histogram("spread", OnDevice(torch.ones(3)), 1)
        logger.log_image("picture", OnDevice(torch.ones(2, 2)), 1)
    assert set(stand_in.reads) == {threading.current_thread()}
    assert curve(trackhub.read_run("run"), "training/loss") == [(step, 2) for step in range(1, 21)]


def test_an_output_whose_memory_validation_reuses_is_logged_and_judged_as_it_was():
    memory = OnDevice(torch.zeros(()))
    engine = trackhub.Engine(lambda engine, batch: memory.fill_(batch))
    engine.add_event_handler(Events.ITERATION_COMPLETED, trackhub.TerminateOnNan())
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: memory.fill_(torch.nan))
    with trackhub.setup_logging(engine, log_every_iters=2, run_dir="run"):
        engine.run([1, 2, 3])
    assert (curve(trackhub.read_run("run"), "training/loss"), engine.failure) == ([(2, 2), (3, 3)], None)


def test_the_weights_of_a_checkpoint_are_checked_in_one_read():
    model = stand_in.move_model(torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(5))))
    saved, before = [], stand_in.reads_on_this_thread()
    Checkpoint({"model": model}, lambda state, name: saved.append(name))(echo())
    assert (saved, stand_in.reads_on_this_thread() - before) == (["model_0.pt"], 1)


@pytest.mark.parametrize("where", [OnDevice, pytest.param(torch.Tensor.cuda, marks=pytest.mark.cuda)])
@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf, 3e38])
def test_one_bad_number_among_many_gradients_is_found(where, number):
    gradients = [torch.ones(()), torch.ones(0), torch.ones(3).half(), torch.tensor([3e38, number, 1])]
    for chosen in (gradients, gradients[-1:] * 2):
        assert math.isfinite(nan_level_of_all([where(each) for each in chosen]).item()) == math.isfinite(number)


def test_the_generators_of_all_gpus_are_kept(monkeypatch):
    generators = {0: torch.tensor(10), 1: torch.tensor(11)}
    two_gpus = {
        "is_initialized": lambda: True,
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_rng_state": lambda: generators[1],
        "get_rng_state_all": lambda: list(generators.values()),
        "set_rng_state": lambda state, index=1: generators.update({index: state}),
    }
    for name, function in two_gpus.items():
        monkeypatch.setattr(torch.cuda, name, function)
    randomness.keep_random_state(generators.clear)()
    assert generators == {0: 10, 1: 11}


@pytest.mark.parametrize(
    ("backends", "expected"), [("cpu:gloo,meta:nccl", "meta"), ("meta:nccl", "meta"), ("cpu:gloo,meta:gloo", "cpu")]
)
def test_a_collectives_device_comes_from_the_group_alone(monkeypatch, backends, expected):
    devices = []
    imitation = {
        "is_initialized": lambda: True,
        "get_world_size": lambda group=None: 2,
        "get_backend_config": lambda group=None: backends,
        "all_reduce": lambda tensor, *_: devices.append(tensor.device.type),
    }
    for name, function in imitation.items():
        monkeypatch.setattr(torch.distributed, name, function)
    with stand_in.MetaIsTheDevice():
        for flag in (0.0, torch.zeros(()), OnDevice(torch.zeros(()))):
            device.DeferredCheck(1).check(1, flag)
            trackhub.distributed.all_reduce(flag)
    assert devices == [expected] * 6
