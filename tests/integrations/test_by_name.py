from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from transformers import TrainerCallback

import trackhub.integrations.accelerate
import trackhub.integrations.transformers
from tests.bindings.test_transformers import ROWS, bert, history
from tests.helpers import curve


def runs():
    return sorted(map(trackhub.read_run, Path("runs").iterdir()), key=lambda run: run.start_times[0])


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7:
            raise OSError


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
@pytest.mark.parametrize("restores", [False, True])
def test_transformers_continues_the_run_of_its_checkpoint(restores):
    options = {"logging_steps": 1, "eval_strategy": "epoch", "save_strategy": "epoch", "run_name": "tuned"}
    options |= {"report_to": "trackhub", "restore_callback_states_from_checkpoint": restores}
    crashing = bert(ROWS, **options)
    crashing.add_callback(Crash)
    with pytest.raises(OSError):
        crashing.train()
    trainer = bert(ROWS, **options)
    trainer.train(resume_from_checkpoint=True)
    trainer.predict(ROWS)
    (run,) = runs()
    assert (run.name, run.status, run.params["model.hidden_size"]) == ("tuned", "finished", 8)
    assert dict(curve(run, "training/loss")) == history(trainer, "loss")
    assert dict(curve(run, "validation/accuracy")) == history(trainer, "eval_accuracy")
    assert [step for step, _ in curve(run, "test/accuracy")] == [8]


def test_a_test_set_stays_off_the_validation_curve():
    trainer = bert(ROWS, report_to="trackhub")
    trainer.train()
    with pytest.warns(trackhub.TrackhubWarning, match="metric_key_prefix"):
        held_out = trainer.evaluate(ROWS[:1])["eval_loss"]
    own = trainer.evaluate()["eval_loss"]
    (run,) = runs()
    assert (curve(run, "validation/loss"), curve(run, "other_data/loss")) == ([(8, own)], [(8, held_out)])


def test_each_training_of_a_trainer_is_a_run():
    trainer = bert(report_to=["trackhub"], logging_steps=4)
    trainer.train()
    trainer.train()
    assert [(len(run.scalars["training/loss"]), run.status) for run in runs()] == [(2, "finished")] * 2


def test_accelerate_takes_the_project_and_options():
    accelerator = Accelerator(log_with="trackhub")
    accelerator.init_trackers("diffusion", {"lr": 0.1}, {"trackhub": {"name": "first"}})
    accelerator.log({"loss": 0.5}, step=3)
    accelerator.get_tracker("trackhub").log_images({"samples": torch.rand(2, 3, 4, 4)})
    accelerator.end_training()
    (run,) = runs()
    assert (run.project, run.name, run.params, curve(run, "loss")) == ("diffusion", "first", {"lr": 0.1}, [(3, 0.5)])
    assert run.images["samples"][0].step == 3
