"""Every reader says the same of a run."""

import csv
import json
import math
import re
from pathlib import Path

import pytest

import trackhub
from tests.helpers import log_steps
from trackhub.analysis.watching import DEFAULT_EVENTS, Triggers, Watch
from trackhub.cli.main import main
from trackhub.report import live

EXPECTED = {  # The status, whether it has diverged, the step, and the last and the lowest loss.
    "recovered": ("finished", False, 4, 2, 1.5),
    "late": ("failed", False, 9, 3, 1),
    "counter": ("finished", False, 2, 2, 0.5),
    "broken": ("finished", True, 2, 2, 0),
    "twice": ("finished", False, 2, 2, 1),
    "twice~1": ("finished", False, 5, 5, 1),
}


def log_losses(logger, losses):
    for step, loss in losses:
        logger.log_metrics({"loss": loss}, step)


def make_runs():
    with trackhub.HubLogger([], run_dir="runs/recovered") as logger:
        log_losses(logger, [(1, 4), (2, 3)])
        checkpoint = logger.state_dict()
        log_losses(logger, [(3, 0.125), (4, 9), (5, math.nan)])
    with trackhub.HubLogger([], run_dir="runs/recovered") as logger:
        logger.load_state_dict(checkpoint)
        log_losses(logger, [(3, 1.5), (4, 2)])
    with pytest.raises(OSError), trackhub.HubLogger([], run_dir="runs/late") as logger:
        log_steps(logger, [1, 2, 3])
        raise OSError
    with trackhub.HubLogger([], run_dir="runs/late") as logger:
        logger.log_metrics({"test/accuracy": 0.5}, 9)
    for name, last in (("counter", 0.5), ("broken", math.nan)):
        with trackhub.HubLogger([], run_dir=f"runs/{name}") as logger:
            log_losses(logger, [(0, 7), (1, 6), (2, 2), (0, 1 if name == "counter" else 0), (1, last)])
    for last in (5, 2):
        with trackhub.HubLogger([], run_dir="runs/twice") as logger:
            log_steps(logger, range(1, last + 1))


def test_all_readers_agree(capsys, monkeypatch):
    def output(words):
        capsys.readouterr()
        assert main(words.split()) == 0
        return capsys.readouterr().out

    make_runs()
    monkeypatch.setenv("COLUMNS", "200")
    listed = {Path(run["path"]).name: run for run in json.loads(output("ls --json"))}
    compared = {run["run"]: run for run in json.loads(output("compare --json --metric loss:last --metric loss:min"))}
    exported = list(csv.DictReader(output("export --key loss").splitlines()))
    watched = {line.split("  ")[0]: re.split("  +", line) for line in output("watch --once --key loss").splitlines()}
    served = {row["label"]: row for row in live.Library(["runs"]).state(0)["changed"]}
    page = trackhub.write_report("runs", "report.html").read_text()
    written = json.JSONDecoder().raw_decode(page, page.index('{"written":'))[0]
    reported = {row["label"]: row for row in written["runs"]}
    loss_column = [key for key, _ in written["metrics"]].index("loss")
    assert listed.keys() == compared.keys() == served.keys() == reported.keys() == EXPECTED.keys()

    for name, (status, diverged, step, last, lowest) in EXPECTED.items():
        run, shown = trackhub.read_run(f"runs/{name}"), json.loads(output(f"show runs/{name} --json"))
        for row in (listed[name], shown, served[name], reported[name]):
            assert (row["status"], bool(row["diverged"]), row["step"]) == (status, diverged, step)
        assert (compared[name]["status"], compared[name]["diverged"]) == (status, diverged)
        assert [best["value"] for best in compared[name]["metrics"]] == [last, lowest]
        for row in (served[name], reported[name]):
            (low, _), _, (latest, _) = row["scores"][loss_column]
            assert (latest, low) == (last, lowest)
        words = f"{status}, diverged" if diverged else status
        assert (*watched[name][1:3], float(watched[name][-1])) == (words, str(step), last)
        assert f": {words}</b>" in run._repr_html_()
        assert (run.status, max(series.steps[-1] for series in run.scalars.values())) == (status, step)
        for values in (run.scalars["loss"].values, [float(row["value"]) for row in exported if row["run"] == name]):
            assert (values[-1], min(filter(math.isfinite, values))) == (last, lowest)

    output("label runs/twice~1 --tag old")
    assert [run["run"] for run in json.loads(output("compare --json --tag old"))] == ["twice~1"]


def test_serve_and_watch_follow_a_run_that_is_set_aside_and_comes_back(monkeypatch):
    monkeypatch.setattr(live, "FRESH_SECONDS", 0)
    with trackhub.HubLogger([], run_dir="runs/a") as logger:
        log_steps(logger, [1, 2, 3])
        checkpoint = logger.state_dict()
    watch, library = Watch(["runs"], Triggers.parse([DEFAULT_EVENTS])), live.Library(["runs"])
    numbers = set()

    def seen():
        rows = {row["label"]: row for row in library.state(0)["changed"]}
        numbers.add(rows["a"]["id"])
        steps = {label: row["step"] for label, row in rows.items()}
        events = [event.message for event in watch.look()]
        assert {run.name: run.overview.step for run in watch.runs.values()} == steps
        return steps, events

    assert seen() == ({"a": 3}, [])
    with trackhub.HubLogger([], run_dir="runs/a") as logger:
        log_steps(logger, [1, 2])
    assert seen() == ({"a": 2, "a~1": 3}, ["a finished at step 2"])
    with trackhub.HubLogger([], run_dir="runs/a") as logger:
        logger.load_state_dict(checkpoint)
        log_steps(logger, [4])
    assert seen() == ({"a": 4, "a~2": 2}, ["a finished at step 4"])
    assert len(numbers) == 3  # Or the page would keep the other run's media.
