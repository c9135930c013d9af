from types import SimpleNamespace

import pytest
import torch

import trackhub
from tests.bindings.shared import curves, setup, steps
from trackhub.testing import BindingContract, TrainingTask

Engine = pytest.importorskip("bootstrap.engines.engine").Engine
Logger = pytest.importorskip("bootstrap.lib.logger").Logger
Options = pytest.importorskip("bootstrap.lib.options").Options


@pytest.fixture(autouse=True)
def fresh_singletons(monkeypatch):
    # Its reader of option files needs PyYAML 5 and Python 3.9.
    monkeypatch.setattr(Options, "_Options__instance", object.__new__(Options))
    monkeypatch.setattr(Logger, "_instance", None)
    monkeypatch.setattr(Logger, "values", {})
    # For each line that it prints, it inspects the whole stack, which takes most of these tests' time.
    monkeypatch.setattr(Logger, "log_message", lambda *_, **__: None)
    with torch.random.fork_rng():
        yield


class Model(torch.nn.Module):
    def __init__(self, task):
        super().__init__()
        self.task = task

    def forward(self, batch):
        return {"loss": self.task(batch), "size": batch.mean(), "logits": batch}


def make_engine(task, eval_split=None):
    Options().options = {
        "exp": {"dir": str(task.folder), "resume": "last"},
        "misc": {"seed": 1},
        "dataset": {"train_split": "train", "eval_split": eval_split},
        "engine": {"nb_epochs": task.epochs, "print_freq": 100, "debug": False},
    }
    engine, data = Engine(), SimpleNamespace(split="all", make_batch_loader=lambda: task.batches)
    engine.model, engine.optimizer, engine.dataset = Model(task), task.optimizer, {"train": data, "eval": data}
    return engine


class TestBootstrap(BindingContract):
    make_engine = staticmethod(make_engine)

    def train(self, engine, task):
        engine.train()

    def evaluate(self, engine, task):
        Options().options["dataset"]["eval_split"] = "val"
        engine.eval()

    def resume(self, engine, task):
        engine.resume()
        engine.train()


def test_outputs_epoch_means_what_hooks_log_and_options(tmp_path):
    engine = make_engine(task := TrainingTask(tmp_path), eval_split="val")
    Logger().log_value("eval_epoch.from_an_earlier_run", 1.0)
    with setup(engine, log_every_iters=3):
        engine.register_hook("eval_on_end_epoch", lambda: Logger().log_value("eval_epoch.recall", engine.epoch))
        engine.train()
        engine.eval_epoch(engine.model, engine.dataset["eval"], 1, mode="test")
    assert steps() == {
        **{key: [3, 6, 8] for key in ("training/loss", "training/size", "lr/group_0")},
        **{key: [4, 8] for key in ("training/metrics/loss", "training/metrics/size")},
        **{key: [4, 8] for key in ("validation/loss", "validation/size", "validation/recall")},
        **{key: [8] for key in ("test/loss", "test/size")},
    }
    assert curves()["training/metrics/loss"][4] == pytest.approx(sum(task.losses[:4]) / 4)
    assert curves()["validation/recall"] == {4: 0, 8: 1}
    assert trackhub.read_run("run").params["engine.nb_epochs"] == 2


def test_a_baseline_after_a_resume_lands_where_it_resumed(tmp_path):
    with setup(engine := make_engine(TrainingTask(tmp_path, epochs=1))):
        engine.train()
    with setup(engine := make_engine(TrainingTask(tmp_path), eval_split="val")):
        engine.resume()
        engine.eval()
        engine.train()
    assert (steps()["validation/loss"], steps()["training/loss"]) == ([4, 8], [*range(1, 9)])
