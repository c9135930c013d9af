"""A lab moves in: its scripts on the real SDKs and then imported, beside the same scripts on the drop-ins."""

import re
import runpy
from pathlib import Path

import mlflow
import pytest
import torch

import trackhub
from tests.helpers import curve
from tests.quiet import ROOT
from trackhub.cli.main import main

EXAMPLE = ROOT / "examples" / "lab" / "move_in"


def run_both_scripts(*, moved):
    for script in sorted(EXAMPLE.glob("*.py")):
        source = script.read_text()
        Path("script.py").write_text(source if moved else re.sub(r"from trackhub.* # was: ", "", source))
        with torch.random.fork_rng():
            runpy.run_path("script.py")


def training_curves(run):
    return {key: curve(run, key) for key in run.scalars if not key.startswith("system/")}


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
def test_old_runs_and_moved_scripts_give_mlflow_the_same_values(mlflow_server, monkeypatch, tmp_path, capsys):
    settings = (EXAMPLE / "trackhub.toml").read_text()
    Path("trackhub.toml").write_text(settings.replace("http://127.0.0.1:5000", mlflow_server.url))
    Path("old").mkdir()
    with monkeypatch.context() as earlier:
        earlier.chdir("old")
        run_both_scripts(moved=False)
    assert main(["import", "old", "--into", "imported", "--to", "mlflow"]) == 0
    capsys.readouterr()
    assert main(["import", "old", "--into", "imported", "--to", "mlflow"]) == 0
    assert capsys.readouterr() == ("", "trackhub: found 2 runs: 2 with nothing new, 2 up to date in mlflow\n")
    run_both_scripts(moved=True)

    imported, moved = ({run.project: run for run in trackhub.read_runs(folder)} for folder in ("imported", "runs"))
    assert set(training_curves(moved["lab"])) == {"Loss/train", "Accuracy/train", "Accuracy/val"}
    assert len(moved["vision"].scalars["train/loss"]) == 9
    assert imported["vision"].tables["predictions"][0].rows == moved["vision"].tables["predictions"][0].rows
    client = mlflow.MlflowClient(mlflow_server.url)
    for project in ("lab", "vision"):
        old, new = imported[project], moved[project]
        assert (training_curves(old), old.params, old.summary) == (training_curves(new), new.params, new.summary)
        experiment = client.get_experiment_by_name(project).experiment_id
        for run in (old, new):
            (remote,) = client.search_runs([experiment], f"tags.`trackhub.id` = '{run.id}'")
            assert (remote.info.run_name, remote.info.status) == (run.name, "FINISHED")
            for key, expected in training_curves(new).items():
                history = client.get_metric_history(remote.info.run_id, key)
                assert sorted((point.step, point.value) for point in history) == expected
