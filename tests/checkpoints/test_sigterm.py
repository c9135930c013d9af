import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import trackhub
from tests.helpers import run_script
from tests.training.toys import batches, linear, trainer_for, weights
from trackhub import Events, StepEvents

JOB = """
import multiprocessing, os, signal, sys, torch, trackhub
from tests.training.toys import batches, linear, trainer_for

def end_the_job():
    for process in [multiprocessing.current_process(), *multiprocessing.active_children()]:
        os.kill(process.pid, signal.SIGTERM)

model = linear()
trainer = trainer_for(model)
trainer.add_event_handler(trackhub.StepEvents.FORWARD_COMPLETED(once=33), end_the_job)
trackhub.setup_common_training_handlers(trainer, to_save={"model": model}, output_path="saved", save_on_sigterm=True)
trackhub.setup_logging(trainer, log_every_iters=1, run_dir="run")
trainer.run(torch.utils.data.DataLoader(batches(50), batch_size=None, num_workers=1, multiprocessing_context="fork"))
"""


def saved():
    return sorted(path.name for path in Path("saved").iterdir())


def send_signal():
    signal.raise_signal(signal.SIGTERM)


@pytest.fixture
def heard():
    """What was on disk each time that the user's own handler ran."""
    heard = []

    def handler(number, frame):
        heard.append(saved())

    earlier = signal.signal(signal.SIGTERM, handler)
    yield heard
    assert signal.signal(signal.SIGTERM, earlier) is handler


@pytest.fixture
def model():
    return linear()


@pytest.fixture
def trainer(model):
    trainer = trainer_for(model)
    options = {"output_path": "saved", "save_on_sigterm": True, "with_pbars": False, "n_saved": None}
    trackhub.setup_common_training_handlers(trainer, to_save={"model": model}, **options)
    return trainer


def test_a_signal_in_mid_step_saves_at_its_end_and_then_reaches_the_users_handler(trainer, model, heard):
    trainer.add_event_handler(StepEvents.FORWARD_COMPLETED(once=33), send_signal)
    assert trainer.run(batches(50)).iteration == 33
    assert heard == [saved()] == [["training_checkpoint_33.pt"]]
    trainer_for(expected := linear()).run(batches(33))
    trackhub.Checkpoint.load_objects({"model": (loaded := linear(seed=5))}, "saved/training_checkpoint_33.pt")
    assert weights(loaded) == weights(expected)


def test_a_signal_after_the_last_step_is_not_lost(trainer, heard):
    trainer.add_event_handler(Events.EPOCH_COMPLETED, send_signal)
    trainer.run(batches(3))
    assert heard == [["training_checkpoint_3.pt"]]


def test_an_interrupted_run_lets_go_and_takes_hold_again(trainer, heard):
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: trainer.interrupt())
    trainer.add_event_handler(StepEvents.FORWARD_COMPLETED(once=4), send_signal)
    trainer.run(batches(9))
    send_signal()
    trainer.run(batches(9))
    assert heard == [[], ["training_checkpoint_4.pt"]]


def test_an_error_in_mid_step_saves_nothing_and_passes_the_signal_on(trainer, heard):
    trainer.add_event_handler(StepEvents.FORWARD_COMPLETED(once=2), lambda: (send_signal(), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        trainer.run(batches(3))
    assert heard == [[]]


def test_a_loader_that_dies_of_the_signal_still_leaves_a_checkpoint(trainer, heard):
    def load():
        yield from batches(2)
        send_signal()
        raise RuntimeError("the worker was killed")

    with pytest.raises(RuntimeError, match="worker"):
        trainer.run(load())
    assert heard == [["training_checkpoint_2.pt"]]


def test_off_the_main_thread_it_warns_and_trains(trainer):
    thread = threading.Thread(target=trainer.run, args=[batches(3)])
    with pytest.warns(trackhub.TrackhubWarning, match="main thread"):
        thread.start()
        thread.join()
    assert (trainer.state.iteration, trainer.failure) == (3, None)


@pytest.mark.parametrize("name", [signal.SIGUSR1, "SIGUSR1", "usr1"])
@pytest.mark.parametrize("has_own_handler", [True, False])
def test_another_signal_saves_and_goes_to_its_handler_or_else_ends_as_sigterm(model, heard, name, has_own_handler):
    own = []
    handler = (lambda *_: own.append(saved())) if has_own_handler else signal.SIG_DFL
    earlier = signal.signal(signal.SIGUSR1, handler)
    trainer = trainer_for(model)
    options = {"output_path": "saved", "save_on_signals": [name], "with_pbars": False}
    trackhub.setup_common_training_handlers(trainer, to_save={"model": model}, **options)
    trainer.add_event_handler(StepEvents.FORWARD_COMPLETED(once=3), lambda: signal.raise_signal(signal.SIGUSR1))
    assert trainer.run(batches(9)).iteration == 3
    assert signal.signal(signal.SIGUSR1, earlier) is handler
    expected = [["training_checkpoint_3.pt"]]
    assert (own, heard) == ((expected, []) if has_own_handler else ([], expected))


@pytest.mark.parametrize(
    ("signals", "message"), [("USR1", "a list"), (["USR9"], "no signal"), ([999], "no signal"), (["KILL"], "catch")]
)
def test_unfit_signals_are_named(model, signals, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trackhub.setup_common_training_handlers(trainer_for(model), save_on_signals=signals)


def test_a_real_job_saves_logs_its_last_step_and_dies_by_the_signal():
    job = run_script(JOB, timeout=120)
    assert job.returncode == -signal.SIGTERM, job.stderr
    notice = "stopping on a signal at iteration 33; the checkpoint to resume from is saved/training_checkpoint_33.pt"
    assert f"trackhub: {notice}" in job.stderr.splitlines()
    assert "\x1b" not in job.stderr  # The two bars are not stacked in a log.
    assert saved() == ["training_checkpoint_33.pt"]
    assert torch.load("saved/training_checkpoint_33.pt", weights_only=True)["trainer"]["iteration"] == 33
    run = trackhub.read_run("run")
    assert (run.status, list(run.scalars["training/loss"].steps)) == ("killed", list(range(1, 34)))


def test_a_containers_first_process_does_not_pass_for_finished():
    as_first_process = ["unshare", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*as_first_process, "true"], capture_output=True).returncode:
        pytest.skip("needs a namespace for processes")
    job = subprocess.run([*as_first_process, sys.executable, "-c", JOB], capture_output=True, text=True, timeout=120)
    assert job.returncode == 128 + signal.SIGTERM, job.stderr
    assert (saved(), trackhub.read_run("run").status) == (["training_checkpoint_33.pt"], "killed")
