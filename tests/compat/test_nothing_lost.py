"""The drop-ins keep all that the real ones do, also of the calls that libraries make on those."""

import json
import math
from argparse import Namespace
from pathlib import Path

import cloudpickle
import numpy as np
import PIL.Image
import plotly.graph_objects
import pytest
import torch
import wandb as real_wandb
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from tests.backends.wandb_server import WandBServer
from tests.helpers import curve
from trackhub import TrackhubWarning, read_run, read_runs
from trackhub.compat import SummaryWriter, wandb

either_package = pytest.mark.parametrize("package", [wandb, real_wandb], ids=["the drop-in's", "a library's"])


@pytest.fixture(autouse=True)
def journal_alone(monkeypatch):
    monkeypatch.setenv("TRACKHUB_BACKENDS", "")
    yield
    wandb.finish()


def finished(run):
    run.finish()
    return read_run(run.logger.run_dir)


def test_a_librarys_calls_reach_the_open_run_and_only_that():
    run = wandb.init(sync_tensorboard=True)
    real_wandb.log({"loss": 1})
    real_wandb.config.update({"rate": 2})
    real_wandb.summary["best"] = 3
    with TorchWriter("board") as writer:
        writer.add_scalar("reward", 4, 64)
    assert real_wandb.run is run is real_wandb.init()
    assert cloudpickle.loads(cloudpickle.dumps([wandb, real_wandb])) == [wandb, real_wandb]
    found = finished(run)
    assert (curve(found, "loss"), curve(found, "reward")) == ([(0, 1)], [(64, 4)])
    assert (found.params, found.summary) == ({"rate": 2}, {"best": 3})
    with TorchWriter("board") as writer:
        assert (real_wandb.run, type(writer)) == (None, TorchWriter)


@either_package
def test_whatever_is_done_to_the_config_is_recorded(package):
    run = wandb.init(config={"model": {"depth": 1, "sizes": [1]}, "gone": 1})
    package.config.model["depth"] = 2
    package.config["model"]["sizes"].append(2)
    del package.config.gone
    package.config = arguments = Namespace(rate=0.1, epochs=1)
    arguments.epochs = 5
    assert package.config is arguments
    run.config = {"seed": 7}
    expected = {"model.depth": 2, "model.sizes": [1, 2], "gone": None, "rate": 0.1, "epochs": 5, "seed": 7}
    assert finished(run).params == expected


def test_the_summary_reads_as_the_real_one():
    def read(package):
        with package.init() as run:
            assert run.define_metric("accuracy", summary="max,min").name == "accuracy"
            run.log({"accuracy": 0.9, "validation": {"f1": 0.5, "by": {"cat": 1}}, "word": "a", "a.b": 1})
            run.log({"accuracy": 0.2})
            summary = run.summary
            seen = summary["accuracy"]["max"], summary["validation"]["by"]["cat"], summary["_step"], summary.get("none")
            plain = {key: value for key, value in summary._as_dict().items() if not key.startswith("_")}
            return seen, plain, summary["_runtime"] >= 0

    assert read(wandb) == read(real_wandb)
    assert hasattr(wandb, "config") and wandb.Settings(console="off").console == "off"


@either_package
def test_figures_objects_boxes_and_masks_are_kept_as_files(package):
    box = {"position": {"minX": 0.1, "maxX": 0.5, "minY": 0.1, "maxY": 0.5}, "class_id": 1}
    boxes, mask = {"found": {"box_data": [box], "class_labels": {1: "cat"}}}, np.eye(4, dtype=np.int64)
    run = wandb.init()
    image = package.Image(np.ones((4, 4, 3), np.uint8), boxes=boxes, masks={"truth": {"mask_data": mask}})
    figure = plotly.graph_objects.Figure(plotly.graph_objects.Bar(y=[7, 8]))
    package.log(
        {"image": image, "figure": figure, "same": package.Plotly(figure), "cloud": package.Object3D(np.eye(3))}
    )
    found = finished(run)
    paths = {key: Path(items[0].path) for key, items in found.artifacts.items()}
    layers = json.loads((paths["image/layers"] / "layers.json").read_text())
    assert layers["boxes"] == {"found": {"box_data": [box], "class_labels": {"1": "cat"}}}
    assert (
        np.asarray(PIL.Image.open(paths["image/layers"] / layers["masks"]["truth"]["path"])).tolist() == mask.tolist()
    )
    assert [json.loads(paths[key].read_text())["data"][0]["y"] for key in ("figure", "same")] == [[7, 8]] * 2
    assert (json.loads(paths["cloud"].read_text()), list(found.images)) == (np.eye(3).tolist(), ["image"])


@either_package
def test_a_growing_table_is_stored_in_parts_and_once_whole(package):
    run, table = wandb.init(), package.Table(["text"], log_mode="INCREMENTAL")
    for number in range(3):
        table.add_data(str(number))
        package.log(
            {"same": table, "copied": package.Table(["text"], table.data), "other": package.Table(["n"], [[1]])}
        )
    tables = {key: [table.rows for table in items] for key, items in finished(run).tables.items()}
    assert tables["same"] == tables["copied"] == [[["0"]], [["1"]], [["2"]], [["0"], ["1"], ["2"]]]
    assert tables["other"] == [[[1]]] * 3


@either_package
@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_no_picture_is_black(package):
    ramp = np.linspace(0, 1, 16).reshape(4, 4)
    images = {"unit": ramp, "over": ramp * 1.1, "wide": ramp * 6, "bytes": ramp * 255, "labels": (ramp * 3).astype(int)}
    run = wandb.init()
    package.log({key: package.Image(values) for key, values in images.items()})
    found = finished(run).images
    assert {key: PIL.Image.open(found[key][0].path).convert("L").getextrema() for key in images} == dict.fromkeys(
        images, (0, 255)
    )


def test_a_bad_value_costs_only_itself():
    values = torch.tensor([1, 2, math.inf, math.nan])
    run = wandb.init(sync_tensorboard=True)
    with pytest.warns(TrackhubWarning) as warnings, SummaryWriter("board") as writer:
        bad = {"image": wandb.Image(np.ones(3)), "video": wandb.Video(np.ones(3)), "sound": wandb.Audio("none.wav")}
        wandb.log({**bad, "ours": wandb.Histogram(values), "real": real_wandb.Histogram(values), "loss": 1})
        writer.add_histogram("board", values, 0, bins="auto")
    assert all(any(f"{key!r} is left out" in str(each.message) for each in warnings) for key in bad)
    found = finished(run)
    assert {key: sum(items[0].counts) for key, items in found.histograms.items()} == {"ours": 2, "real": 2, "board": 2}
    assert curve(found, "loss") == [(0, 1)]


def test_what_the_real_ones_take_is_kept_and_ends_no_training():
    run = wandb.init(sync_tensorboard=True)
    run.log({"matrix": np.eye(2), "returns": list(range(2000)), "saved": Path("best.pt")})
    with pytest.warns(TrackhubWarning, match="leaves out a URL"):
        assert run.save("s3://bucket/model.pt") == []
    with SummaryWriter("board") as writer:
        writer.add_scalar("loss", 1, 1, walltime=1.7e12)
        writer.add_text("note", "in milliseconds", 1, walltime=1.7e12)
    found = finished(run)
    assert [curve(found, f"matrix/1/{column}") for column in (0, 1)] == [[(0, 0)], [(0, 1)]]
    assert (sum(found.histograms["returns"][0].counts), found.texts["saved"][0].text) == (2000, "best.pt")
    assert found.scalars["loss"].times[0] == found.texts["note"][0].time == 1.7e9


@either_package
def test_settings_count_where_they_are_given_and_only_there(package, monkeypatch):
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    run = wandb.init(settings=package.Settings(project="lm", run_id="a", run_name="first", run_tags=("b",)))
    print("unseen")
    found = finished(run)
    assert (found.path, found.name, found.tags, found.console) == (Path("runs/lm/a").resolve(), "first", ["b"], "")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    run = wandb.init(settings=package.Settings(silent=True))
    assert run.disabled and run._settings.mode == "disabled"


def test_watch_takes_the_loss_scale_out():
    run, model, scaler = wandb.init(), torch.nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu")
    run.watch(model, log_freq=1)
    scaler.scale(model(torch.tensor([2.0])).sum()).backward()
    model(torch.tensor([3.0])).sum().backward()
    assert [item.sum for item in finished(run).histograms["gradients/weight"]] == [2, 3]


def test_artifacts_take_tables_and_references():
    run, artifact = wandb.init(), wandb.Artifact("data", "dataset")
    artifact["rows"] = wandb.Table(["x"], [[1]])
    artifact.add_reference("s3://bucket/data")
    artifact.save()
    Path("model.txt").write_text("weights")
    assert run.log_artifact("model.txt").wait().name == "model.txt"
    found = finished(run)
    assert json.loads(Path(found.artifacts["data"][0].path, "rows.table.json").read_text())["data"] == [[1]]
    assert found.params == {"artifacts.data.references": ["s3://bucket/data"]}


def test_the_job_scripts_folder_is_obeyed_and_a_requeue_goes_on(monkeypatch):
    monkeypatch.setenv("TRACKHUB_RUN_DIR", "job")
    for exit_code in (1, 0):
        wandb.init(resume="allow").log({"loss": exit_code})
        with SummaryWriter("board") as writer:
            writer.add_scalar("other", 1, 2 - exit_code)
        wandb.finish(exit_code)
    assert curve("job", "loss") == [(0, 1), (1, 0)]
    monkeypatch.setenv("TRACKHUB_RUN_DIR", "second")
    with SummaryWriter("train") as first, SummaryWriter("validation") as second:
        first.add_scalar("loss", 1, 1)
        second.add_scalar("loss", 2, 1)
    folders = {run.path.relative_to(Path.cwd()).as_posix() for run in read_runs(".")}
    assert (folders, curve("second", "loss")) == ({"job", "board/trackhub", "second", "validation/trackhub"}, [(1, 1)])


class KeepingSummaries(WandBServer):
    """As the service does, it gives a run that resumes the last summary that it was sent."""

    summary = "{}"

    def answer(self, path, request):
        self.summary = (request.get("files") or {}).get("wandb-summary.json", {}).get("content", [self.summary])[-1]
        reply = super().answer(path, request)
        if "RunResumeStatus" in request.get("query", "") and "model" in reply["data"]:
            reply["data"]["model"]["bucket"]["summaryMetrics"] = self.summary
        return reply


def test_an_id_resumes_wandbs_run_on_a_fresh_disk(monkeypatch):
    with KeepingSummaries() as service:
        for name, value in {"WANDB_MODE": "online", "WANDB_BASE_URL": service.url, "WANDB_API_KEY": "k" * 40}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("TRACKHUB_BACKENDS", "wandb")
        with wandb.init(id="job", resume="allow", dir="lost") as run:
            run.log({"loss": 2}, step=100)
        monkeypatch.setattr("trackhub.backends.identity._last_users", {})  # As in another process.
        with wandb.init(id="job", resume="must", dir="fresh") as run:
            assert (run.resumed, run.step, run.summary["loss"]) == (True, 101, 2)
            run.log({"loss": 1})
    assert [(row["global_step"], row["loss"]) for row in service.rows["job"] if "loss" in row] == [(100, 2), (101, 1)]


@either_package
def test_a_histogram_of_densities_is_kept(package):
    densities, edges = np.histogram([0.0, 1.0, 1.0, 2.0], 2, density=True)
    run = wandb.init()
    package.log({"spread": package.Histogram(np_histogram=(densities, edges))})
    (kept,) = finished(run).histograms["spread"]
    assert (kept.counts, kept.edges) == ([0.25, 0.75], [0, 1, 2])


def test_two_channels_are_grey_and_opacity():
    with SummaryWriter("board") as writer:
        writer.add_image("mask", torch.tensor([[[10]], [[200]]], dtype=torch.uint8), 0)
    (run,) = read_runs(".")
    assert PIL.Image.open(run.images["mask"][0].path).getpixel((0, 0)) == (10, 10, 10, 200)
