"""Several trainings in one folder, and what the common handlers' files hold."""

import os
import time
from contextlib import suppress
from pathlib import Path

import ignite.engine
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import trackhub
from tests.training.toys import batches, echo, linear, sgd, trainer_for, weights
from trackhub import Checkpoint, DiskSaver, Events


def marked(mark):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, mark)
    return model


def marks(pattern):
    contents = [torch.load(path) for path in Path("out").glob(pattern)]
    return sorted(content.get("model", content)["weight"].item() for content in contents)


def common(trainer, to_save, **options):
    trackhub.setup_common_training_handlers(trainer, to_save=to_save, output_path="out", with_pbars=False, **options)
    return trainer


def training(mark, scores, **options):
    """A trainer with a baseline and a validation in each epoch, and its handler of the best model."""
    model, evaluator = marked(mark), echo()
    trainer = common(echo(), {"model": model}, **options)
    trackhub.Average().attach(evaluator, "accuracy")
    best = trackhub.save_best_model_by_val_score("out", evaluator, model, "accuracy", n_saved=1)
    evaluator.run([0.0])
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([scores[trainer.state.epoch - 1]]))
    trainer.run([0], max_epochs=len(scores))
    return best.last_checkpoint.name


@pytest.mark.parametrize("options", [{}, {"background": True}, {"filename_pattern": "last/{name}.pt"}], ids=str)
def test_a_new_training_sets_the_earlier_one_aside_and_a_resume_does_not(options, capsys):
    training(1, [0.9, 0.8], **options)
    assert training(2, [0.6, 0.5], **options) == "best_model_val_accuracy=0.6000.pt"
    (aside,) = Path("out").glob("earlier-*")
    assert str(aside) in capsys.readouterr().err
    assert training(3, [0.6, 0.5, 0.4], resume_from="auto", **options) == "best_model_val_accuracy=0.6000.pt"
    assert (marks(f"{aside.name}/**/*.pt"), marks("**/*.pt")) == ([1, 1], [1, 1, 2, 2])


def test_a_training_that_was_set_aside_can_be_resumed():
    for mark in (1, 2):
        common(echo(), {"model": marked(mark)}).run([0], max_epochs=mark)
    (first,) = Path("out").glob("earlier-*/*.pt")
    assert common(echo(), {"model": marked(3)}, resume_from=first).run([0], max_epochs=2).iteration == 2
    assert (marks("*.pt"), marks("*/*.pt")) == ([1], [1, 2])


def test_a_trainer_that_starts_over_is_a_new_training():
    trainer = common(echo(), {"model": (model := marked(1))})
    trainer.run([0])
    nn.init.constant_(model.weight, 2)
    trainer.run([0])
    assert (marks("*.pt"), marks("*/*.pt")) == ([2], [1])


def test_two_trainings_at_once_lose_nothing_to_each_other():
    trainers = [common(echo(), {"model": marked(mark)}) for mark in (1, 2)]
    for epochs in (1, 2, 3):
        for trainer in trainers:
            trainer.run([0], max_epochs=epochs)
    assert marks("**/training_model_3.pt") == [1, 2]


def test_on_ignites_engine_loading_more_than_weights_is_the_sign_of_a_resume():
    def train(mark, epochs, resumes=False):
        trainer = ignite.engine.Engine(lambda engine, batch: None)
        to_save = {"model": marked(mark), "trainer": trainer}
        checkpoint = Checkpoint(to_save, DiskSaver("out", require_empty=False))
        if resumes:
            Checkpoint.load_objects(to_save, checkpoint.last_checkpoint)
        trainer.add_event_handler("EPOCH_COMPLETED", checkpoint)
        trainer.run([0], max_epochs=epochs)

    train(1, 1), train(2, 2), train(3, 3, resumes=True)
    assert (marks("checkpoint_3.pt"), marks("**/*.pt")) == ([2], [1, 2])


def test_the_common_handlers_save_on_ignites_engine_too():
    trainer = ignite.engine.Engine(lambda engine, batch: 1.0)
    trackhub.setup_common_training_handlers(trainer, None, {"model": marked(1)}, 9, "out", output_names=["loss"])
    assert (trainer.run(range(3)).metrics, os.listdir("out")) == ({"loss": 1}, ["training_model_3.pt"])


def test_the_latest_is_the_one_written_last_whatever_the_clocks_say(monkeypatch):
    def attempt(epochs, resume_from):
        trainer = common(echo(), {"model": marked(1)}, resume_from=resume_from, save_every_iters=1, n_saved=None)
        start = trainer.state.iteration
        trainer.run([0], max_epochs=epochs)
        return start

    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda true=time.time: true() + 3600)
        attempt(5, "auto")
    with pytest.warns(trackhub.TrackhubWarning, match="later steps"):
        attempt(3, "out/training_checkpoint_1.pt")
    os.utime("out/training_checkpoint_3.pt", (0, 0))
    assert attempt(3, "auto") == 3


@pytest.mark.parametrize("background", [False, True])
def test_a_lone_objects_file_loads_straight_into_it_and_still_resumes_the_trainer_and_the_scheduler(background):
    def train(dies=False, **options):
        model = nn.Sequential(linear(), nn.BatchNorm1d(1))
        scheduler = ExponentialLR(optimizer := sgd(model), 0.9)
        trainer = trainer_for(model, optimizer)
        common(trainer, {"model": model}, lr_scheduler=scheduler, save_every_iters=4, background=background, **options)
        start = trainer.state.iteration, scheduler.last_epoch
        trainer.add_event_handler(Events.ITERATION_STARTED(once=6), lambda: 1 / (not dies))
        with suppress(ZeroDivisionError):
            trainer.run(batches(7))
        return model, start

    model, _ = train(dies=True)
    model.load_state_dict(torch.load("out/training_model_4.pt", weights_only=True))
    Checkpoint.load_objects({"any_name": model}, "out/training_model_4.pt")
    assert train(resume_from="auto")[1] == (4, 4)
    assert os.listdir("out") == ["training_checkpoint_7.pt"]


def test_the_last_weights_are_saved():
    common(trainer_for(model := linear(), gradient_accumulation_steps=2), {"model": model}).run(batches(3))
    (loaded := linear(5)).load_state_dict(torch.load("out/training_model_3.pt"))
    assert weights(loaded) == weights(model)


class Holder:
    def __init__(self, content=None):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]


@pytest.mark.parametrize(
    "content",
    [np.ones((2, 3), "f2").T, np.array(["a"]), np.array([{"a": np.int8(1)}]), np.random.RandomState(0).get_state()],
    ids=["floats", "texts", "objects", "random state"],
)
def test_numpy_arrays_come_back_as_they_were(content):
    allowed = set(torch.serialization.get_safe_globals())
    common(echo(), {"holder": Holder(content)}).run([0])
    common(echo(), {"holder": (holder := Holder())}, resume_from="auto")
    assert (repr(holder.content), set(torch.serialization.get_safe_globals())) == (repr(content), allowed)


@pytest.mark.parametrize("dirname", [None, "out"])
@pytest.mark.parametrize("content", [Path("data"), lambda: 0, np.random.default_rng(0)], ids=["path", "lambda", "rng"])
def test_what_could_not_be_resumed_raises_at_the_first_save_and_replaces_nothing(content, dirname):
    with trackhub.HubLogger(run_dir="run") as logger:
        saver, holder = trackhub.LoggerSaver(logger, dirname), Holder(1)
        checkpoint = Checkpoint({"holder": holder}, saver, filename_pattern="last.pt")
        checkpoint(echo())
        holder.content = content
        with pytest.raises(TypeError, match=r"last\.pt is not saved, since it could not be resumed"):
            checkpoint(echo())
    assert dirname is None or torch.load("out/last.pt") == {"content": 1}
