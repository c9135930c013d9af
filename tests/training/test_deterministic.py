import itertools
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler, get_worker_info

from tests.training import resumable
from tests.training.resumable import Noisy, OwnState, Training, noise
from trackhub import Checkpoint, DeterministicEngine, Events, manual_seed


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.tensor([index, noise()]) for index in torch.randperm(8).tolist())


class EndlessSampler(Sampler):
    def __iter__(self):
        while True:
            yield int(torch.randint(8, ()))


def distributed_loader():
    return DataLoader(Noisy(16), 2, sampler=DistributedSampler(range(16), num_replicas=2, rank=1))


def assert_goes_on_exactly(resumed, unbroken, done):
    assert resumed.seen == unbroken.seen[done:], f"resumed at {done}"
    assert resumed.weights() == unbroken.weights(), f"resumed at {done}"


@pytest.mark.parametrize(
    ("make_data", "epoch_length"),
    [
        (lambda: DataLoader(Noisy(8), 2, shuffle=True), None),
        (lambda: DataLoader(Noisy(8), 2, shuffle=True), 3),
        (lambda: DataLoader(Noisy(5), 2, shuffle=True), 4),
        (lambda: DataLoader(Noisy(4), None, shuffle=True), None),
        (lambda: DataLoader(Noisy(8), 2, shuffle=True, generator=torch.Generator().manual_seed(1)), None),
        (lambda: DataLoader(Noisy(8), 2, sampler=EndlessSampler()), 3),
        (distributed_loader, None),
        (distributed_loader, 3),
        (lambda: DataLoader(Stream(), 2), None),
        (lambda: (torch.tensor([index, noise()]) for index in itertools.count()), 3),
        (OwnState, None),
        (OwnState, 3),
    ],
)
def test_a_resume_at_any_iteration_is_bit_equal(make_data, epoch_length):
    unbroken = Training(make_data()).save_on(Events.ITERATION_COMPLETED).run(epoch_length=epoch_length)
    for done in range(1, len(unbroken.seen) + 1):
        resumed = Training(make_data(), seed=done).load(done).run()
        assert_goes_on_exactly(resumed, unbroken, done)
        epoch = unbroken.seen[done - 1][0]
        assert resumed.completed == unbroken.completed[epoch - 1 :]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_restart_after_batch_14_loads_no_skipped_batch(device):
    def training(seed):
        return Training(DataLoader(Noisy(20), 2, shuffle=True), seed, device)

    unbroken = training(0).run()
    stopped = training(0).save_on(Events.ITERATION_COMPLETED(once=14))
    stopped.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=14), stopped.trainer.terminate)
    stopped.run()
    resumed = training(1).load(14).run()
    assert_goes_on_exactly(resumed, unbroken, 14)
    assert resumed.data.dataset.loaded == 2 * 16
    assert resumed.trainer.state.dataloader is resumed.data

    orders = [[index for e, batch in unbroken.seen if e == epoch for index, _ in batch] for epoch in (1, 2, 3)]
    assert all(sorted(order) == list(range(20)) for order in orders)
    assert orders[0] != orders[1] != orders[2]
    assert training(1).run().seen != unbroken.seen


def check_dataset(worker_id):
    assert type(get_worker_info().dataset) is Noisy


def test_augmentation_in_workers_resumes_exactly_even_with_other_workers():
    def training(seed, **workers):
        return Training(DataLoader(Noisy(10), 2, shuffle=True, worker_init_fn=check_dataset, **workers), seed)

    unbroken = training(0, num_workers=2, persistent_workers=True).save_on(Events.ITERATION_COMPLETED).run()
    assert len({value for _, batch in unbroken.seen for _, value in batch}) == 30
    assert_goes_on_exactly(training(1, num_workers=2, persistent_workers=True).load(3).run(), unbroken, 3)
    assert_goes_on_exactly(training(2, num_workers=1).load(7).run(), unbroken, 7)


def test_a_loader_with_its_own_state_is_not_read_again():
    Training(OwnState()).save_on(Events.ITERATION_COMPLETED).run()
    assert Training(OwnState(seed=5)).load(6).run().data.loaded == 6


@pytest.mark.parametrize(
    ("event", "name", "done"),
    [
        (Events.STARTED, 0, 0),
        (Events.EPOCH_STARTED(once=2), 4, 4),
        (Events.GET_BATCH_COMPLETED(once=5), 5, 5),
        (Events.ITERATION_STARTED(once=8), 8, 7),
        (Events.EPOCH_COMPLETED(once=2), 8, 8),
    ],
)
def test_a_checkpoint_of_any_event_resumes_exactly(event, name, done):
    def training(seed):
        return Training(DataLoader(Noisy(8), 2, shuffle=True), seed)

    unbroken = training(0).save_on(event).run()
    assert_goes_on_exactly(training(1).load(name).run(), unbroken, done)


@pytest.mark.parametrize("skip_completed", [False, True])
def test_cut_epochs_and_switched_data_resume_exactly(skip_completed):
    def training(seed):
        result = Training(DataLoader(Noisy(8), 2, shuffle=True), seed)
        trainer, other = result.trainer, DataLoader(Noisy(12), 2, shuffle=True)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), trainer.terminate_epoch, skip_completed)
        trainer.add_event_handler(Events.EPOCH_STARTED(after=2), trainer.set_data, other)
        return result

    unbroken = training(0).save_on(Events.ITERATION_COMPLETED).run(4)
    assert len(unbroken.seen) == 14
    for done in range(1, 15):
        assert_goes_on_exactly(training(1).load(done).run(4), unbroken, done)


@pytest.mark.parametrize("make_data", [lambda: DataLoader(Noisy(20), 2, shuffle=True), OwnState])
@pytest.mark.parametrize("stop", ["terminate", "interrupt"])
def test_stopping_every_five_iterations_changes_nothing(stop, make_data):
    unbroken, stopped = Training(make_data()).run(2, epoch_length=10), Training(make_data())
    stopped.trainer.add_event_handler(Events.ITERATION_COMPLETED(every=5), getattr(stopped.trainer, stop))
    assert [stopped.run(2, epoch_length=10).trainer.state.epoch for _ in range(4)] == [1, 1, 2, 2]
    stopped.run(2)
    assert_goes_on_exactly(stopped, unbroken, 0)
    assert stopped.completed == unbroken.completed


def test_a_finished_run_goes_further_or_starts_over():
    def training():
        return Training(DataLoader(Noisy(8), 2, shuffle=True))

    unbroken, extended = training().run(), training().run(2).run(3)
    assert_goes_on_exactly(extended, unbroken, 0)
    assert [epoch for epoch, _ in extended.run(3).seen[12:]] == [epoch for epoch, _ in unbroken.seen]
    assert extended.seen[12:] != unbroken.seen


def test_the_draws_after_loading_are_those_after_saving():
    engine, after_saving = DeterministicEngine(lambda engine, batch: noise()), []
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), Checkpoint({"trainer": engine}, "saved"))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: after_saving.append(noise()))
    last = engine.run(epoch_length=4).output
    manual_seed(7)
    resumed = DeterministicEngine(lambda engine, batch: noise())
    resumed.load_state_dict(torch.load("saved/trainer_2.pt", weights_only=True))
    assert [noise()] == after_saving
    assert resumed.run().output == last


def test_the_state_of_a_plain_engine_loads():
    seen = []
    engine = DeterministicEngine(lambda engine, batch: seen.append(batch))
    engine.load_state_dict({"iteration": 4, "epoch_length": 3, "max_epochs": 2})
    engine.run("abc")
    assert seen == ["b", "c"]


def test_two_ranks_resume_exactly_in_new_processes_with_one_writer():
    subprocess.run([sys.executable, resumable.__file__, "0", "7"], check=True, timeout=500)
    unbroken, resumed = ([torch.load(f"rank{rank}-from{done}.result") for rank in (0, 1)] for done in (0, 7))
    for loader in ("workers", "own state"):
        assert unbroken[0][loader][0] != unbroken[1][loader][0]
        for whole, rest in zip(unbroken, resumed, strict=True):
            seen, weights = whole[loader]
            assert rest[loader] == (seen[7:], weights)
    assert [results["stop"] for results in unbroken] == [(3, 3), (3, 0)]


@pytest.mark.parametrize("iteration", [4, 5, 12, 13])
def test_counters_alone_go_on_in_the_data_when_an_epoch_is_not_one_pass(iteration):
    seen = []
    engine = DeterministicEngine(lambda engine, batch: seen.append(batch))
    engine.load_state_dict({"iteration": iteration, "epoch_length": 4, "max_epochs": 4})
    engine.run(list(range(10)))
    assert seen == [index % 10 for index in range(iteration, 16)]
