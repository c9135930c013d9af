import pickle
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import pytorch_lightning
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint

import trackhub
from tests.bindings.lit import Hooks, Module, make_trainer
from tests.bindings.shared import curves, steps
from tests.stand_in import OnDevice, reads_on_this_thread
from trackhub.integrations import AccelerateTracker, LightningLogger
from trackhub.testing import MemoryBackend, TrainingTask

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*lightning.*", "ignore::FutureWarning")


@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
def test_fit_and_test_share_a_run_that_holds_the_checkpoints(package, tmp_path):
    class Either(Hooks, package.LightningModule):
        pass

    task, backend = TrainingTask(tmp_path), MemoryBackend()
    logger = LightningLogger(backend, run_dir="run")
    trainer = make_trainer(package, logger=logger, log_every_n_steps=1, enable_checkpointing=True)
    assert not Path("run").exists()
    trainer.fit(module := Either(task), task.batches, task.batches)
    assert curves()["train_loss"] == dict(enumerate(task.losses))
    trainer.test(module, task.batches, verbose=False)
    logger.close()
    assert (steps()["val_loss"], steps()["test/loss"]) == ([3, 7], [8])
    assert (backend.status, backend.params, len(backend.scalars["train_loss"])) == ("finished", {"width": 3}, 8)
    assert len(trackhub.read_run("run").start_times) == len(list(Path("run/checkpoints").iterdir())) == 1


def test_a_run_in_a_bucket_holds_lightnings_checkpoints_and_goes_on_from_them(bucket, elsewhere, tmp_path):
    for epochs, checkpoint in [(1, None), (2, f"{bucket}/checkpoints/epoch=0-step=4.ckpt")]:
        elsewhere()
        task, logger = TrainingTask(tmp_path), LightningLogger(run_dir=bucket)
        trainer = make_trainer(logger=logger, log_every_n_steps=1, enable_checkpointing=True, max_epochs=epochs)
        trainer.fit(Module(task), task.batches, ckpt_path=checkpoint)
        logger.close()
    elsewhere()
    assert trackhub.read_run(bucket).scalars["train_loss"].steps.tolist() == list(range(8))


@pytest.mark.parametrize(("cause", "status"), [(OSError, "failed"), (KeyboardInterrupt, "killed"), (None, "killed")])
def test_the_true_status_where_lightning_says_failed(cause, status, tmp_path):
    task, on_interrupt = TrainingTask(tmp_path), signal.getsignal(signal.SIGINT)
    if cause:
        task.error_in_step_3 = cause()
    else:
        task.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGTERM) if len(task.losses) == 2 else None)
    with pytest.raises((OSError, SystemExit)):
        make_trainer(logger=LightningLogger(run_dir="run"), log_every_n_steps=1).fit(Module(task), task.batches)
    signal.signal(signal.SIGINT, on_interrupt)
    assert (trackhub.read_run("run").status, steps()["train_loss"]) == (status, [0, 1])


def test_a_pickled_logger_continues_the_run_and_its_own_count():
    logger = LightningLogger()
    lightning.Fabric(loggers=logger).log_dict({"a": torch.tensor(1.0)})
    twin = pickle.loads(pickle.dumps(logger))
    logger.close()
    for other, step in ((twin, None), (LightningLogger(run_dir=logger.run_dir), None), (logger, 10)):
        lightning.Fabric(loggers=other).log("a", 2.0, step)
        other.close()
    assert curves(logger.run_dir) == {"a": {1: 1, 2: 2, 3: 2, 10: 2}}


def test_accelerate_logs_tensors_without_a_read_and_text_and_config():
    backend = MemoryBackend()
    accelerator, before = Accelerator(log_with=AccelerateTracker(backend, run_dir="run")), reads_on_this_thread()
    accelerator.init_trackers("project", config={"optimizer": {"lr": 0.1}})
    accelerator.log({"loss": OnDevice(torch.tensor(1.5)), "sample": "hello"})
    accelerator.log({"loss": 0.5}, step=7)
    accelerator.log({"loss": 0.25})
    accelerator.get_tracker("trackhub", unwrap=True).log_histogram("weights", [1.0, 2.0], step=8)
    assert reads_on_this_thread() == before
    accelerator.end_training()
    assert curves() == {"loss": {1: 1.5, 7: 0.5, 8: 0.25}}
    assert (backend.status, backend.params, backend.texts[0].text) == ("finished", {"optimizer.lr": 0.1}, "hello")
    assert len(backend.histograms) == 1


def test_ending_in_a_finally_block_keeps_the_failure():
    accelerator = Accelerator(log_with=AccelerateTracker(run_dir="run"))
    accelerator.init_trackers("project")
    with pytest.raises(OSError):
        try:
            raise OSError
        finally:
            accelerator.end_training()
    assert trackhub.read_run("run").status == "failed"


@pytest.mark.parametrize("kind", [LightningLogger, AccelerateTracker])
def test_an_unknown_option_raises_at_once(kind):
    with pytest.raises(TypeError, match=r"no option 'save_dir'.*run_dir"):
        kind(save_dir="logs")


def test_other_ranks_write_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("LOCAL_RANK", "1")
    logger = LightningLogger()
    logger.log_metrics({"a": 1.0})
    logger.finalize("failed")
    assert not list(tmp_path.iterdir())


def test_paths_are_settled_before_the_logger_opens(tmp_path, monkeypatch):
    slot = LightningLogger([{"tensorboard": {"log_dir": "board"}}], run_dir="run")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    slot.log_metrics({"loss": 1}, 1)
    slot.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["board", "elsewhere", "run"]
    assert not list((tmp_path / "elsewhere").iterdir())
    with pytest.raises(ValueError, match="run_dir must name a bucket"):
        LightningLogger(run_dir="s3://")


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_trainer_that_resumes_rewinds_the_slot_on_every_axis(tmp_path, accumulation):
    class Counting(Module):
        def setup(self, stage):
            self.hparams.width = 5

        def on_train_epoch_end(self):
            self.logger.experiment.log_metrics({"by_epoch": 1}, self.current_epoch)

    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=1)
    first, second = TrainingTask(tmp_path, epochs=4), TrainingTask(tmp_path)
    for task, checkpoint in ((first, None), (second, f"saved/step={6 // accumulation}.ckpt")):
        slot = LightningLogger(run_dir="run")
        saving = {} if checkpoint else {"callbacks": [saver], "enable_checkpointing": True}
        options = {"max_epochs": task.epochs, "accumulate_grad_batches": accumulation, **saving}
        trainer = make_trainer(logger=slot, log_every_n_steps=1, **options)
        trainer.validate(module := Counting(task), task.batches, verbose=False)
        trainer.fit(module, task.batches, task.batches, ckpt_path=checkpoint)
        slot.close()
    losses = (first.losses[:6] + second.losses)[accumulation - 1 :: accumulation]
    assert curves()["train_loss"] == dict(enumerate(losses))
    assert steps()["val_loss"] == [0, 4 // accumulation - 1, 8 // accumulation - 1]
    assert (steps()["by_epoch"], trackhub.read_run("run").params) == ([0, 1], {"width": 5})


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
def test_fabric_rewinds_with_a_checkpoint_that_holds_the_slot():
    for values in ([1, 2, 3, 4, 5], [30]):
        fabric = lightning.Fabric(loggers=(slot := LightningLogger(run_dir="run")), accelerator="cpu")
        if Path("saved.ckpt").exists():
            fabric.load("saved.ckpt", {"logger": slot})
        for value in values:
            fabric.log_dict({"a": value, f"only {len(values)}": value})
            if value == 2:
                fabric.save("saved.ckpt", {"logger": slot})
        slot.close()
    assert curves() == {"a": {1: 1, 2: 2, 3: 30}, "only 5": {1: 1, 2: 2}, "only 1": {3: 30}}


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
def test_accelerate_rewinds_with_a_state_that_holds_the_tracker():
    for values in ([1, 2, 3, 4, 5], [30]):
        accelerator = Accelerator(log_with=(tracker := AccelerateTracker(run_dir="run")))
        accelerator.register_for_checkpointing(tracker)
        accelerator.init_trackers("project")
        if Path("saved").exists():
            accelerator.load_state("saved")
        for value in values:
            accelerator.log({"a": value})
            if value == 2:
                accelerator.save_state("saved")
        accelerator.end_training()
    assert curves() == {"a": {1: 1, 2: 2, 3: 30}}


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
def test_a_slot_takes_labels_and_reopens_its_own_run_quietly(capsys):
    slot = LightningLogger(run_dir="run", project="p", tags=["t"], params={"lr": 1}, if_exists="error")
    slot.log_hyperparams({"lr": 2})
    for _ in range(2):
        slot.log_metrics({"a": 1})
        slot.close()
    run = trackhub.read_run("run")
    assert (run.project, list(run.tags), run.params, steps()) == ("p", ["t"], {"lr": 2}, {"a": [1, 2]})
    assert capsys.readouterr().err == "trackhub: recording a new run in run\n"
    with pytest.raises(FileExistsError, match="if_exists"):
        LightningLogger(run_dir="run", if_exists="error")


def test_a_pruned_trial_is_not_failed(tmp_path, monkeypatch):
    class TrialPruned(Exception):
        pass

    monkeypatch.setitem(sys.modules, "optuna.exceptions", SimpleNamespace(TrialPruned=TrialPruned))
    task = TrainingTask(tmp_path)
    task.error_in_step_3 = TrialPruned()
    with pytest.raises(TrialPruned):
        make_trainer(logger=LightningLogger(run_dir="lightning")).fit(Module(task), task.batches)
    accelerator = Accelerator(log_with=AccelerateTracker(run_dir="accelerate"))
    accelerator.init_trackers("project")
    try:
        raise TrialPruned
    except TrialPruned:
        accelerator.end_training()
    for run in map(trackhub.read_run, ("lightning", "accelerate")):
        assert (run.status, list(run.tags)) == ("finished", ["pruned"])


def test_the_experiment_takes_the_calls_of_lightnings_default_logger():
    logger = pickle.loads(pickle.dumps(LightningLogger([], run_dir="run")))
    logger.experiment.add_image("sample", torch.ones(3, 2, 2), 3)
    logger.experiment.add_scalars("loss", {"a": 1}, 4)
    logger.experiment.add_pr_curve("pr", torch.tensor([0, 1]), torch.tensor([0.2, 0.7]))
    logger.close()
    run = trackhub.read_run("run")
    assert (run.images["sample"][0].step, run.scalars["loss/a"].steps.tolist()) == (3, [4])
