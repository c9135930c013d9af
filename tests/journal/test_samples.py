"""What each released format looks like on disk. The samples are never edited or made again."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trackhub
from tests.backends.readers import read_tensorboard
from tests.helpers import curve, identity, log_steps, points
from trackhub.cli.main import main

SAMPLE = Path(__file__).parent.parent / "samples" / "format-1"


@pytest.fixture(autouse=True)
def sample(in_empty_folder):
    shutil.copytree(SAMPLE, ".", dirs_exist_ok=True)


def test_the_run_folder_opens_whole():
    run = trackhub.read_run("run")
    assert (run.name, run.status, len(run.start_times), run.damaged_lines) == ("sample", "finished", 2, 0)
    assert run.params == {"optimizer.lr": 0.1, "optimizer.betas": [0.9, 0.99], "epochs": 2}
    assert curve(run, "loss") == [(1, 0.25), (2, 0.5), (3, 9)]
    assert math.isnan(run.scalars["odd/nan"].values[0]) and curve(run, "odd/inf") == [(1, -math.inf)]
    assert run.texts["note"][0].text == "résumé"
    assert (run.histograms["weights"][0].counts, run.histograms["weights"][0].non_finite) == ([1, 2], 1)
    assert Path(run.images["picture"][0].path).read_bytes().startswith(b"\x89PNG")
    assert Path(run.artifacts["notes.txt"][0].path).read_text() == "an artifact\n"


def add_event_file(folder):
    """The samples have none, and without one a run would rightly be sent again from its start."""
    Path(folder, "tensorboard").mkdir()
    Path(folder, f"tensorboard/events.out.tfevents.1.trackhub-{trackhub.read_run(folder).id[:8]}").touch()


def test_the_run_goes_on_and_so_does_its_cursor():
    add_event_file("run")
    with trackhub.HubLogger(run_dir="run") as logger:
        log_steps(logger, [4])
    assert main(["sync", "run"]) == 0
    # Steps 1 and 2 are before the cursor.
    assert points(read_tensorboard("run/tensorboard"), "loss") == [(3, 9), (4, 4)]


def test_continuing_raises_the_version_and_keeps_the_old_segments_meaning():
    segments = {path: path.read_bytes() for path in Path("run/journal").iterdir()}
    with trackhub.HubLogger(run_dir="run", tags=["new"]) as logger:
        logger.rewind(2)
        logger.log_table("table", [{"a": 1}], 3)
    run = trackhub.read_run("run")
    assert (curve(run, "loss"), run.tags, list(run.tables)) == ([(1, 0.25), (2, 0.5)], ["new"], ["table"])
    assert json.loads(Path("run/run.json").read_text())["format"] == 3
    assert all(path.read_bytes() == content for path, content in segments.items())


def test_format_2_opens_whole_and_syncs_on_from_its_cursor():
    shutil.copytree(SAMPLE.with_name("format-2") / "run", "second")
    run = trackhub.read_run("second")
    assert (run.name, run.project, run.group, run.tags, run.notes) == ("sample", "lm", "baseline", ["paper"], "résumé")
    assert (run.status, run.error.message, run.damaged_lines, run.unknown_lines) == ("failed", "out of memory", 0, 0)
    assert curve(run, "training/loss") == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert (curve(run, "accuracy"), curve(run, "system/cpu_percent")) == ([(1, 1), (2, 2)], [(1, 50)])
    assert (run.summary, run.axes, run.params) == (
        {"test/accuracy": 0.5},
        {"accuracy": "training/loss"},
        {"optimizer.lr": 0.1},
    )
    assert [(attempt["script"], attempt["host"]) for attempt in run.provenance] == [("train.py", "node")] * 2
    assert (run.texts["note"][0].markdown, run.images["picture"][0].caption) == (True, "black")
    assert (run.tables["table"][0].rows, run.histograms["weights"][0].counts) == ([[1, "x"]], [1, 2])
    assert (run.audio["sound"][0].sample_rate, run.videos["clip"][0].fps) == (8000, 2)
    add_event_file("second")
    assert main(["sync", "second"]) == 0
    events = EventAccumulator("second/tensorboard").Reload()
    # Steps 1 and 2 are before the cursor.
    assert [(event.step, event.value) for event in events.Scalars("training/loss")] == [(3, 2), (4, 2)]


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_format_3_opens_whole_and_goes_on(is_mirrored, tmp_path):
    shutil.copytree(SAMPLE.with_name("format-3"), "third")
    place = f"file://{tmp_path}/third/bucket/run" if is_mirrored else "third/run"
    run = trackhub.read_run(place)
    assert (run.name, run.project, run.tags, run.notes, run.goal) == (
        "sample",
        "lm",
        ["paper"],
        "résumé",
        ("loss", "min"),
    )
    assert (run.status, run.params, run.summary) == ("finished", {"optimizer.lr": 0.1}, {"test/accuracy": 0.5})
    assert (curve(run, "loss"), curve(run, "score")) == (identity(range(42)), [(41, 1)])
    assert math.isnan(run.scalars["odd"].values[0]) and sum(run.histograms["weights"][0].counts) == 3
    assert (run.texts["note"][0].text, run.tables["table"][0].rows) == ("résumé", [[1, "x"]])
    assert Path(run.images["picture"][0].path).read_bytes().startswith(b"\x89PNG")
    assert Path(run.artifacts["notes.txt"][0].path).read_text() == "an artifact\n"
    assert (run.damaged_lines, run.unknown_lines) == (0, 0)
    assert curve(f"{place}~1", "loss") == [(0, 9), (1, 9), (2, 9)]
    with trackhub.HubLogger(run_dir=place) as logger:
        log_steps(logger, [42])
    assert (trackhub.read_run(place).id, curve(place, "loss")) == (run.id, identity(range(43)))


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_an_old_run_is_set_aside_whole(version):
    shutil.copytree(SAMPLE.with_name(version) / "run", "runs/old")
    before = trackhub.read_run("runs/old")
    with trackhub.HubLogger(run_dir="runs/old") as logger:
        logger.rewind(0)
    after = trackhub.read_run("runs/old~1")
    assert (after.id, after.status, after.params, after.damaged_lines) == (before.id, before.status, before.params, 0)
    assert repr([curve(after, key) for key in after.scalars]) == repr([curve(before, key) for key in before.scalars])
    assert Path(after.images["picture"][0].path).is_file() and trackhub.read_run("runs/old").scalars == {}


def test_a_trainer_resumes_a_run_of_format_2():
    shutil.copytree(SAMPLE.with_name("format-2") / "run", "second")
    trainer = trackhub.Engine(lambda engine, batch: 7)
    trainer.load_state_dict({"iteration": 3, "epoch_length": 5, "max_epochs": 1})
    with trackhub.setup_logging(trainer, log_every_iters=1, run_dir="second", backends=[]):
        trainer.run(range(5))
    run = trackhub.read_run("second")
    assert (curve(run, "training/loss"), run.status) == ([(1, 1), (2, 1), (3, 2), (4, 7), (5, 7)], "finished")


def training(folder, wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(2, 1)))  # No dropout: its draws differ between builds of torch.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    data = torch.utils.data.DataLoader([(torch.tensor([x / 4, 1.0]), torch.ones(1)) for x in range(4)], shuffle=True)
    trainer = trackhub.create_supervised_trainer(model, optimizer, torch.nn.MSELoss(), deterministic=True)
    trackhub.setup_common_training_handlers(
        trainer,
        to_save={"model": model, "optimizer": optimizer},
        save_every_iters=6,
        output_path=folder,
        lr_scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
        output_names=["loss"],
        with_pbars=False,
        resume_from="auto",
    )
    return trainer, model, data


@pytest.mark.parametrize(
    "sample_folder",
    [
        "format-1/checkpoints",
        "format-2/checkpoints",
        "format-2/sharded",
        "format-3/checkpoints",
        "format-3/bucket/checkpoints",
    ],
)
def test_the_checkpoint_resumes_to_the_end_of_an_unbroken_run(sample_folder):
    shutil.copytree(SAMPLE.parent / sample_folder, "saved")
    ends = []
    for folder, first in [(f"file://{Path.cwd()}/saved" if "bucket" in sample_folder else "saved", 6), ("unbroken", 0)]:
        trainer, model, data = training(folder)
        assert trainer.state.iteration == first
        ends.append([trainer.run(data, max_epochs=2).metrics["loss"], *model[0].weight[0].tolist()])
    assert ends[0] == pytest.approx(ends[1], rel=1e-5)


def test_the_best_checkpoint_still_knows_its_exact_score():
    trainer, model, _ = training("unused")
    trainer.state.iteration = 6  # As after a resume.
    (before,) = Path("best").iterdir()
    content, saver = before.read_bytes(), trackhub.DiskSaver("best", require_empty=False)
    trackhub.Checkpoint({"model": model}, saver, "best", lambda engine: 0.12345678)(trainer)
    assert [path.read_bytes() for path in Path("best").iterdir()] == [content]
    trackhub.Checkpoint({"model": model}, saver, "best", lambda engine: 0.1234568)(trainer)
    assert [path.read_bytes() == content for path in Path("best").iterdir()] == [False]
