import os
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import trackhub
from tests.training.toys import collect, echo
from trackhub import Checkpoint, DiskSaver, Events


class GatedSaver(DiskSaver):
    """Writes only once its gate is open."""

    def __init__(self):
        super().__init__("saved")
        self.gate = threading.Semaphore(0)
        self.copies = []

    def __call__(self, checkpoint, filename, metadata=None):
        assert self.gate.acquire(timeout=60)
        self.copies.append(weakref.ref(checkpoint["weight"]))
        super().__call__(checkpoint, filename, metadata)


def test_training_goes_on_and_the_old_checkpoint_stays_until_the_new_one_is_whole():
    model, saver, engine = nn.Linear(1, 1), GatedSaver(), echo()
    engine.register_events(Checkpoint.SAVED_CHECKPOINT)
    announced = collect(engine, Checkpoint.SAVED_CHECKPOINT, lambda _: (os.listdir("saved"), threading.get_ident()))
    engine.add_event_handler(Events.ITERATION_STARTED, lambda: model.weight.data.fill_(engine.state.iteration))
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=2), Checkpoint({"model": model}, saver, background=True))
    on_disk = []

    @engine.on(Events.ITERATION_COMPLETED(once=[3, 5]))
    def open_the_gate():
        on_disk.append(os.listdir("saved"))
        saver.gate.release()

    engine.run(range(5))
    assert on_disk == [[], ["model_2.pt"]]
    assert announced == [([name], threading.get_ident()) for name in ("model_2.pt", "model_4.pt")]
    assert torch.load("saved/model_4.pt")["weight"].item() == 4
    assert [copy() for copy in saver.copies] == [None, None]


def test_two_handlers_never_hold_two_copies():
    first, second, saver = nn.Linear(1, 1), nn.Linear(1, 1), GatedSaver()
    left = []
    second.register_state_dict_pre_hook(lambda *_: left.extend(copy() for copy in saver.copies))
    handlers = [Checkpoint({"a": first}, saver, background=True), Checkpoint({"b": second}, "other", background=True)]
    threading.Timer(0.05, saver.gate.release).start()
    for handler in handlers:
        handler(echo())
    assert handlers[1].last_checkpoint.is_file()
    assert left == [None]
    for handler in handlers:
        handler.wait()


@pytest.mark.parametrize("steps", [2, 5])
def test_a_failed_save_is_raised_by_the_next_or_by_the_end_of_the_run(steps, capsys):
    class Failing(DiskSaver):
        def __call__(self, checkpoint, filename, metadata=None):
            if filename != "model_1.pt":
                raise OSError("the disk is full")
            super().__call__(checkpoint, filename, metadata)

    engine, checkpoint = echo(), Checkpoint({"model": nn.Linear(1, 1)}, Failing("saved"), background=True)
    engine.add_event_handler(Events.ITERATION_COMPLETED, checkpoint)
    with pytest.raises(OSError, match="full"):
        engine.run(range(steps))
    assert (engine.state.iteration, type(engine.failure)) == (min(steps, 3), OSError)
    assert list(Path("saved").iterdir()) == [checkpoint.last_checkpoint] == [Path("saved/model_1.pt")]
    assert "model_2.pt was not saved: the disk is full" in capsys.readouterr().err


def test_an_evaluators_save_outlasts_its_run_but_not_the_trainers():
    trainer, evaluator, saver = echo(), echo(), GatedSaver()
    evaluator.state.metrics["score"] = 1
    best = Checkpoint({"model": nn.Linear(1, 1)}, saver, score_function=lambda _: 1, background=True)
    evaluator.add_event_handler(Events.COMPLETED, best)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    trainer.add_event_handler(Events.COMPLETED, lambda: saver.gate.release())
    trainer.run([0])
    assert os.listdir("saved") == ["model_1.pt"]


def test_tied_weights_are_stored_once_and_a_logger_gets_the_file():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    with trackhub.HubLogger(run_dir="run") as logger:
        checkpoint = Checkpoint({"model": model}, trackhub.LoggerSaver(logger), background=True)
        checkpoint(echo())
        checkpoint.wait()
    (stored,) = Path("run").rglob("*.pt")
    saved = torch.load(stored)
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr()
    assert torch.equal(saved["1.weight"], model[0].weight)


ENDING = """
import multiprocessing, signal, time, torch, trackhub

class Slow(trackhub.DiskSaver):
    def __call__(self, *arguments):
        time.sleep(0.3)
        super().__call__(*arguments)

def job(folder):
    trackhub.Checkpoint({"model": torch.nn.Linear(1, 1)}, Slow(folder), background=True)(trackhub.Engine(print))
    if folder == "signal":
        signal.raise_signal(signal.SIGTERM)

worker = multiprocessing.get_context("fork").Process(target=job, args=["exit"])
worker.start()
worker.join()
job("signal")
"""


def test_sigterm_and_the_exit_wait_for_a_save_in_flight():
    job = subprocess.run([sys.executable, "-c", ENDING], capture_output=True, text=True)
    assert job.returncode == -signal.SIGTERM, job.stderr
    assert os.listdir("exit") == os.listdir("signal") == ["model_0.pt"]


def test_each_save_has_its_own_values_though_the_memory_is_used_again():
    model, engine, kept = (
        torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)),
        trackhub.Engine(lambda *_: None),
        [],
    )
    to_disk = Checkpoint({"model": model}, "saved", n_saved=None, background=True)
    to_list = Checkpoint({"model": model}, lambda state, *_: kept.append(state), n_saved=None, background=True)
    for engine.state.iteration in (1, 2, 3):
        for number, layer in enumerate(model):
            torch.nn.init.constant_(layer.weight, 10 * engine.state.iteration + number)
        with torch.inference_mode(engine.state.iteration == 1):
            to_disk(engine)
        to_list(engine)
    to_disk.wait()
    to_list.wait()
    for states in (kept, [torch.load(f"saved/model_{step}.pt") for step in (1, 2, 3)]):
        values = [[state[f"{number}.weight"][0, 0].item() for number in (0, 1)] for state in states]
        assert values == [[10, 11], [20, 21], [30, 31]]
