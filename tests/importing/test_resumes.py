"""An import hides only what a resume has superseded, whether it is made at once, in parts, or by following."""

import shutil
from pathlib import Path

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import summary

import trackhub
from tests.helpers import curve, identity
from tests.sources.test_formats import PIXELS, imported, pixels_of
from trackhub.importing import destination, run_import
from trackhub.importing.importer import Importer
from trackhub.support.framing.tensorboard import framed

SAMPLES = Path(__file__).parents[1] / "samples"


def log(folder, process, points):
    """Append (key, step, value) to a process's event file. A step takes a second, and a process a thousand."""
    path = Path("source", folder, f"events.out.tfevents.{1000 * process}.host")
    path.parent.mkdir(parents=True, exist_ok=True)
    events = [] if path.exists() else [Event(wall_time=1000 * process, file_version="brain.Event:2")]
    for key, step, value in points:
        events.append(Event(wall_time=1000 * process + step, step=step, summary=summary.scalar(key, value)))
    with path.open("ab") as file:
        file.write(framed(event.SerializeToString() for event in events))


def losses(steps, value):
    return [("loss", step, value) for step in steps]


def flat(steps, value):
    return [(step, value) for step in steps]


@pytest.fixture(params=["at once", "in parts", "following"])
def look(request):
    """Call it whenever the source has grown. With `last` it returns the run."""
    following = Importer(["."], None, None, {}, (), dry_run=False)

    def look(last=False):
        if request.param == "following":
            following.poll(keeps_open=True)
            return last and trackhub.read_run(following.run(follow=False)[0].path)
        return (last or request.param == "in parts") and imported(".")[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trackhub.importing.importer.IDLE_SECONDS", float("inf"))
        yield look


def test_a_resume_cuts_each_series_of_files_at_one_place(look):
    log("validation", 1, [])
    log("train", 1, losses(range(1, 10), 1))
    look()
    log("validation", 1, losses([2, 4, 6, 8], 1))  # Its file is flushed late.
    look()
    log("train", 2, [])
    look()
    log("train", 2, losses([6], 2))
    look()
    log("validation", 2, losses([7], 2))
    log("train", 2, losses([7], 2))
    run = look(last=True)
    assert curve(run, "train/loss") == flat(range(1, 6), 1) + flat([6, 7], 2)
    assert curve(run, "validation/loss") == [(2, 1), (4, 1), (7, 2)]


def test_a_resume_that_begins_with_a_baseline_is_known_in_a_later_import(look):
    log("", 1, [("val/loss", 0, 9), *losses(range(1, 10), 1)])
    look()
    log("", 2, [("val/loss", 0, 9)])
    look()
    log("", 2, losses([6, 7], 2))
    run = look(last=True)
    assert (curve(run, "loss"), curve(run, "val/loss")) == (flat(range(1, 6), 1) + flat([6, 7], 2), [(0, 9)])


def test_a_late_score_and_episodes_lose_nothing(look):
    first = [point for step in range(1, 7) for point in [("loss", step, 1), ("lr", step, 1), ("val/acc", step, 1)]]
    second = [("return", 3, 1)]
    for process, points in [(1, first), (2, [("val/acc", 3, 5)]), (3, second), (3, [("return", 3, 2)])]:
        log("", process, points)
        look()
    run = look(last=True)
    assert {key: len(series) for key, series in run.scalars.items()} == {"loss": 6, "lr": 6, "val/acc": 7, "return": 2}


def test_our_own_event_files_give_what_is_in_force(look, on_another_machine):
    checkpoint = None
    for steps in (range(1, 9), range(5, 7)):
        with trackhub.TensorboardLogger("board", run_dir="original/run") as logger:
            if checkpoint:
                logger.load_state_dict(checkpoint)
            for step in steps:
                logger.log_metrics({"loss": len(steps)}, step)
                logger.log_metrics({"batch": step}, step % 3 + 100)
                if step == 4:
                    logger.log_metrics({"accuracy": 0.5}, 1)
                    checkpoint = logger.state_dict()
        look()
    run = look(last=True)
    for key in ("loss", "accuracy"):
        assert curve(run, key) == curve("original/run", key)


@pytest.mark.parametrize(
    "steps",
    [[0, 1, 2, 0, 1, 2, 0, 1], [49, 99, 24, 74, 49, 99], [4, 8, 8, 12, 8, 16], [1, 2, 3, 4, 1, 2]],
    ids=["epochs", "uneven epochs", "episodes", "two trainings"],
)
def test_a_table_whose_steps_repeat_loses_nothing(steps, look):
    for count in (4, len(steps)):
        rows = [f"{step},{number},{number // 3}\n" for number, step in enumerate(steps[:count])]
        Path("metrics.csv").write_text("".join(["step,loss,epoch\n", *rows]))
        look()
    assert curve(look(last=True), "loss") == sorted((step, number) for number, step in enumerate(steps))


def test_files_that_are_read_together_keep_their_own_images():
    for folder, pixels in (("train", PIXELS), ("validation", 255 - PIXELS)):
        log(folder, 1, [])
        event = Event(wall_time=1001, step=1, summary=summary.image("image", pixels, dataformats="HWC"))
        next(Path("source", folder).iterdir()).write_bytes(framed([event.SerializeToString()]))
    run, _ = imported()
    assert [pixels_of(images[0]) for images in run.images.values()] == [PIXELS.tolist(), (255 - PIXELS).tolist()]


@pytest.mark.parametrize("first", [1, 4])
def test_an_import_that_was_killed_repeats_no_point(first, monkeypatch):
    log("", 1, [("loss", step, step) for step in range(1, first)])
    trackhub.import_runs("source")
    log("", 1, [("loss", step, step) for step in range(first, 9)])
    with monkeypatch.context() as patch:
        patch.setattr(destination.Destination, "commit", lambda self: None)
        patch.setattr(run_import.RunImport, "close", lambda self: self.destination._writer.journal.close())
        assert imported()[0].status == "killed"
    assert curve(imported()[0], "loss") == identity(range(1, 9))


def test_importing_on_into_a_folder_of_format_2():
    table = "step,loss\n1,1\n2,1\n3,1\n2,2\n3,2\n4,2\n"
    Path("metrics.csv").write_text(table)
    path = imported("metrics.csv")[1].path
    shutil.rmtree(path)
    shutil.copytree(SAMPLES / "format-2/imported", path)
    Path("metrics.csv").write_text(f"{table}3,3\n")
    run, result = imported("metrics.csv")
    assert (curve(run, "loss"), result.added) == ([(1, 1), (2, 2), (3, 3)], {"points": 1})
