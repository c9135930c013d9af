"""Why a job has died, from the command line alone."""

import subprocess
import sys

import pytest

from tests.quiet import ROOT
from trackhub.cli.main import main

EXEC = [sys.executable, "-m", "trackhub", "exec", "--"]


@pytest.mark.parametrize(
    ("launcher", "how", "status", "cause", "last_words"),
    [
        ([], "error", "failed", "OSError: shard 7 is missing", "OSError: shard 7 is missing"),
        ([], "preempted", "killed", "told to stop", "loading the next shard"),
        ([], "memory", "killed", "its process vanished", ""),
        (EXEC, "memory", "killed", "SIGKILL: the command was killed outright", "loading the next shard"),
        (EXEC, "crash", "failed", "SIGSEGV: the command crashed", 'dying.py", line'),
    ],
)
def test_show_names_the_cause(launcher, how, status, cause, last_words, capsys, monkeypatch):
    monkeypatch.delenv("PYTHONFAULTHANDLER", raising=False)
    command = [*launcher, sys.executable, ROOT / "examples" / "lab" / "dying.py", how]
    assert subprocess.run(command, capture_output=True, timeout=300).returncode
    assert main(["show", how]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.partition("\n\n")[0].splitlines())
    assert (rows["status"], rows["step"]) == (status, "20")
    assert cause in rows.get("error", rows.get("cause"))
    assert main(["show", how, "--console"]) == 0
    assert last_words in capsys.readouterr().out
