"""A run records what its own settings judge it by."""

import ignite.engine
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping

import trackhub
import trackhub.integrations.transformers
from tests.bindings.lit import Module, make_trainer
from tests.bindings.test_transformers import make_engine
from trackhub import read_run
from trackhub.integrations import LightningLogger
from trackhub.testing import TrainingTask

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*lightning.*", "ignore::FutureWarning")


@pytest.mark.parametrize("package", [trackhub, ignite.engine])
@pytest.mark.parametrize("way", ["stopping", "own function", "best model", "overruled"])
def test_early_stopping_and_best_checkpoints(package, way):
    trainer = package.Engine(lambda engine, batch: 1.0)
    evaluator = package.Engine(lambda engine, batch: engine.state.metrics.update(cost=3.0, accuracy=0.5))
    trainer.add_event_handler(package.Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    if way == "own function":
        handler = trackhub.EarlyStopping(3, lambda engine: -engine.state.metrics["cost"], trainer)
        evaluator.add_event_handler(package.Events.COMPLETED, handler)
    elif way == "best model":
        trackhub.save_best_model_by_val_score("best", evaluator, torch.nn.Linear(1, 1), "cost", score_sign=-1)
    else:
        trackhub.add_early_stopping_by_val_score(3, evaluator, trainer, "cost", score_sign=-1)
    with (
        trackhub.HubLogger(run_dir="other"),
        trackhub.setup_logging(trainer, evaluators={"validation": evaluator}, run_dir="run") as logger,
    ):
        if way == "overruled":
            logger.set_goal("speed", "max")
        trainer.run([0], max_epochs=2)
    assert read_run("run").goal == (("speed", "max") if way == "overruled" else ("cost", "min"))
    assert read_run("other").goal is None


def test_lightnings_monitor(tmp_path):
    task, slot = TrainingTask(tmp_path), LightningLogger(run_dir="slot")
    trainer = make_trainer(callbacks=[EarlyStopping("val_loss", mode="max")], logger=slot, max_epochs=1)
    with trackhub.setup_logging(trainer, run_dir="run"):
        trainer.fit(Module(task), task.batches, task.batches)
    slot.close()
    assert read_run("run").goal == read_run("slot").goal == ("val_loss", "max")


def test_transformers_metric_for_the_best_model(tmp_path):
    options = {"report_to": "trackhub", "eval_strategy": "epoch", "metric_for_best_model": "loss"}
    make_engine(TrainingTask(tmp_path / "out"), **options).train()
    (run,) = trackhub.read_runs("runs")
    assert run.goal == ("eval_loss", "min")
