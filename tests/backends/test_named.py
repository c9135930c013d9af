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


def test_calls_that_bypass_the_run_folder_work_and_warn_once():
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    with pytest.warns(trackhub.TrackhubWarning) as caught:
        with trackhub.TensorboardLogger("events") as logger:
            logger.writer.add_scalar("loss", 1, 1)
            logger.add_scalar("loss", 2, global_step=2)
            assert type(logger.writer) is SummaryWriter
        with trackhub.WandBLogger(mode="disabled") as logger:
            logger.log({"loss": 3})
            logger.log({"loss": 4})
            assert logger.summary["loss"] == 4
    wandb.teardown()  # It keeps the settings of its first use.
    said = [str(item.message) for item in caught if item.category is trackhub.TrackhubWarning]
    assert [message.rpartition("trackhub.compat import ")[2] for message in said] == ["SummaryWriter`.", "wandb`."]
    assert [point.value for point in read_tensorboard("events").scalars["loss"]] == [1, 2]
