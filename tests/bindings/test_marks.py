"""Each framework's checkpoints lead back to their own branch and run, which their iteration alone could not."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import ignite.engine
import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint

import trackhub
import trackhub.integrations.transformers
from tests.bindings.lit import Branch, Module, make_trainer
from tests.bindings.test_transformers import make_engine
from tests.helpers import curve, everything_in
from trackhub import Checkpoint, Events, read_run
from trackhub.integrations import AccelerateTracker, LightningLogger
from trackhub.testing import MemoryBackend, TrainingTask

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:.*lightning.*", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("error::trackhub.TrackhubWarning"),
]


def setup(trainer):
    return trackhub.setup_logging(trainer, log_every_iters=1, run_dir="run")


def task_for(name):
    """A task whose losses differ from those of any other name."""
    task = TrainingTask(Path(name))
    task.weight.data += len(name)
    task.register_forward_pre_hook(lambda _, batch: batch[0] * (1 + len(name) / 10))
    return task


# Each trains the branch `name` up to iteration 8, and returns its losses. `origin` is a branch and an iteration.


def lightning_binding(name, origin, slot=None):
    task, saver = task_for(name), ModelCheckpoint(name, "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer = make_trainer(callbacks=[saver], enable_checkpointing=True, logger=slot or False, log_every_n_steps=1)
    with nullcontext() if slot else setup(trainer):
        trainer.fit(Module(task), task.batches, ckpt_path=origin and "{}/step={}.ckpt".format(*origin))
    return task.losses


def lightning_slot(name, origin):
    losses = lightning_binding(name, origin, slot := LightningLogger(run_dir="run"))
    slot.close()
    return losses


def transformers_binding(name, origin, report_to="none"):
    task = task_for(name)
    trainer = make_engine(task, report_to=report_to, logging_steps=1)
    trainer.args.save_strategy, trainer.args.save_steps = type(trainer.args.save_strategy)("steps"), 1
    with setup(trainer) if report_to == "none" else nullcontext():
        trainer.train(origin and "{}/checkpoint-{}".format(*origin))
    return task.losses


def transformers_by_name(name, origin):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRACKHUB_RUN_DIR", "run")
        return transformers_binding(name, origin, "trackhub")


def bundled_engine(name, origin, engine_class=trackhub.Engine, events=Events, saves_logger=False):
    losses = []
    trainer = engine_class(
        lambda engine, _: losses.append(len(name) + engine.state.iteration / 10) or {"loss": losses[-1]}
    )
    with setup(trainer) as logger:
        to_save = {"trainer": trainer, "other": logger if saves_logger else torch.nn.Identity()}
        trainer.add_event_handler(events.ITERATION_COMPLETED, Checkpoint(to_save, name, n_saved=None))
        if origin:
            Checkpoint.load_objects(to_save, "{}/checkpoint_{}.pt".format(*origin))
        trainer.run(range(4), max_epochs=2)
    return losses


def ignites_engine(name, origin):
    return bundled_engine(name, origin, ignite.engine.Engine, ignite.engine.Events)


def saved_logger(name, origin):
    return bundled_engine(name, origin, saves_logger=True)


def loop(name, origin, log, save, load):
    if origin:
        load("{}-{}".format(*origin))
    losses = []
    for step in range(origin[1] + 1 if origin else 1, 9):
        losses.append(len(name) + step / 10)
        log({"training/loss": losses[-1]}, step)
        save(f"{name}-{step}")
    return losses


def fabric(name, origin):
    fabric = lightning.Fabric(loggers=(slot := LightningLogger(run_dir="run")), accelerator="cpu")
    save, load = (lambda path: fabric.save(path, {"logger": slot})), (lambda path: fabric.load(path, {"logger": slot}))
    losses = loop(name, origin, fabric.log_dict, save, load)
    slot.close()
    return losses


def accelerate(name, origin):
    accelerator = Accelerator(log_with=(tracker := AccelerateTracker(run_dir="run")))
    accelerator.register_for_checkpointing(tracker)
    accelerator.init_trackers("project")
    losses = loop(name, origin, accelerator.log, accelerator.save_state, accelerator.load_state)
    accelerator.end_training()
    return losses


every_framework = pytest.mark.parametrize(
    "train",
    [
        *(lightning_binding, lightning_slot, transformers_binding, transformers_by_name),
        *(bundled_engine, ignites_engine, saved_logger, fabric, accelerate),
    ],
)


def losses_in(folder):
    scalars = read_run(folder).scalars
    return pytest.approx(
        scalars["training/loss" if "training/loss" in scalars else "train_loss"].values.tolist(), rel=1e-3
    )


@every_framework
def test_a_checkpoint_of_an_abandoned_branch(train):
    first = train("a", None)
    second = train("bb", ("a", 2))
    assert first[:2] + second == losses_in("run")
    third = train("ccc", ("a", 6))
    assert first[:6] + third == losses_in("run")
    assert not Path("run~1").exists()


@every_framework
def test_a_checkpoint_of_a_run_that_was_set_aside(train):
    first = train("a", None)
    first_id = read_run("run").id
    second = train("bb", None)
    assert (first, second) == (losses_in("run~1"), losses_in("run"))
    third = train("ccc", ("a", 6))
    assert (first[:6] + third, first_id) == (losses_in("run"), read_run("run").id)
    (aside,) = Path().glob("run~*")
    assert second == losses_in(aside)


def test_a_lightning_checkpoint_loads_without_a_logger(recwarn):
    lightning_slot("a", None)
    task = task_for("a")
    make_trainer().fit(Module(task), task.batches, ckpt_path="a/step=4.ckpt")
    assert len(task.losses) == 4
    assert "trackhub_marks" in torch.load("a/step=4.ckpt", weights_only=True)
    told = [str(warning.message) for warning in recwarn if warning.category is not ResourceWarning]
    assert not [message for message in told if "trackhub" in message.lower()]


def test_a_validation_before_a_new_training_reaches_no_tracker_of_the_old_run():
    for name in ("a", "bb"):
        task, backend = task_for(name), MemoryBackend()
        trainer = make_trainer(logger=(slot := LightningLogger(backend, run_dir="run")), log_every_n_steps=1)
        published = []
        backend.open = lambda run, open=backend.open, published=published: published.append(run.id) or open(run)
        trainer.validate(module := Module(task), task.batches, verbose=False)
        trainer.fit(module, task.batches)
        slot.close()
        assert published == [read_run("run").id]
    assert len(curve("run", "val_loss")) == len(curve("run~1", "val_loss")) == 1


def test_spawned_lightning_processes_mark_their_checkpoints():
    def spawn(name, origin):
        script = Path(__file__).with_name("lit.py")
        subprocess.run([sys.executable, script, "ddp_spawn", name, origin], check=True, capture_output=True)

    spawn("a", "")
    task, slot = task_for("bb"), LightningLogger(run_dir="slot")
    make_trainer(logger=slot, log_every_n_steps=1).fit(Branch(task, 2), task.batches, ckpt_path="a/step=2.ckpt")
    slot.close()
    spawn("ccc", "a/step=6.ckpt")
    assert curve("slot", "branch") == list(enumerate([1] * 6 + [3] * 2))


def test_a_transformers_checkpoint_holds_no_path(tmp_path):
    first = transformers_binding("a", None, "trackhub")
    assert str(tmp_path).encode() not in everything_in("a/checkpoint-6")
    second = transformers_binding("bb", ("a", 6), "trackhub")
    (run,) = Path("runs").iterdir()
    assert first[:6] + second == losses_in(run)


def test_a_transformers_checkpoint_of_format_2_continues_its_run():
    first = transformers_by_name("a", None)
    state = json.loads((file := Path("a/checkpoint-6/trainer_state.json")).read_text())
    del state["stateful_callbacks"]["trackhub_marks"]
    entry = {"args": {}, "attributes": {"_run_dir": str(Path("run").resolve())}}
    state["stateful_callbacks"]["TrackhubCallback"] = entry
    file.write_text(json.dumps(state))
    assert first[:6] + transformers_binding("bb", ("a", 6), "trackhub") == losses_in("run")


@pytest.mark.parametrize("kind", [LightningLogger, AccelerateTracker])
def test_a_slots_state_of_format_2_goes_back_to_its_step(kind):
    for state, values in ((None, [1, 2, 3, 4]), ({"highest_step": 2, "last_step": 2}, [30])):
        slot = kind(run_dir="run")
        log, close = (slot.log, slot.finish) if kind is AccelerateTracker else (slot.log_metrics, slot.close)
        if state:
            slot.load_state_dict(state)
        for value in values:
            log({"loss": value})
        close()
    assert curve("run", "loss") == [(1, 1), (2, 2), (3, 30)]
