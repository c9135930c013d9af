"""The RL example under `exec`, killed and resumed: MLflow, the page and `compare` agree."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import trackhub
from tests.backends.readers import mlflow_run, read_mlflow
from tests.helpers import curve, points
from tests.quiet import ROOT
from trackhub.cli.main import main

KILLED_ONCE = """
import os, pathlib, signal
import train, wandb

def replace(draft, file):
    if file.stem == "30" and not os.path.exists("killed"):
        os.mkdir("killed")
        wandb.run.logger.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    os.replace(draft, file)

if __name__ == "__main__":
    pathlib.Path.replace = replace
    train.main("corridor")
"""


def start(script):
    command = [sys.executable, "-m", "trackhub", "exec", "--", sys.executable, script, "corridor"]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_mlflow_the_page_and_compare_agree(mlflow_server, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples" / "lab" / "rl", ".", dirs_exist_ok=True)
    Path("job.py").write_text(KILLED_ONCE)
    monkeypatch.setenv("TRACKHUB_BACKENDS", "mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server.url)
    start("job.py")
    killed = trackhub.read_run("runs/rl/corridor")
    assert (killed.status, len(killed.scalars["training/grad_norm"])) == ("killed", 30)
    for script in ("job.py", "evaluate.py"):
        done = start(script)
        assert done.returncode == 0 and "no run was recorded" not in done.stderr, done.stderr

    run = trackhub.read_run("runs/rl/corridor")
    assert run.scalars["training/grad_norm"].steps.tolist() == list(range(1, 41))
    assert run.scalars["evaluation/return"].steps.tolist() == [10, 20, 30, 40]
    episodes = Counter(run.scalars["rollout/return"].steps.tolist())
    assert [episodes[update] for update in range(1, 41)] == [2] * 40
    stored = read_mlflow(mlflow_server.url, run)
    assert (run.status, stored.status) == ("finished", "finished")
    for key in ("training/grad_norm", "rollout/return", "evaluation/return"):
        assert sorted(points(stored, key)) == sorted(curve(run, key))

    last = mlflow_run(mlflow_server.url, run)[1].data.metrics["evaluation/return"]
    assert main(["compare", "--json", "--metric", "evaluation/return:last"]) == 0
    (compared,) = json.loads(capsys.readouterr().out)
    page = trackhub.write_report("runs", "report.html").read_text()
    written = json.JSONDecoder().raw_decode(page, page.index('{"written":'))[0]
    column = [key for key, _ in written["metrics"]].index("evaluation/return")
    _, _, (on_the_page, _) = written["runs"][0]["scores"][column]
    assert compared["metrics"][0]["value"] == on_the_page == last
