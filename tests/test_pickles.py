"""Objects that version 0.1.0 pickled, as users keep them in checkpoints. The sample is never made again."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import trackhub
from trackhub.support.moved import MOVED

SAMPLE = Path(__file__).parent / "samples" / "objects-0.1.0.pickle"


@pytest.fixture
def objects():
    return pickle.loads(SAMPLE.read_bytes())


def test_options_still_work(objects):
    options = objects["options"]
    assert type(options) is trackhub.Options
    assert options.to_dict() == {"model": {"width": 8}, "hidden": 8}
    assert options.with_overrides({"model.width": 16}).hidden == 16
    assert pickle.loads(pickle.dumps(options)) == options
    with pytest.raises(ValueError, match=r"no option model\.depth"):
        objects["section"]["depth"]


def test_the_other_objects_are_whole(objects):
    assert objects["timer"].value() == 3
    assert (objects["state"].epoch, objects["state"].iteration) == (2, 4)
    assert {type(event) for event in objects["events"]} == {
        trackhub.Events,
        trackhub.StepEvents,
        trackhub.CheckpointEvents,
    }
    assert objects["text"] == trackhub.Text(1.0, "k", 2, "v")
    assert type(objects["warning"]) is trackhub.TrackhubWarning


def test_a_logger_is_a_copy_that_logs_nothing(objects):
    logger = objects["logger"]
    with pytest.warns(trackhub.TrackhubWarning, match="nothing is logged"):
        logger.log_metrics({"loss": 1}, step=1)
    logger.log_params({"lr": 0.1})
    logger.log_text("note", "text", step=1)
    logger.close()


def test_a_program_need_not_import_trackhub_first():
    program = "import pickle, sys; assert pickle.load(sys.stdin.buffer)['options'].hidden == 8"
    subprocess.run([sys.executable, "-c", program], input=SAMPLE.read_bytes(), check=True)


def test_every_moved_class_is_where_the_table_says():
    for former, homes in MOVED.items():
        for name, home in homes.items():
            assert getattr(sys.modules[f"trackhub.{former}"], name).__module__ == f"trackhub.{home}"
