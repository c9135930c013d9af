"""Checkpoints and handlers under moved folders, full disks and mistyped arguments."""

import errno
import os
import resource
import types
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn

import trackhub
from tests.training.toys import echo, linear, trainer_for
from trackhub import Checkpoint, DiskSaver, Events, LoggerSaver, TrackhubWarning


def common(**options):
    trainer = echo()
    trackhub.setup_common_training_handlers(trainer, **{"to_save": {"model": linear()}, "with_pbars": False} | options)
    return trainer


def at(iteration):
    engine = echo()
    engine.state.iteration = iteration
    return engine


@contextmanager
def small_disk():
    """The system itself refuses a write in the middle of a tensor, as a full disk does."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_checkpoints_stay_in_their_folder_when_the_working_directory_changes(monkeypatch):
    home = Path.cwd()
    checkpoint = Checkpoint({"model": linear()}, "saved")
    checkpoint(at(1))
    Path("job").mkdir()
    monkeypatch.chdir("job")
    checkpoint(at(2))
    assert list(home.rglob("*.pt")) == [checkpoint.last_checkpoint] == [home / "saved/model_2.pt"]


def test_a_tilde_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    common(output_path="~/saved", save_every_iters=1, resume_from="auto").run([1.0])
    assert common(output_path="other", resume_from="~/saved/training_checkpoint_1.pt").state.iteration == 1
    assert not Path("~").exists()


@pytest.mark.parametrize(
    ("option", "use"),
    [
        ("dirname", DiskSaver),
        ("dirname", trackhub.ModelCheckpoint),
        ("save_handler", lambda url: Checkpoint({"model": linear()}, url)),
        ("checkpoint", lambda url: Checkpoint.load_objects({"model": linear()}, url)),
        ("output_path", lambda url: common(output_path=url)),
        ("output_path", lambda url: trackhub.save_best_model_by_val_score(url, echo(), linear(), "accuracy")),
        ("resume_from", lambda url: common(save_handler=print, resume_from=url)),
    ],
)
def test_a_bad_url_is_refused_by_its_option(option, use):
    with pytest.raises(ValueError, match=f"{option} must name a bucket"):
        use("s3://made-up/../saved")
    assert os.listdir() == []


def test_a_profile_is_written_to_no_url():
    with pytest.raises(ValueError, match="output_path must be a local path"):
        trackhub.BasicTimeProfiler().write_results("s3://made-up/saved")


@pytest.mark.parametrize("atomic", [True, False])
def test_a_refused_write_names_the_file_the_cause_and_the_option(atomic):
    checkpoint = Checkpoint({"model": nn.Linear(512, 512)}, DiskSaver("saved", atomic=atomic))
    checkpoint(at(1))
    with small_disk(), pytest.raises(OSError, match=r"model_2\.pt .*File too large.*dirname") as caught:
        checkpoint(at(2))
    assert caught.value.errno == errno.EFBIG
    assert os.listdir("saved") == ["model_1.pt"]


def test_a_folder_that_cannot_be_made_names_its_option():
    Path("file").touch()
    with pytest.raises(OSError, match=r"file/saved cannot be written .* output_path"):
        common(output_path="file/saved")


@pytest.mark.parametrize("dirname", [None, "saved"])
def test_logger_saver_raises_a_refused_write_to_its_folder_and_keeps_the_older_checkpoint(dirname):
    sent = []
    logger = types.SimpleNamespace(log_artifact=lambda path, name, step: sent.append(name))
    checkpoint = Checkpoint({"model": nn.Linear(512, 512)}, LoggerSaver(logger, dirname))
    checkpoint(at(1))
    message = "model_2.pt .*File too large"
    outcome = pytest.raises(OSError, match=message) if dirname else pytest.warns(TrackhubWarning, match=message)
    with outcome, small_disk():
        checkpoint(at(2))
    assert Path(checkpoint.last_checkpoint).name == "model_1.pt"
    assert [path.name for path in Path().rglob("*.pt")] == (["model_1.pt"] if dirname else [])
    checkpoint(at(3))
    assert sent == ["model_1.pt", "model_3.pt"]


def test_a_logger_that_fails_costs_only_the_artifact_and_a_bounded_number_of_warnings():
    logger = types.SimpleNamespace(log_artifact=lambda path, name, step: 1 / 0)
    checkpoint = Checkpoint({"model": linear()}, LoggerSaver(logger, "saved"))
    with pytest.warns(TrackhubWarning, match="was not logged") as caught:
        for iteration in range(30):
            checkpoint(at(iteration))
    assert len(caught) == 20
    assert os.listdir("saved") == ["model_29.pt"]


def test_warnings_of_broken_weights_are_bounded():
    model = linear()
    nn.init.constant_(model.weight, torch.nan)
    checkpoint = Checkpoint({"model": model}, "saved")
    with pytest.warns(TrackhubWarning, match="not finite") as caught:
        for iteration in range(30):
            checkpoint(at(iteration))
    assert len(caught) == 20


def test_state_is_gathered_only_for_a_checkpoint_that_is_saved():
    gathered, engine = [], echo()
    item = types.SimpleNamespace(state_dict=lambda: gathered.append(engine.state.output) or {})
    best = Checkpoint({"item": item}, "saved", score_function=lambda engine: engine.state.output)
    engine.add_event_handler(Events.ITERATION_COMPLETED, best)
    engine.run([5, 4, 3, 6, 1])
    assert gathered == [5, 6]


def test_a_trainers_save_check_guards_its_evaluators_checkpoints():
    trainer, evaluator = echo(), echo()
    trainer.add_save_check(lambda engine: engine.state.iteration != 2)
    step = trackhub.global_step_from_engine(trainer, Events.ITERATION_COMPLETED)
    checkpoint = Checkpoint({"model": linear()}, "saved", n_saved=None, global_step_transform=step)
    evaluator.add_event_handler(Events.COMPLETED, checkpoint)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: evaluator.run([0]))
    trainer.run([0, 0, 0])
    assert sorted(os.listdir("saved")) == ["model_1.pt", "model_3.pt"]


def test_early_stopping_keeps_its_count_if_the_state_was_loaded_first():
    trainer, resumed = echo(), echo()
    stopping = trackhub.add_early_stopping_by_val_score(9, echo(), trainer, "accuracy")
    stopping.counter, stopping.best_score = 4, 0.9
    resumed.load_state_dict(trainer.state_dict())
    again = trackhub.add_early_stopping_by_val_score(9, echo(), resumed, "accuracy")
    assert (again.counter, again.best_score) == (4, 0.9)


def test_a_finished_run_that_is_submitted_again_never_shows_iteration_0():
    common(output_path="saved", resume_from="auto").run([1.0, 1.0])
    again, seen = echo(), []
    again.add_event_handler(Events.STARTED, lambda: seen.append(again.state.iteration))
    trackhub.setup_common_training_handlers(again, to_save={"model": linear()}, output_path="saved", resume_from="auto")
    again.run([1.0, 1.0])
    assert seen == [2]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        *[(name, lambda **given: echo().run([0], **given)) for name in ("max_epochs", "max_iters", "epoch_length")],
        *[(name, lambda **given: Checkpoint({"m": linear()}, print, **given)) for name in ("n_saved", "save_on_rank")],
        *[
            (name, lambda **given: common(output_path="out", **given))
            for name in ("save_every_iters", "log_every_iters")
        ],
        ("save_on_rank", lambda **given: DiskSaver("saved", **given)),
        ("patience", lambda patience: trackhub.EarlyStopping(patience, print, echo())),
        ("threshold", lambda **given: trackhub.EarlyStopping(1, print, echo(), **given)),
        ("max_grad_norm", lambda **given: trainer_for(linear(), **given)),
        ("k", trackhub.TopKCategoricalAccuracy),
        ("ignore_index", trackhub.Accuracy),
        ("alpha", lambda **given: trackhub.RunningAverage(output_transform=float, **given)),
        ("mininterval", trackhub.ProgressBar),
        ("state_attributes", lambda **given: trackhub.ProgressBar().attach(echo(), **given)),
    ],
)
def test_text_for_a_number_or_a_list_is_refused_by_name(name, make):
    with pytest.raises(TypeError, match=f"^{name} (must be a number|is a list)"):
        make(**{name: "1"})
