"""Noticing changes among many runs."""

import math
import shutil
import time
from pathlib import Path

import pytest

from tests.report.made import Writer, make_run
from trackhub.analysis import scanning
from trackhub.analysis.watching import DEFAULT_EVENTS, Triggers, Watch
from trackhub.journal.encoding import encode
from trackhub.journal.folder import find_runs
from trackhub.journal.records import End, Scalars


def test_new_runs_and_attempts_show_at_once_and_other_changes_in_turn(monkeypatch):
    monkeypatch.setattr(scanning, "IN_TURN", 1)
    for number in range(11):
        make_run(f"runs/{number}")
    Path("runs/link").symlink_to("1")
    scanner = scanning.Scanner(["runs", "runs/3"])

    def changed():
        return [path.name for path, (_, has_changed) in scanner.scan().items() if has_changed]

    assert changed() == [run.path.name for run in find_runs("runs")]
    assert changed() == changed() == []
    time.sleep(0.02)  # A folder's time is coarse.
    make_run("runs/2")
    make_run("runs/4/trials/inner")
    make_run("runs/new")
    shutil.rmtree("runs/5")
    assert changed() == ["2", "inner", "new"]
    assert list(scanner.scan()) == [run.path for run in find_runs("runs")]
    with open("runs/7/journal/0001.jsonl", "a") as journal:
        journal.write("\n")
    assert [name for _ in range(16) for name in changed()] == ["7"]


@pytest.mark.parametrize("is_named", [False, True])
def test_watch_misses_nothing_that_shows_late(monkeypatch, is_named):
    """A copy of a live run counts as killed, and may grow in place."""
    monkeypatch.setattr(scanning, "IN_TURN", 1)
    folders = [make_run(f"runs/{number}", {"loss": [1]}, status="killed") for number in range(20)]
    live = Writer("runs/live")
    watch = Watch([*folders, "runs/live"] if is_named else ["runs"], Triggers.parse([DEFAULT_EVENTS]))
    for _ in range(3):
        watch.look()
    for folder in folders:
        with open(f"{folder}/journal/0001.jsonl", "ab") as journal:
            journal.write(encode([Scalars(time.time(), 1, {"loss": math.nan}, seq=9), End(time.time(), "failed")]))
    live.close()
    events = [(event.run, event.event) for _ in range(1 if is_named else 22) for event in watch.look()]
    expected = [(str(number), event) for number in range(20) for event in ("nan", "failed")]
    assert sorted(events) == sorted([*expected, ("live", "killed")])
    assert watch.is_over == is_named
