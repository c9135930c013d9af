"""A signal to a whole job: its loaders' workers, and a long validation. The ranks' cases run in one launch."""

import os
import signal
import subprocess
import time
import warnings
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

import psutil
import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trackhub
from tests.helpers import run_script
from tests.training.forked_ranks import launch, run_on_ranks
from tests.training.toys import batches, linear, sgd, trainer_for, weights
from trackhub import Events
from trackhub.checkpoints import sigterm
from trackhub.distributed import all_reduce, barrier, get_rank
from trackhub.training.supervised import step

JOB = """
import os, signal, subprocess, sys, torch, trackhub
from torch.utils.data import DataLoader

def signal_the_job():
    subprocess.run(f"kill -TERM -{os.getpid()}", shell=True, check=True, process_group=0)

def step(engine, batch):
    starting = iter(DataLoader(texts, None, num_workers=1, multiprocessing_context=method))
    signal_the_job()
    print(len(list(starting)), len(list(persistent)), persistent._iterator._workers[0].pid)
    engine.half_sent = iter(persistent)

if __name__ == "__main__":
    method, texts = sys.argv[1], [f"{index} " * 50_000 for index in range(6)]
    persistent = DataLoader(texts, None, num_workers=1, multiprocessing_context=method, persistent_workers=True)
    next(iter(persistent))
    trainer = trackhub.Engine(step)
    trainer.add_event_handler(trackhub.Events.EPOCH_STARTED, lambda: list(persistent))
    trackhub.setup_common_training_handlers(trainer, to_save={"model": torch.nn.Linear(1, 1)}, output_path="saved")
    trainer.run(range(5))
"""

ENDS_BY_ITSELF = """
import torch, trackhub
loader = torch.utils.data.DataLoader(range(3), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
trainer = trackhub.Engine(lambda engine, batch: 0)
trackhub.setup_common_training_handlers(trainer, to_save={"trainer": trainer}, output_path="saved", with_pbars=False)
trainer.run(loader)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_live_through_the_signal_whether_old_or_just_starting_and_end_with_their_rank(method):
    job = run_script(JOB, method, timeout=200, env=os.environ | {"PYTHONUNBUFFERED": "1"})
    assert job.returncode == -signal.SIGTERM, job.stderr
    starting, persistent, worker = map(int, job.stdout.split())
    assert (starting, persistent, os.listdir("saved")) == (6, 6, ["training_model_1.pt"])
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(worker).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)


def test_shielded_workers_do_not_hold_up_the_interpreters_exit():
    job = run_script(ENDS_BY_ITSELF, timeout=120)
    assert (job.returncode, job.stderr) == (0, "")


def stop_a_program(batch):
    with subprocess.Popen(["sleep", "60"]) as program:
        program.terminate()
    return program.returncode


def test_a_program_that_a_worker_starts_gets_its_signals_and_the_loader_is_left_as_it_was():
    trainer = trackhub.Engine(lambda engine, batch: batch)
    trackhub.setup_common_training_handlers(trainer, to_save={"model": linear()}, output_path="saved")
    options = {"collate_fn": stop_a_program, "worker_init_fn": stop_a_program, "multiprocessing_context": "fork"}
    loader = DataLoader([0], num_workers=1, **options)
    assert (trainer.run(loader).output, loader.worker_init_fn) == (-signal.SIGTERM, stop_a_program)


@contextmanager
def impatient():
    """The signal waits only for a moment, and then reaches a handler that lets the test go on."""
    earlier = signal.signal(signal.SIGTERM, lambda *_: None)
    with mock.patch.multiple(sigterm, PATIENCE=0.05, LOOK_INTERVAL=0.02):
        yield
    signal.signal(signal.SIGTERM, earlier)


def command(folder, event, *, signals=False, by_hand=False, deterministic=False, exchanges=False):
    """Returns what the handlers around a validation have seen, and the weights. The first validation may be endless."""
    model, seen = linear(), []
    optimizer = sgd(model)
    scheduler = ExponentialLR(optimizer, 0.5)
    wrapped = DistributedDataParallel(model) if torch.distributed.is_initialized() else model
    trainer = trainer_for(wrapped, optimizer, deterministic=deterministic, gradient_accumulation_steps=3)

    def evaluate(engine, batch):
        if signals and batch == 0 and get_rank() == 0:
            signal.raise_signal(signal.SIGTERM)
        time.sleep(0.01 * (1 + get_rank()))
        return all_reduce(1) if exchanges else 1

    def validate():
        data = range(20_000 if signals else 1)
        if by_hand:
            for batch in DataLoader(data):
                evaluate(None, batch)
        else:
            trackhub.Engine(evaluate).run(data)
        seen.append(("validated", trainer.state.epoch, trainer.state.iteration))

    trainer.add_event_handler(event, lambda: (scheduler.step(), seen.append("before")))
    if get_rank() == 0:
        trainer.add_event_handler(event, lambda: None)
    trainer.add_event_handler(event, validate)
    trainer.add_event_handler(event, lambda: seen.append(("after", trainer.state.output.item())))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: seen.append("epoch"))
    to_save = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    trackhub.setup_common_training_handlers(trainer, None, to_save, output_path=folder, resume_from="auto")
    trainer.run(batches(4, seed=get_rank()), max_epochs=2)
    barrier()
    return seen, weights(model)


def a_long_validation_is_cut_short_and_made_up_for(event, **options):
    folder = f"{event.name}{sorted(options.items())}"
    whole, final = command(f"unbroken{folder}", event, **options)
    with impatient():
        first, _ = command(folder, event, signals=True, **options)
    rest, resumed = command(folder, event, **options)
    assert (first[-1], first + rest) == ("before", whole)
    assert resumed == pytest.approx(final, rel=1e-6)


EVENTS = {
    "epoch": Events.EPOCH_COMPLETED,
    "last epoch": Events.EPOCH_COMPLETED(once=2),
    "step": Events.ITERATION_COMPLETED(every=5),
    "an epoch's last step": Events.ITERATION_COMPLETED(every=4),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("options", [{}, {"by_hand": True}, {"deterministic": True}], ids=str)
@pytest.mark.parametrize("event", EVENTS)
def test_a_long_validation_is_cut_short_and_the_resume_runs_each_handler_once(event, options):
    a_long_validation_is_cut_short_and_made_up_for(EVENTS[event], **options)


def test_a_validation_that_swallows_the_cut_is_cut_again():
    trainer, seen = trainer_for(model := linear()), []

    @trainer.on(Events.EPOCH_COMPLETED)
    def validate():
        with suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
            time.sleep(60)
        time.sleep(60)
        seen.append("validated")

    trackhub.setup_common_training_handlers(trainer, to_save={"model": model}, output_path="saved")
    with impatient():
        trainer.run(batches(2), max_epochs=2)
    assert (seen, os.listdir("saved")) == ([], ["training_model_2.pt"])


def evaluate_twice(folder, *, signal_at=None, apart=False, patience=9, cuts=True):
    """Returns all that a training leaves behind. One evaluator runs on two data sets, and on a third at the end."""
    model, tested = linear(), []
    trainer = trainer_for(model, gradient_accumulation_steps=3)
    first, second, third = [1.0], [2.0], [3.0]

    def evaluate(engine, loss):
        engine.state.metrics["loss"] = loss
        if (trainer.state.iteration, loss) == signal_at:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(60 * cuts)

    evaluator = trackhub.Engine(evaluate)
    for group in [[first], [second]] if apart else [[first, second]]:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda _, group: list(map(evaluator.run, group)), group)
    trainer.add_event_handler(Events.COMPLETED, lambda: tested.append(evaluator.run(third).metrics["loss"]))
    trackhub.setup_common_training_handlers(trainer, None, {"model": model}, output_path=folder, resume_from="auto")
    stopping = trackhub.add_early_stopping_by_val_score(patience, evaluator, trainer, "loss")
    with trackhub.setup_logging(trainer, None, {"a": evaluator, "b": evaluator}, run_dir=f"{folder}/run"):
        trainer.run(batches(4), max_epochs=3)
    scalars = trackhub.read_run(f"{folder}/run").scalars
    curves = {key: (curve.steps.tolist(), curve.values.tolist()) for key, curve in scalars.items() if "loss" in key}
    return curves, stopping.counter, tested, weights(model)


class Died(BaseException):
    """Stands for the end of the process."""


def die(number, frame):
    raise Died


@pytest.mark.parametrize(
    ("signal_at", "options"),
    [
        ((4, 2.0), {}),
        ((4, 2.0), {"apart": True}),
        ((8, 2.0), {"apart": True}),
        ((12, 2.0), {}),
        ((12, 2.0), {"cuts": False}),
        ((12, 3.0), {}),
        ((8, 2.0), {"patience": 2}),
        ((8, 2.0), {"patience": 2, "apart": True}),
        ((8, 2.0), {"patience": 2, "cuts": False}),
    ],
    ids=str,
)
def test_after_a_signal_in_an_evaluation_each_counts_once_under_its_tag_and_the_run_is_completed(signal_at, options):
    unbroken = evaluate_twice("unbroken", **options)
    with impatient(), mock.patch.object(sigterm, "PATIENCE", 0.05 if options.get("cuts", True) else 600):
        signal.signal(signal.SIGTERM, die)
        with pytest.raises(Died):
            evaluate_twice("stopped", signal_at=signal_at, **options)
    assert evaluate_twice("stopped", **options) == unbroken
    assert evaluate_twice("stopped", **options)[2] == []


def test_a_job_that_finds_the_training_done_logs_its_test_under_the_tag_of_that_evaluator():
    def evaluate(engine, batch):
        engine.state.metrics["score"] = batch

    for is_tested in (False, True):
        model, tester = linear(), trackhub.Engine(evaluate)
        trainer = trainer_for(model)
        trackhub.setup_common_training_handlers(trainer, None, {"model": model}, output_path="c", resume_from="auto")
        with trackhub.setup_logging(trainer, None, {"test": tester}, run_dir="run"):
            trainer.run(batches(2))
            if is_tested:
                tester.run([0.5])
    assert set(trackhub.read_run("run").scalars) == {"training/loss", "test/score"}


def a_resume_inside_a_window_is_exact(deterministic):
    def train(folder, **options):
        model = DistributedDataParallel(linear())
        trainer = trainer_for(model, deterministic=deterministic, gradient_accumulation_steps=4)
        options |= {"to_save": {"model": model}, "output_path": f"{folder}{deterministic}", "n_saved": None}
        trackhub.setup_common_training_handlers(trainer, save_every_iters=5, with_pbars=False, **options)
        trainer.run(batches(14, seed=get_rank()))
        barrier()
        return weights(model)

    unbroken = train("whole")
    assert train("resumed", resume_from=f"whole{deterministic}/training_model_5.pt") == unbroken
    assert all_reduce(torch.tensor(unbroken), "MAX").tolist() == unbroken


def a_window_that_one_rank_saved_alone_says_so():
    trainer = trainer_for(DistributedDataParallel(linear()), gradient_accumulation_steps=4)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), trainer.terminate)
    trainer.run(batches(4))
    if get_rank() == 0:
        step.training_step_of(trainer)._meeting_seconds = 0.05
        with pytest.warns(trackhub.TrackhubWarning, match="not exact"):
            trainer.load_state_dict(trainer.state_dict())


def the_last_window_of_data_without_a_length_is_exchanged():
    trainer_for(model := DistributedDataParallel(linear()), gradient_accumulation_steps=4).run(
        iter(batches(6)[get_rank() :: 2])
    )
    trainer_for(alone := linear(), gradient_accumulation_steps=6).run(batches(6))
    assert weights(model) == pytest.approx(weights(alone), rel=1e-5)


def padding_is_left_out():
    data = TensorDataset(torch.tensor([[1.0, 0.0]] * 5), torch.tensor([0, 1, 1, 1, 1]))
    for size in (1, 2, 3):
        loader = DataLoader(data, size, sampler=DistributedSampler(data, shuffle=False))
        evaluator = trackhub.create_supervised_evaluator(torch.nn.Identity(), {"accuracy": trackhub.Accuracy()})
        assert evaluator.run(loader).metrics == {"accuracy": 0.2}


cut_short = partial(a_long_validation_is_cut_short_and_made_up_for, Events.EPOCH_COMPLETED)
CASES = {
    "validation": cut_short,
    "validation with collectives": partial(cut_short, exchanges=True, deterministic=True),
    "validation by hand": partial(cut_short, by_hand=True),
    "window": partial(a_resume_inside_a_window_is_exact, False),
    "window, deterministic": partial(a_resume_inside_a_window_is_exact, True),
    "window, alone": a_window_that_one_rank_saved_alone_says_so,
    "last window": the_last_window_of_data_without_a_length_is_exchanged,
    "padding": padding_is_left_out,
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch("tests.checkpoints.test_preemption", tmp_path_factory.mktemp("preemption"))


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(outcomes, case):
    seen = outcomes.get(case, ["not reached"])
    assert seen == ["ok"] * 2, "\n".join(seen)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sgd(linear())  # An optimizer imports much, which the ranks then inherit.
    run_on_ranks(2, CASES)
