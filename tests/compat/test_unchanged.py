"""Frameworks under `trackhub exec`, compared with what the real packages store of the same trainings."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.backends.readers import wandb_records
from tests.helpers import curve
from trackhub import read_run, read_runs
from trackhub.runs import axis_among

# TRL takes long, and tensorboardX would replace the writer of ignite's logger in the benchmark.
OPTIONAL = {"trl": "trl", "tensorboardx": "tensorboardX"}
TIMES = ("time/", "profiling/", "runtime", "per_second", "step_time")


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    """The folders in which the trainings ran as they are, and under `exec`."""
    names = ["lightning", "transformers", *(name for name in OPTIONAL if find_spec(OPTIONAL[name]))]
    names.append("stable_baselines")  # The real package goes on syncing every later writer.
    command = [sys.executable, "-P", Path(__file__).with_name("unchanged.py"), *names]
    folders = tmp_path_factory.mktemp("real"), tmp_path_factory.mktemp("exec")
    for folder, prefix in zip(folders, ([], [sys.executable, "-m", "trackhub", "exec", "--"]), strict=True):
        environment = os.environ | {"TRACKHUB_BACKENDS": "", "WANDB_DIR": str(folder), "WANDB_CONSOLE": "off"}
        done = subprocess.run([*prefix, *command], cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        assert "TrackhubWarning" not in done.stderr.replace("TrackhubWarning: secrets in these params", "")
    return folders


def comparable(curves):
    """Times differ, and event files have single precision."""
    return {
        key: [(step, 0 if any(word in key for word in TIMES) else float(f"{value:.5g}")) for step, value in points]
        for key, points in curves.items()
        if not key.startswith(("system/", "_"))
    }


def curves_of(run):
    return comparable({key: curve(run, key) for key in run.scalars})


def events_in(folder):
    events = EventAccumulator(str(folder)).Reload()
    return comparable({tag: [(at.step, at.value) for at in events.Scalars(tag)] for tag in events.Tags()["scalars"]})


def both_runs(sides, run_id, step="_step"):
    """Return our run, after comparing it with W&B's, and W&B's rows and folder of files."""
    (file,) = sides[0].glob(f"wandb/offline-*/run-{run_id}.wandb")
    records, run = wandb_records(file), read_run(sides[1] / "runs/uncategorized" / run_id)
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    curves = {}
    for row in rows:
        for key, value in row.items():
            is_media = any(key.startswith(other.removesuffix("_type")) for other in row if other.endswith("._type"))
            if isinstance(value, int | float) and not is_media and key != step:
                curves.setdefault(key, []).append((row[step], value))
    ours, theirs = curves_of(run), comparable(curves)
    for axis in set(run.axes.values()):  # W&B repeats its last value in each row that has none.
        assert set(ours.pop(axis)) <= set(theirs.pop(axis))
    assert ours == theirs != {}
    config = {key for record in records if record["type"] == "config" for key in record["config"].get("update", {})}
    config = {key.partition(".")[0] for key in config if not key.startswith("_wandb")}
    assert config == {key.partition(".")[0] for key in run.params if not key.startswith("_wandb")} != set()
    assert run.status == "finished"
    return run, rows, file.parent / "files"


@pytest.mark.parametrize("folder", ["agent", "lightning_logs", "trainer", "x"])
def test_event_files_and_the_run_have_the_real_writers_curves(sides, folder):
    if folder == "x":
        pytest.importorskip("tensorboardX")
    real = min((sides[0] / "board" / folder).rglob("events.*"), key=lambda path: len(path.parts)).parent
    (run,) = read_runs(sides[1] / "board" / folder)
    assert curves_of(run) == events_in(real) == events_in(run.path.parent) != {}
    assert (run.status, run.params) == (
        "finished",
        {"lightning_logs": {"rate": 0.1}, "x": {"rate": 0.5}}.get(folder, {}),
    )


def test_stable_baselines_with_its_callback(sides):
    run, _, files = both_runs(sides, "agent", step="global_step")
    assert (files / "model.zip").exists() and "model.zip" in run.artifacts
    assert "gradients/value_net.weight" in run.histograms


def test_lightning(sides):
    run, _, _ = both_runs(sides, "module")
    assert (axis_among(run.axes, "loss"), run.params, list(run.images)) == (
        "trainer/global_step",
        {"rate": 0.1},
        ["sample"],
    )


def test_transformers(sides):
    run, _, _ = both_runs(sides, "trainer")
    assert axis_among(run.axes, "train/loss") == "train/global_step"
    assert {"train_loss", "total_flos"} <= set(run.summary)


def test_trl_and_its_completions(sides):
    pytest.importorskip("trl")
    run, rows, files = both_runs(sides, "grpo")
    real = [json.loads((files / row["completions.path"]).read_text()) for row in rows if "completions.path" in row]
    tables = run.tables["completions"]
    assert len(tables) >= 3
    assert [(table.columns, table.rows) for table in tables] == [(table["columns"], table["data"]) for table in real]
