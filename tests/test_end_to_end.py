import re
import subprocess
import sys

import numpy as np
import torch
from sklearn.datasets import load_digits

import trackhub
from tests.backends.readers import read_mlflow, read_tensorboard, read_wandb, served_by_tensorboard
from tests.helpers import curve, points
from tests.quiet import ROOT
from tests.servers import tensorboard_server, wait_for


def test_one_training_is_the_same_in_the_journal_and_three_trackers(mlflow_server, tmp_path):
    images, labels = load_digits(return_X_y=True)
    batches = list(zip(torch.tensor(images / 16).float().split(60), torch.tensor(labels).split(60), strict=True))
    model, loss = torch.nn.Linear(64, 10), torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    trainer = trackhub.create_supervised_trainer(model, optimizer, loss)
    evaluator = trackhub.create_supervised_evaluator(
        model, {"accuracy": trackhub.Accuracy(), "loss": trackhub.Loss(loss)}
    )
    trainer.on(trackhub.Events.EPOCH_COMPLETED)(lambda: evaluator.run(batches[20:]))
    backends = {"tensorboard": {"log_dir": "tb"}, "mlflow": {"tracking_uri": mlflow_server.url}, "wandb": {}}
    with trackhub.setup_logging(trainer, optimizer, evaluator, 1, backends=backends, run_dir="run", params={"lr": 0.5}):
        trainer.run(batches[:20], max_epochs=6)

    run = trackhub.read_run("run")
    expected = {key: curve(run, key) for key in run.scalars}
    counts = {"training/loss": 120, "lr/group_0": 120, "validation/accuracy": 6, "validation/loss": 6}
    assert {key: len(found) for key, found in expected.items()} == counts
    assert expected["validation/accuracy"][-1] == (120, evaluator.state.metrics["accuracy"])
    single = {key: [(step, float(np.float32(value))) for step, value in found] for key, found in expected.items()}
    for stored, wanted in [
        (read_mlflow(mlflow_server.url, run), expected),
        (read_wandb("run", run.id), expected),
        (read_tensorboard("tb"), single),
    ]:
        assert {key: points(stored, key) for key in stored.scalars} == wanted
        assert (stored.status, float(stored.params["lr"])) == ("finished", 0.5)
    with tensorboard_server(tmp_path / "tb") as server:
        wait_for(lambda: {key: served_by_tensorboard(server, key) for key in single} == single, 60)


def test_the_quickstart_learns_and_says_how_to_see_the_curves():
    result = subprocess.run([sys.executable, ROOT / "examples/quickstart.py"], capture_output=True, text=True)
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    accuracy = float(re.search(r"accuracy: ([\d.]+)%", result.stdout)[1])
    stored = read_tensorboard(re.search(r"Run folder: (.*)", result.stdout)[1] + "/tensorboard")
    assert accuracy > 95 and round(stored.scalars["validation/accuracy"][-1].value * 100, 1) == accuracy
    assert "tensorboard --logdir runs" in result.stdout
