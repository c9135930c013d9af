"""An experiment whose `exp.dir` is in a real bucket."""

from pathlib import Path

import pytest
import torch

from tests.experiment.project import checkpoint
from tests.experiment.test_runner import fail_at, run, values
from trackhub import Options, read_run
from trackhub.checkpoints.folders import read_checkpoint
from trackhub.mirror.bucket import Bucket


def test_it_is_resumed_and_evaluated_on_new_machines(options, bucket, tmp_path, monkeypatch):
    def on_machine(name, options, flags, **keywords):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name / "cache"))
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / name / "state"))
        return run(options, flags, **keywords)

    with pytest.raises(ZeroDivisionError):
        on_machine("first", options, f"--exp.dir {bucket} --exp.resume auto", setup=fail_at(10))
    with pytest.raises(ValueError, match=f"{bucket} holds a run already"):
        on_machine("second", options, f"--exp.dir {bucket}")
    with pytest.raises(ValueError, match=f"the run in {bucket} has 0.05, not 0.1"):
        on_machine("second", options, f"--exp.dir {bucket} --exp.resume auto --optimizer.lr 0.1")
    saved_options, code = f"{bucket}/options.yaml", f"--exp.import_path {options.parent}"
    on_machine("second", saved_options, f"{code} --views.enabled true")
    evaluation = on_machine("third", saved_options, f"{code} --exp.resume best_loss --dataset.train_split null")
    assert list(Path().rglob("*.pt")) == []

    run(options)
    for name in ("last", "best_loss"):
        weights = read_checkpoint(f"{bucket}/checkpoints/{name}.pt")["model"]
        torch.testing.assert_close(weights, checkpoint("run", name)["model"], rtol=0, atol=0)
    assert values(bucket, "training/loss") == values("run", "training/loss")
    assert evaluation.metrics["loss"] == min(values("run", "validation/loss"))
    assert read_run(f"{bucket}/evaluations/val-best_loss-1").status == "finished"
    assert Options.load(f"{bucket}/options.1.yaml")["views"]["enabled"] is False
    assert Bucket(bucket).entries()["view.html"] > 10_000


def test_a_place_that_cannot_be_used_is_a_mistake_in_the_options(options, bucket):
    Bucket(bucket).put("data.csv", b"1")
    with pytest.raises(ValueError, match=f"exp.dir: {bucket} holds other files"):
        run(options, f"--exp.dir {bucket}")
    with pytest.raises(ValueError, match=r"exp\.dir: the bucket of s3://missing/run does not exist"):
        run(options, "--exp.dir s3://missing/run")
    with pytest.raises(ValueError, match=f"the options file cannot be read: {bucket}/typo.yaml"):
        run(f"{bucket}/typo.yaml")
