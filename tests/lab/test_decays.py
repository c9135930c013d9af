"""The example of a language model in a bucket, on a tiny model and with a new machine for each command."""

import json
import runpy
import sys
from contextlib import suppress
from pathlib import Path

import trackhub
from tests.helpers import curve
from tests.lab.test_fine_tune import save_tiny_model
from tests.quiet import ROOT
from trackhub.cli.main import main

DECAYS = ("cosine", "linear", "sqrt")


def test_a_diverged_run_resumes_with_a_lower_rate_and_three_decays_branch(bucket, elsewhere, monkeypatch, capsys):
    save_tiny_model("tiny")
    Path("text.txt").write_text("The run goes on A tracker goes on " * 120)

    def train(name, *flags):
        elsewhere()
        monkeypatch.setenv("XDG_STATE_HOME", str(Path(name).absolute()))
        monkeypatch.setattr(sys, "argv", ["decays.py", "text.txt", f"{bucket}/{name}", "--model", "tiny", *flags])
        runpy.run_path(str(ROOT / "examples" / "lab" / "decays.py"))
        return trackhub.read_run(f"{bucket}/{name}")

    with suppress(FloatingPointError):
        train("trunk", "--lr", "1e30")
    assert trackhub.read_run(f"{bucket}/trunk").status == "failed"
    trunk = train("trunk", "--lr", "0.1", "--resume", f"{bucket}/trunk/checkpoints/training_checkpoint_4.pt")
    assert (trunk.status, trunk.params["lr"], curve(trunk, "lr/group_0")[4]) == ("finished", 0.1, (5, 0.1))
    checkpoint, last = f"{bucket}/trunk/checkpoints/training_checkpoint_8.pt", {}
    for decay in DECAYS:
        branch = train(decay, "--lr", "0.1", "--decay", decay, "--steps", "12", "--resume", checkpoint)
        *shared, (step, last[decay]) = curve(branch, "validation/loss")
        assert (branch.parent.id, shared, step) == (trunk.id, curve(trunk, "validation/loss"), 12)
    elsewhere()
    capsys.readouterr()
    assert main(["compare", bucket, "--metric", "validation/loss:last", "--json"]) == 0
    ranked = json.dumps(json.loads(capsys.readouterr().out))
    assert sorted(DECAYS, key=ranked.index) == sorted(DECAYS, key=last.get)
