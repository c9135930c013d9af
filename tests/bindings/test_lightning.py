import signal
import subprocess
import sys
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner

import trackhub
import trackhub.distributed
from tests.bindings import lit
from tests.bindings.lit import Module, make_trainer
from tests.bindings.shared import ToDevice, curves, setup, steps
from tests.stand_in import MetaIsTheDevice, reads_on_this_thread
from trackhub.testing import BindingContract, TrainingTask

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*lightning.*", "ignore::FutureWarning")


@pytest.fixture
def task(tmp_path):
    return TrainingTask(tmp_path)


class TestLightning(BindingContract):
    package, module = lightning, Module

    def make_engine(self, task):
        return make_trainer(self.package, max_epochs=task.epochs)

    def train(self, engine, task):
        engine.fit(self.module(task), task.batches)
        engine.save_checkpoint(task.folder / "last.ckpt")

    def evaluate(self, engine, task):
        engine.validate(self.module(task), task.batches, verbose=False)

    def resume(self, engine, task):
        engine.fit(self.module(task), task.batches, ckpt_path=task.folder / "last.ckpt")


class TestPytorchLightning(TestLightning):
    package = pytorch_lightning

    class module(lit.Hooks, pytorch_lightning.LightningModule):
        pass


class Talkative(Module):
    def training_step(self, batch):
        loss = self.task(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        self.log("train/size", batch.mean(), on_step=True, on_epoch=True)
        self.log("private", 1.0, logger=False)
        return {"loss": loss, "predictions": batch}

    def on_train_batch_end(self, *_):
        self.log("late", float(self.global_step))

    def on_train_epoch_end(self):
        self.log("by_epoch", float(self.current_epoch))

    def on_validation_epoch_end(self):
        self.log_dict({"score": 1.0, "val_score": 2.0})


def test_what_the_module_logs_in_any_hook_without_the_sanity_check(task):
    trainer = make_trainer(num_sanity_val_steps=2)
    with setup(trainer, log_every_iters=3):
        trainer.fit(module := Talkative(task), task.batches, task.batches)
        trainer.test(module, task.batches, verbose=False)
    assert steps() == {
        **{key: [3, 6, 8] for key in ("training/loss", "training/size_step", "training/late", "lr/group_0")},
        **{key: [4, 8] for key in ("training/metrics/loss", "training/size_epoch", "training/by_epoch")},
        **{key: [4, 8] for key in ("validation/loss", "validation/score", "validation/val_score")},
        "test/loss": [8],
    }
    assert curves()["training/late"] == {3: 3, 6: 6, 8: 8}
    assert curves()["training/by_epoch"] == {4: 0, 8: 1}
    assert curves()["training/metrics/loss"][8] == pytest.approx(sum(task.losses[4:]) / 4)
    assert trackhub.read_run("run").params == {"width": 3}


def test_names_select_and_a_name_that_never_comes_is_warned_of(task):
    trainer = make_trainer()
    with setup(trainer, trainer_metric_names=["by_epoch", "typo"], evaluator_metric_names=["score"]):
        with pytest.warns(trackhub.TrackhubWarning) as caught:
            trainer.fit(Talkative(task), task.batches, task.batches)
        ours = [str(warning.message) for warning in caught if warning.category is trackhub.TrackhubWarning]
    assert [message.split()[0] for message in ours] == ["'typo'"]
    assert set(curves()) == {"training/loss", "training/by_epoch", "lr/group_0", "validation/score"}


def test_handlers_attach_to_evaluations_of_several_loaders_inside_an_epoch(task):
    trainer = make_trainer(val_check_interval=2, max_epochs=1)
    with trackhub.HubLogger(run_dir="run") as logger:
        logger.attach_output_handler(trainer, trackhub.Binding.EVALUATED, "val", "all")
        trainer.fit(Module(task), task.batches, [task.batches, task.batches])
    assert steps() == {"val/loss/dataloader_idx_0": [2, 4], "val/loss/dataloader_idx_1": [2, 4]}


def test_accumulation_does_not_shrink_the_loss(task):
    trainer = make_trainer(accumulate_grad_batches=4)
    with setup(trainer):
        trainer.fit(Talkative(task), task.batches)
    assert curves()["training/loss"] == pytest.approx(dict(enumerate(task.losses, 1)))


def test_two_optimizers_by_hand(task):
    class Manual(Module):
        automatic_optimization = False

        def training_step(self, batch):
            self.manual_backward(loss := self.task(batch))
            self.log("loss", loss)
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.parameters(), lr=rate) for rate in (0.01, 0.02)]

    trainer = make_trainer(max_epochs=1)
    with setup(trainer, log_every_iters=4):
        trainer.fit(Manual(task), task.batches)
    rates = {"optimizer_0/lr/group_0": {4: 0.01}, "optimizer_1/lr/group_0": {4: 0.02}}
    assert curves() == {"training/loss": {4: task.losses[3]}, **rates}


@pytest.mark.parametrize(
    ("when", "done"),
    [
        ({"every_n_train_steps": 2}, 6),
        ({"every_n_train_steps": 2}, 4),
        ({"save_on_train_epoch_end": True}, 4),
        ({"save_on_train_epoch_end": False}, 4),
    ],
)
def test_a_resume_from_wherever_the_checkpoint_was_saved(task, when, done):
    if "every_n_train_steps" in when and version("lightning").startswith("2.4."):
        pytest.skip("this version trains on the checkpoint's last batch again")
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, **when)
    trainer = make_trainer(callbacks=[saver], enable_checkpointing=True)
    with setup(trainer):
        trainer.fit(Module(task), task.batches, task.batches)
    trainer, again = make_trainer(), TrainingTask(task.folder)
    with setup(trainer) as logger:
        logger.attach_output_handler(trainer, trackhub.Events.ITERATION_COMPLETED, "at", state_attributes=["epoch"])
        logger.attach_output_handler(trainer, trackhub.Events.EPOCH_COMPLETED, "end", state_attributes=["iteration"])
        trainer.fit(Module(again), again.batches, again.batches, ckpt_path=f"saved/step={done}.ckpt")
    assert curves()["training/loss"] == dict(enumerate(task.losses[:done] + again.losses, 1))
    assert curves()["at/epoch"] == dict.fromkeys(range(done + 1, 9), 2)
    assert curves()["end/iteration"] in ({2: 8}, {1: 4, 2: 8})
    assert steps()["validation/loss"] == [4, 8]


@pytest.mark.parametrize(("axis", "expected"), [("iteration", [4, 8]), ("epoch", [1, 2])])
def test_a_trainer_that_only_evaluates_logs_at_each_checkpoints_step(task, axis, expected):
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1)
    make_trainer(callbacks=[saver], enable_checkpointing=True).fit(Module(task), task.batches)
    trainer = make_trainer()
    with setup(trainer, evaluator_axis=axis):
        for done in (4, 8):
            trainer.test(Module(task), task.batches, ckpt_path=f"saved/step={done}.ckpt", verbose=False)
    assert steps() == {"test/loss": expected}


def test_a_set_up_after_training_evaluates_at_the_last_step(task):
    (trainer := make_trainer()).fit(Module(task), task.batches)
    with setup(trainer):
        trainer.test(Module(task), task.batches, verbose=False)
    assert steps() == {"test/loss": [8]}


def test_the_tuners_trial_steps_are_not_logged(task):
    trainer, module = make_trainer(max_epochs=1), Module(task)
    with setup(trainer):
        Tuner(trainer).lr_find(module, task.batches, num_training=4, update_attr=False, max_lr=1e-2)
        assert len(task.losses) == 4
        trainer.fit(module, task.batches)
    assert curves()["training/loss"] == dict(enumerate(task.losses[4:], 1))


@pytest.mark.parametrize("caught", [True, False])
def test_sigterm_is_a_kill_though_lightning_exits_with_0(task, caught):
    trainer = make_trainer()
    with nullcontext() if caught else pytest.raises(SystemExit), setup(trainer, log_every_iters=100) as logger:
        logger.attach(
            trainer, lambda *_: signal.raise_signal(signal.SIGTERM), trackhub.Events.ITERATION_STARTED(once=3)
        )
        with pytest.raises(SystemExit) if caught else nullcontext():
            trainer.fit(Module(task), task.batches)
    assert (trackhub.read_run("run").status, steps()["training/loss"]) == ("killed", [3])


def test_ctrl_c_is_a_kill_though_lightning_exits_with_1(task):
    trainer, task.error_in_step_3, handler = make_trainer(), KeyboardInterrupt(), signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit), setup(trainer):
        trainer.fit(Module(task), task.batches)
    signal.signal(signal.SIGINT, handler)
    assert trackhub.read_run("run").status == "killed"


def test_no_read_of_the_device_is_added(task):
    class Remote(Module):
        def training_step(self, batch):
            loss = ToDevice.apply(self.task(batch))
            self.log("shown", loss, prog_bar=True)
            return loss

    def count_reads(trainer):
        before = reads_on_this_thread()
        with MetaIsTheDevice():
            trainer.fit(Remote(task), task.batches)
        return reads_on_this_thread() - before

    lightnings_own, trainer = count_reads(make_trainer()), make_trainer()
    with setup(trainer):
        assert count_reads(trainer) == lightnings_own
    assert curves()["training/shown"] == curves()["training/loss"] == dict(enumerate(task.losses[8:], 1))


def test_a_trainer_that_spawns_is_refused_before_any_run_exists():
    with pytest.raises(ValueError, match="strategy='ddp'"):
        setup(make_trainer(strategy="ddp_spawn", devices=2))
    assert not Path("run").exists()


def test_lightnings_own_launcher_gives_one_run_per_logger():
    done = subprocess.run([sys.executable, lit.__file__, "ddp"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (run_dir,) = Path("runs").iterdir()
    assert steps(run_dir) == {"training/loss": [*range(1, 9)], "lr/group_0": [*range(1, 9)], "validation/loss": [4, 8]}
    assert steps("slot")["train_loss"] == [*range(8)]
    assert [trackhub.read_run(path).status for path in (run_dir, "slot")] == ["finished"] * 2


@pytest.mark.parametrize(
    ("variables", "rank"),
    [({"LOCAL_RANK": "2"}, 2), ({"NODE_RANK": "1"}, 1), ({"SLURM_PROCID": "3"}, 0), ({"LOCAL_RANK": "-1"}, 0)],
)
def test_the_rank_before_there_is_a_process_group(monkeypatch, variables, rank):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert trackhub.distributed.get_rank() == rank


STRICT = pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")


@STRICT
def test_no_name_takes_anothers_key_and_a_test_value_is_never_validation(task):
    class Mixed(Module):
        def on_validation_epoch_end(self):
            self.log_dict({"test_acc": 0.25, "val_acc": 0.75, "f1/test": 0.5})
            if self.current_epoch:
                self.log("acc", 0.125)

    trainer = make_trainer()
    with setup(trainer):
        trainer.fit(Mixed(task), task.batches, task.batches)
    assert {key: curve for key, curve in curves().items() if "acc" in key or "f1" in key} == {
        "validation/acc": {4: 0.75, 8: 0.75},
        "validation/other/acc": {8: 0.125},
        "test/acc": {4: 0.25, 8: 0.25},
        "test/f1/test": {4: 0.5, 8: 0.5},
    }


class Tuned(Module):
    def __init__(self, task):
        super().__init__(task)
        self.hparams.update(lr=123.0)

    def setup(self, stage):
        self.hparams.width = 5


def test_params_are_those_after_setup_and_the_tuner(task):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return task.batches

    trainer, module, data = make_trainer(max_epochs=10), Tuned(task), Data()
    data.save_hyperparameters({"width": 7})
    with setup(trainer):
        Tuner(trainer).lr_find(module, datamodule=data, num_training=20, max_lr=1e-2)
        trainer.fit(module, datamodule=data)
    assert module.hparams.lr < 1
    assert trackhub.read_run("run").params == {"width": 5, "datamodule.width": 7, "lr": module.hparams.lr}


@STRICT
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_baseline_a_resume_inside_an_epoch_and_an_earlier_checkpoint_erase_nothing(task, accumulation):
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1)
    checkpoint = f"saved/step={6 // accumulation}.ckpt"
    first = make_trainer(
        callbacks=[saver], enable_checkpointing=True, max_epochs=4, accumulate_grad_batches=accumulation
    )
    again = TrainingTask(task.folder)
    for trainer, each, path in (
        (first, task, None),
        (make_trainer(accumulate_grad_batches=accumulation), again, checkpoint),
    ):
        with setup(trainer, evaluator_axis="epoch") as logger:
            trainer.validate(module := Module(each), each.batches, verbose=False)
            trainer.fit(module, each.batches, each.batches, ckpt_path=path)
            logger.flush()
            before = curves()["validation/loss"]
            trainer.validate(module, each.batches, ckpt_path="saved/step=1.ckpt", verbose=False)
    assert curves()["training/loss"] == pytest.approx(dict(enumerate(task.losses[:6] + again.losses, 1)))
    assert list(before) == [0, 1, 2] and curves()["validation/loss"] == before
    assert steps()["checkpoint/validation/loss"] == [2]


def test_the_trainers_own_interval_counts_if_it_is_shorter(monkeypatch, tmp_path):
    monkeypatch.setattr("trackhub.loggers.setup.schedule.FIRST_ITERATIONS", 1)
    monkeypatch.setattr("trackhub.loggers.setup.schedule.monotonic", lambda: 0)
    task, trainer = TrainingTask(tmp_path), make_trainer(log_every_n_steps=3)
    with trackhub.setup_logging(trainer, run_dir="run"):
        trainer.fit(Module(task), task.batches)
    assert trackhub.read_run("run").scalars["training/loss"].steps.tolist() == [1, 3, 6, 8]
