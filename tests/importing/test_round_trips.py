"""A run that is delivered to a tracker and imported back is equal, as far as that tracker can store it."""

import math
import os
from pathlib import Path

import numpy as np
import pytest

import trackhub
from tests.helpers import curve, run_script
from tests.sources.test_formats import PIXELS, pixels_of
from trackhub.cli.main import main
from trackhub.runs import axis_among

pytestmark = pytest.mark.usefixtures("on_another_machine")

LABELS = {"name": "first", "project": "lm", "group": "g", "tags": ["a", "b=c"], "notes": "why\nnot"}
PARAMS = {"lr": 0.1, "model.depth": 2, "name": "007", "sizes": [1, 2], "on": True, "none": None}
TEXT = "<b>not bold</b> & *plain*\nsecond line"


@pytest.fixture
def original():
    with pytest.raises(OSError), trackhub.HubLogger([], run_dir="original", params=PARAMS, **LABELS) as logger:
        for step in range(5):
            logger.log_metrics({"train/loss": step / 4, "tokens": 8 * step}, step)
        logger.log_metrics({"val/loss": math.nan}, 2)
        logger.set_axis("val/*", "tokens")
        logger.log_text("note", TEXT, 1)
        logger.log_histogram("spread", [1.0, 2.0, 2.0], 2, bins=2)
        logger.log_image("image", PIXELS, 3)
        logger.log_table("table", [{"word": "<a>", "score": 0.5}], 4)
        logger.log_summary({"accuracy": 0.75})
        raise OSError
    return trackhub.read_run("original")


def assert_equal(result, original, status="failed"):
    run = trackhub.read_run(result.path)
    assert result.error is None
    np.testing.assert_equal(*({key: curve(one, key) for key in one.scalars} for one in (run, original)))
    assert run.scalars["tokens"].times == pytest.approx(original.scalars["tokens"].times, abs=0.002, rel=0)
    marks = [] if result.source == "tensorboard" else ["diverged"]  # Delivery tags a run whose loss ends in NaN.
    assert {label: getattr(run, label) for label in LABELS} == LABELS | {"tags": [*LABELS["tags"], *marks]}
    assert (run.params, run.summary, run.status, axis_among(run.axes, "val/loss")) == (
        PARAMS,
        {"accuracy": 0.75},
        status,
        "tokens",
    )
    assert [(text.step, text.text, text.markdown) for text in run.texts["note"]] == [(1, TEXT, False)]
    assert [(item.step, item.edges, item.counts) for item in run.histograms["spread"]] == [(2, [1, 1.5, 2], [1, 2])]
    assert [(image.step, pixels_of(image)) for image in run.images["image"]] == [(3, PIXELS.tolist())]
    assert [(table.step, table.columns, table.rows) for table in run.tables["table"]] == [
        (4, ["word", "score"], [["<a>", 0.5]])
    ]


@pytest.mark.parametrize("backend", ["tensorboard", "wandb"])
def test_files_in_the_run_folder(backend, original):
    assert main(["sync", "original", "--to", backend]) == 0
    assert_equal(*trackhub.import_runs("original", source=backend), original)


def test_an_mlflow_server(original, mlflow_server):
    assert main(["sync", "original", "--to", "mlflow", "--option", f"tracking_uri={mlflow_server.url}"]) == 0
    from trackhub.sources.mlflow import MLflowSource

    class OnlyOurs(MLflowSource):  # Other tests share the server.
        def find(self, location):
            return (
                run for run in super().find(location) if run.details.texts("tags").get("trackhub.id") == original.id
            )

    assert_equal(*trackhub.import_runs(mlflow_server.url, source=OnlyOurs()), original)
    assert not trackhub.import_runs(mlflow_server.url, source=OnlyOurs())[0].added


def test_trackio_and_a_run_of_its_own_sdk(original):
    script = """
        import numpy, trackio
        from trackhub.cli.main import main

        assert main(["sync", "original", "--to", "trackio"]) == 0
        trackio.init("theirs", "own", config={"lr": 0.5}, auto_log_gpu=False, auto_log_cpu=False)
        trackio.log({"loss": float("inf"), "a": {"b": 1}, "image": trackio.Image(numpy.ones((2, 2, 3), "uint8"))}, 7)
        trackio.finish()
    """
    result = run_script(script, env=os.environ | {"TRACKIO_DIR": os.path.abspath("store")})
    assert result.returncode == 0, result.stderr
    ours, theirs = sorted(trackhub.import_runs("store"), key=lambda result: result.name)
    assert_equal(ours, original, status="finished")  # Trackio has none.
    run = trackhub.read_run(theirs.path)
    assert (run.project, run.params, curve(run, "loss"), curve(run, "a.b")) == (
        "theirs",
        {"lr": 0.5},
        [(7, math.inf)],
        [(7, 1)],
    )
    assert run.images["image"][0].width == 2


def test_a_rewind_stays_one_through_tensorboard():
    for steps in (range(1, 9), range(4, 6)):
        with trackhub.TensorboardLogger("board", run_dir="original") as logger:
            logger.rewind(steps[0] - 1)
            for step in steps:
                logger.log_metrics({"loss": step + len(steps)}, step)
    (result,) = trackhub.import_runs("board")
    assert curve(result.path, "loss") == curve("original", "loss")


def test_our_own_export(original):
    with trackhub.HubLogger([], run_dir="other", name="=2") as logger:
        logger.log_metrics({"-a;b": -math.inf}, 1)
    assert main(["export", "original", "other", "--output", "curves.csv"]) == 0
    runs = {result.name: trackhub.read_run(result.path) for result in trackhub.import_runs(Path("curves.csv"))}
    np.testing.assert_equal(runs["first"].to_pandas().values.tolist(), original.to_pandas().values.tolist())
    assert curve(runs["=2"], "-a;b") == [(1, -math.inf)]
