"""Noticing changes among many runs."""

import shutil
import time
from pathlib import Path

from tests.report.made import make_run
from trackhub.analysis import scanning
from trackhub.journal.folder import find_runs


def test_new_runs_and_attempts_show_at_once_and_other_changes_in_turn(monkeypatch):
    monkeypatch.setattr(scanning, "IN_TURN", 1)
    for number in range(11):
        make_run(f"runs/{number}")
    Path("runs/link").symlink_to("1")
    scanner = scanning.Scanner(["runs", "runs/3"])

    def changed():
        return [path.name for path, (_, has_changed) in scanner.scan().items() if has_changed]

    assert changed() == [run.path.name for run in find_runs("runs")]
    assert changed() == []
    time.sleep(0.02)  # A folder's time is coarse.
    make_run("runs/2")
    make_run("runs/4/trials/inner")
    make_run("runs/new")
    shutil.rmtree("runs/5")
    assert changed() == ["2", "inner", "new"]
    assert list(scanner.scan()) == [run.path for run in find_runs("runs")]
    with open("runs/7/journal/0001.jsonl", "a") as journal:
        journal.write("\n")
    assert [name for _ in range(15) for name in changed()] == ["7"]
