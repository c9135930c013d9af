"""A call that reached an SDK through a named logger still does, whichever names `BaseLogger` has gained since."""

import inspect
import json
import wave
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import trackhub
from tests.backends.readers import read_mlflow, read_tensorboard
from tests.helpers import curve, everything_in, points
from trackhub.backends.base import option_names
from trackhub.backends.discovery import BACKENDS

# These have never reached an SDK.
FIRST_NAMES = {
    *("attach", "attach_opt_params_handler", "attach_output_handler", "close", "flush", "run_dir"),
    *("log_artifact", "log_histogram", "log_image", "log_metrics", "log_params", "log_text"),
}
FIRST_OPTIONS = {"backends", "run_dir", "name", "params", "delivery", "close_timeout"}
# For each logger: where it looks up the names that it lacks, and what gets the options that it does not know.
SDKS = {
    "TensorboardLogger": (["torch.utils.tensorboard:SummaryWriter"], "torch.utils.tensorboard:SummaryWriter"),
    "MLflowLogger": (["mlflow:", "mlflow:MlflowClient"], None),
    "WandBLogger": (["wandb:Run"], "wandb:init"),
    "ClearMLLogger": (["clearml:Task"], "clearml:Task.init"),
    "NeptuneLogger": (["neptune:Run"], "neptune:init_run"),
    "VisdomLogger": (["trackhub.backends.visdom.backend:UsersClient"], None),
    "PolyaxonLogger": (["traceml.tracking:Run"], "traceml.tracking:Run"),
}


def find(path):
    module, _, attributes = path.partition(":")
    found = import_module(module)
    for attribute in filter(None, attributes.split(".")):
        found = getattr(found, attribute)
    return found


@pytest.mark.parametrize("name", SDKS)
def test_no_new_name_or_option_hides_one_of_the_sdks(name):
    logger_class, (owners, starter) = getattr(trackhub, name), SDKS[name]
    new_names = {name for name in dir(trackhub.BaseLogger) if not name.startswith("_")} - FIRST_NAMES
    shared_names = {name for name in new_names for owner in owners if hasattr(find(owner), name)}
    assert shared_names <= vars(logger_class).keys(), "the logger must pass calls in the SDK's form on to it"

    sdk_options = set(option_names(BACKENDS.named(logger_class._backend_name)))
    if starter:
        sdk_options |= inspect.signature(find(starter)).parameters.keys()
    new_options = inspect.signature(trackhub.BaseLogger).parameters.keys() - FIRST_OPTIONS
    assert new_options & sdk_options == set(logger_class._sdk_labels)


def test_log_table_takes_mlflows_form_and_ours(mlflow_server):
    with trackhub.MLflowLogger(mlflow_server.url, run_dir="run") as logger:
        logger.log_table({"a": [1]}, "first.json")
        logger.log_table(data={"a": [2]}, artifact_file="second.json")
        logger.log_table("ours", [{"a": 3}], 1)
    run = trackhub.read_run("run")
    files = read_mlflow(mlflow_server.url, run, artifacts=True).files
    assert [json.loads(files[name])["data"] for name in ("first.json", "second.json")] == [[[1]], [[2]]]
    assert list(run.tables) == ["ours"]


def test_log_audio_and_log_video_take_polyaxons_form_and_ours():
    with wave.open("sound.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(64))
    Path("film.mp4").write_bytes(b"frames")
    with trackhub.PolyaxonLogger(is_offline=True, run_dir="run") as logger:
        logger.log_audio("sound.wav", "theirs", 8000, 1)
        logger.log_video("film.mp4", name="theirs", step=1)
        logger.log_audio("ours", np.zeros(8), 1)
        logger.log_video(key="ours", video="film.mp4", step=1)
    run = trackhub.read_run("run")
    assert sorted(file.parent.name for file in Path("run").glob("**/events/*/theirs.plx")) == ["audio", "video"]
    assert (list(run.audio), list(run.videos)) == (["ours"], ["ours"])


@pytest.mark.parametrize("delivery", ["thread", "manual"])
def test_the_sdks_common_calls_are_recorded(delivery, mlflow_server):
    import wandb

    options = {"delivery": delivery}
    with trackhub.TensorboardLogger("events", run_dir="tb", **options) as logger:
        logger.writer.add_scalar("a/b", 1, 1)
        logger.add_image("picture", np.zeros((3, 2, 2)), global_step=1)
        logger.writer.close()
        logger.add_pr_curve("pr", np.array([0, 1]), np.array([0.2, 0.9]))
    with trackhub.WandBLogger(mode="disabled", run_dir="wandb_run", **options) as logger:
        logger.log({"a/b": 1, "picture": wandb.Image(np.zeros((2, 2, 3), "uint8"))}, step=1)
    wandb.teardown()  # It keeps the settings of its first use.
    with trackhub.MLflowLogger(mlflow_server.url, run_dir="mlflow", **options) as logger:
        logger.log_metric("a/b", 1, step=1)
        logger.log_param("lr", 0.1)
        logger.set_tag("stage", "first")
        logger.set_tags({"stage": "last", "mlflow.runName": "named"})
    with trackhub.PolyaxonLogger(is_offline=True, run_dir="polyaxon", **options) as logger:
        logger.log_metric(name="a/b", value=1, step=1)
        logger.log_inputs(lr=0.1)
    with trackhub.ClearMLLogger(run_dir="clearml", delivery="manual") as logger:
        logger.report_scalar("a", "b", 1, iteration=1)
        logger.report_table("a", "table", 1, [["x"], [2]])
    runs = {name: trackhub.read_run(name) for name in ("tb", "wandb_run", "mlflow", "polyaxon", "clearml")}
    assert [curve(run, "a/b") for run in runs.values()] == [[(1, 1)]] * 5
    assert list(runs["tb"].images) == list(runs["wandb_run"].images) == ["picture"]
    assert runs["mlflow"].params == runs["polyaxon"].params == {"lr": 0.1}
    assert (runs["mlflow"].name, runs["mlflow"].tags) == ("named", ["stage=last"])
    assert runs["clearml"].tables["a/table"][0].rows == [[2]]
    assert b"pr_curves" in everything_in("events")
    if delivery == "thread":
        stored = read_mlflow(mlflow_server.url, runs["mlflow"])
        assert (stored.params, stored.labels["tags"]) == ({"lr": "0.1"}, ["stage=last"])
        assert points(stored, "a/b") == points(read_tensorboard("events"), "a/b") == [(1, 1)]


def test_any_other_call_raises_where_there_is_no_sdk():
    with trackhub.MLflowLogger("http://127.0.0.1:9", delivery="manual") as logger:
        for call in (lambda: logger.log_dict({}, "a.json"), lambda: logger.log_metric("a", 1, run_id="other")):
            with pytest.raises(RuntimeError, match="delivery='thread'"):
                call()
        assert not hasattr(logger, "client")
