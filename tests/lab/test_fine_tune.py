"""The fine-tuning example on a tiny model, killed and resumed."""

import json
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

import trackhub
from tests.helpers import curve, run_script
from tests.quiet import ROOT

COMMAND = [str(ROOT / "examples" / "lab" / "fine_tune.py"), "text.txt", "--model", "tiny", "--steps", "8"]
WORDS = ["The", "run", "A", "tracker", "goes", "on", "<end>"]
KILLED_AT_STEP_7 = """
    import os, runpy, signal, sys
    import transformers.trainer
    from trackhub.session.session import sync_journals

    class Kill(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 7:
                sync_journals()
                os.kill(os.getpid(), signal.SIGKILL)

    transformers.trainer.DEFAULT_CALLBACKS.append(Kill)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def save_tiny_model(folder):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    sizes = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 8, "n_layer": 1, "n_head": 1}
    GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=6, eos_token_id=6)).save_pretrained(folder)


@pytest.mark.filterwarnings("error::trackhub.TrackhubWarning")
def test_a_resume_after_a_kill_leaves_one_point_and_one_table_at_each_step(monkeypatch, capsys):
    save_tiny_model("tiny")
    Path("text.txt").write_text("The run goes on A tracker goes on " * 80)
    result = run_script(KILLED_AT_STEP_7, *COMMAND)
    assert result.returncode == -signal.SIGKILL, result.stderr
    killed = trackhub.read_run("runs/fine-tune")
    assert (killed.status, [table.step for table in killed.tables["samples"]]) == ("killed", [2, 4, 6])
    (imported,) = trackhub.import_runs("checkpoints", into="imported")
    assert trackhub.read_run(imported.path).status == "killed"

    monkeypatch.setattr(sys, "argv", COMMAND)
    with torch.random.fork_rng():
        runpy.run_path(COMMAND[0], run_name="__main__")
    assert "logged again" not in capsys.readouterr().err
    run = trackhub.read_run("runs/fine-tune")
    history = json.loads(Path("checkpoints/checkpoint-8/trainer_state.json").read_text())["log_history"]
    for key, name in {"training/loss": "loss", "validation/loss": "eval_loss"}.items():
        assert dict(curve(run, key)) == pytest.approx({row["step"]: row[name] for row in history if name in row})
    assert run.axes == {"*/loss": "training/num_input_tokens_seen"}
    assert curve(run, "training/num_input_tokens_seen") == [(step, 64 * step) for step in range(1, 9)]
    assert run.scalars["training/final/train_runtime"].steps.tolist() == [8]
    assert (run.status, [table.step for table in run.tables["samples"]]) == ("finished", [2, 4, 6, 8])
    assert [row[1].startswith(row[0]) for row in run.tables["samples"][-1].rows] == [True, True]
    every_point = trackhub.read_run("runs/fine-tune", superseded=True).scalars["training/epoch"]
    assert every_point.steps.tolist() == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8]
