"""The sweeps of examples/lab, by the real Optuna and Hydra, and the way from them to the best run's commit."""

import json
import runpy
import shutil
import statistics
import subprocess
import sys

import pytest
import torch

from tests.quiet import ROOT
from trackhub import read_runs
from trackhub.cli.main import main

LAB = ROOT / "examples/lab"


def printed_json(capsys, *words):
    capsys.readouterr()
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout.strip()


def test_compare_agrees_with_optuna(capsys, monkeypatch):
    monkeypatch.syspath_prepend(LAB)
    with torch.random.fork_rng():
        study = runpy.run_path(str(LAB / "sweep_optuna.py"))["study"]
    values = {trial.number: trial.value for trial in study.trials if trial.state.name == "COMPLETE"}
    pruned = set(range(len(study.trials))) - set(values)
    assert pruned and {run.params["trial"] for run in read_runs(tags="pruned", status="finished")} == pruned

    groups = printed_json(capsys, "compare", "--over", "seed", "--metric", "loss:last", "--where", "tag!=pruned")
    assert {group["params"]["trial"]: group["metrics"][0]["mean"] for group in groups} == pytest.approx(values)
    assert groups[0]["params"].items() >= study.best_params.items()


def test_a_hydra_multirun_leads_to_its_best_setting_and_its_commit(capsys):
    for name in "sweep_hydra.py", "sweep_hydra.yaml", "sweep_task.py":
        shutil.copy(LAB / name, name)
    git("init")
    git("add", ".")
    git("commit", "--message", "Sweep")
    overrides = ["optimizer.lr=0.01,0.5", "seed=1,2,3", "hydra.job.chdir=true"]
    job = subprocess.run([sys.executable, "sweep_hydra.py", "--multirun", *overrides], capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert "TrackhubWarning" not in job.stderr

    best, _ = printed_json(capsys, "compare", "multirun", "--over", "seed")
    assert best["params"] == {"optimizer.lr": 0.5}
    assert main(["label", "multirun", "--where", "lr=0.5", "--tag", "best"]) == 0
    runs = list(read_runs("multirun", tags="best"))
    assert [run.name for run in runs] == [f"optimizer.lr=0.5,seed={seed}" for seed in (1, 2, 3)]
    lowest = [run.scalars["validation/loss"].values.min() for run in runs]
    assert best["metrics"][0]["mean"] == pytest.approx(statistics.mean(lowest))
    made = printed_json(capsys, "show", str(runs[0].path))["provenance"][0]["git"]
    assert (made["commit"], made["dirty"]) == (git("rev-parse", "HEAD"), False)
