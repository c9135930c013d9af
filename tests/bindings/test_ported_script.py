import re
from pathlib import Path

import mlflow
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trackhub
from tests.bindings.shared import curves

SCRIPT = (Path(__file__).parent / "ignite_script.py").read_text()


def run(source, folder, monkeypatch):
    folder.mkdir()
    monkeypatch.chdir(folder)
    with torch.random.fork_rng():
        exec(source, names := {})
    stored = EventAccumulator("tb").Reload()
    shown = {tag: {point.step: point.value for point in stored.Scalars(tag)} for tag in stored.Tags()["scalars"]}
    return names, shown, sorted(map(str, Path().glob("*/*.pt")))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::trackhub.TrackhubWarning")
def test_an_ignite_script_ports_by_its_imports_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKING_URI", uri := f"sqlite:///{tmp_path}/mlflow.db")
    ours, shown, files = run(re.sub(r"from ignite\S* ", "from trackhub ", SCRIPT), tmp_path / "ours", monkeypatch)
    try:
        theirs, shown_by_ignite, their_files = run(SCRIPT, tmp_path / "theirs", monkeypatch)
    finally:
        mlflow.set_tracking_uri(None)  # ignite sets it for the whole process.

    assert isinstance(ours["trainer"], trackhub.Engine)
    assert ours["trainer"].state.epoch == theirs["trainer"].state.epoch < 30
    torch.testing.assert_close(ours["model"].state_dict(), theirs["model"].state_dict())
    assert files == their_files
    assert len(files) == 4

    expected = {
        # Evaluations are on the trainer's iteration, and the running average leaves its name to the step's own value.
        key.replace("training/", "training/metrics/"): {
            step * 6 if key.startswith(("train_eval/", "validation/")) else step: value for step, value in curve.items()
        }
        for key, curve in shown_by_ignite.items()
    }
    assert set(shown) == {*expected, "training/batch_loss"}
    for key, curve in expected.items():
        assert shown[key] == pytest.approx(curve, rel=1e-5), key

    runs = [trackhub.read_run(logger.run_dir) for logger in ours["loggers"]]
    assert [run.status for run in runs] == ["finished"] * 3
    assert curves(runs[1].path) == curves(runs[2].path)
    client = mlflow.MlflowClient(uri)
    (stored,) = client.search_runs(["0"], f"attributes.run_name = '{runs[1].name}'")
    assert stored.data.params["hidden"] == "8"
    history = client.get_metric_history(stored.info.run_id, "validation/accuracy")
    assert {point.step: point.value for point in history} == pytest.approx(shown["validation/accuracy"])
    assert list((tmp_path / "ours").rglob("*.wandb"))
