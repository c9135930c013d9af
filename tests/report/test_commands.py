"""`trackhub report`, `compare` and `export`."""

import csv
import io
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.report.made import make_run
from trackhub import TrackhubWarning, write_report
from trackhub.analysis.goals import guess_goals
from trackhub.cli.main import main

FORMULAS = [
    "=1+1",
    "+1+1",
    "-1+1",
    "@SUM(1)",
    " \t=1",
    "\r=1",
    'a",=1+1',
    "a;=1+1",
    "a\t=1",
    "a\n=1",
    "\uff1d1",
    'a;"=1',
]


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture
def command(capsys):
    def command(*arguments, code=0):
        assert main(arguments) == code
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return command


@pytest.fixture
def sweep():
    def member(name, accuracy, loss, **params):
        curves = {"validation/accuracy": accuracy, "validation/loss": loss, "training/loss": [0]}
        make_run(f"runs/{name}", curves, params={"seed": 0, **params})

    member("a", [math.nan, -math.inf], [math.nan], lr=9, run="[red]\x1b[0m")
    member("b", [0.5, 0.9, 0.9, math.inf], [3, 2, 4], lr=0.1)
    member("c", [0.9, math.nan], [1], lr=0.2)
    member("d", [0.7], [0.5], lr=0.3)


def test_compare_ranks_by_the_first_metric_and_then_the_next(command, sweep):
    metrics = ["--metric", "validation/accuracy:max", "--metric", "loss:min"]
    entries = strict_json(command("compare", "runs", *metrics, "--json"))
    assert [(entry["rank"], entry["run"]) for entry in entries] == [(1, "c"), (2, "b"), (3, "d"), (None, "a")]
    assert entries[1]["metrics"] == [
        {"key": "validation/accuracy", "mode": "max", "value": 0.9, "step": 1},
        {"key": "validation/loss", "mode": "min", "value": 2, "step": 1},
    ]
    assert entries[1]["params"] == {"lr": 0.1}
    assert entries[3]["metrics"][0]["value"] is None
    assert strict_json(command("compare", "runs", "--json")) == entries
    tied = strict_json(command("compare", "runs", *metrics[:2], "--json"))
    assert [entry["rank"] for entry in tied] == [1, 1, 3, None]


def test_compare_prints_a_table(command, sweep):
    table = command("compare", "runs", "--metric", "validation/loss:min")
    heading, first, *_, last = (re.split(r"\s\s+", line.strip()) for line in table.splitlines())
    assert heading == ["rank", "run", "status", "validation/loss:min", "lr", "run (param)"]
    assert first == ["1", "d", "finished", "0.5 at step 0", "0.3", "-"]
    assert last[:5] == ["-", "a", "finished, diverged", "-", "9"]
    assert "[red]" in table
    assert "\x1b" not in table


def test_goals_are_guessed_from_names():
    assert guess_goals(["lr/group_0", "accumulated", "train_acc", "grads/loss_head/norm"]) == [("train_acc", "max")]
    assert guess_goals(["eval_batch/loss", "eval_epoch/loss", "train_epoch/loss"]) == [("eval_epoch/loss", "min")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare runs --metric loss", "NAME:min or NAME:max"),
        ("compare runs --metric validation/acuracy:max", "nearest keys are 'validation/accuracy'"),
        ("compare odd", "--metric speed:max"),
        ("export runs --key nothing*", "none of the runs has logged 'nothing*'"),
        ("report nowhere", "no run folder"),
    ],
)
def test_mistakes_are_named(command, sweep, arguments, message):
    make_run("odd", {"speed": [1]})
    assert message in command(*arguments.split(), code=2)


def test_exports_hold_every_value_exactly(command):
    values = [1 / 3, -2e-300, math.nan, math.inf, -math.inf]
    make_run("run", {'val/é, "x"': values, "other": [1]}, first=-1)
    command("export", "run", "--key", "val*", "--output", "out/points.jsonl")
    from_json = [strict_json(line) for line in Path("out/points.jsonl").read_text().splitlines()]
    from_csv = list(csv.DictReader(io.StringIO(command("export", "run", "--key", "val*"))))
    for rows in from_json, from_csv:
        assert [repr(float(row["value"])) for row in rows] == list(map(repr, values))
        assert [(row["run"], row["key"], int(row["step"])) for row in rows] == [
            ("run", 'val/é, "x"', step) for step in range(-1, 4)
        ]


def test_pandas_reads_the_csv_as_numbers(command):
    pandas = pytest.importorskip("pandas", "3", "older versions read the spreadsheet-safe -1e999 as text")
    make_run("run", {"loss": [-math.inf, math.inf, -1.5]})
    assert list(pandas.read_csv(io.StringIO(command("export", "run")))["value"]) == [-math.inf, math.inf, -1.5]


@pytest.mark.parametrize("form", ["csv", "jsonl"])
@pytest.mark.parametrize("separator", ",;\t")
def test_no_cell_of_an_export_is_a_formula(command, form, separator):
    make_run("run", {key: [1] for key in FORMULAS}, name="=cmd|' /C calc'!A0")
    rows = csv.reader(io.StringIO(command("export", "run", "--format", form), newline=""), delimiter=separator)
    cells = [cell.strip() for row in rows for cell in row]
    assert len(cells) >= len(FORMULAS)
    assert [cell for cell in cells if cell.startswith(tuple("=+-@\uff1d"))] == []


def test_the_commands_import_no_torch(sweep):
    script = """
import sys
from trackhub.cli.main import main
for line in "report runs --output page.html --view training/loss+validation/accuracy", "compare runs", "export runs":
    assert main(line.split()) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "training/loss + validation/accuracy" in Path("page.html").read_text()


@pytest.mark.parametrize("flags", [[], ["--metric", "accuracy:max"]])
def test_a_checkpoints_evaluation_leaves_the_trainings_ranked(command, sweep, flags):
    make_run("runs/b/evaluations/test-last-1", {"evaluation/accuracy": [1], "evaluation/loss": [0]})
    entries = strict_json(command("compare", "runs", "--json", *flags))
    assert {entry["run"] for entry in entries if entry["rank"]} == {"b", "c", "d"}
    assert strict_json(command("compare", "runs/b/evaluations", "--json", *flags))[0]["rank"] == 1


def test_an_export_is_not_csv_under_another_formats_name(command, sweep):
    assert "give --format" in command("export", "runs", "--output", "points.json", code=2)
    assert not Path("points.json").exists()
    command("export", "runs/d", "--output", "points.json", "--format", "jsonl")
    assert strict_json(Path("points.json").read_text().splitlines()[0])["run"] == "d"


def test_a_loss_is_known_by_the_same_words_as_elsewhere():
    assert guess_goals(["val/mape", "val/neg_loss", "train/acc"]) == [("val/mape", "min")]


@pytest.mark.parametrize("damage", ["", "{", '{"format": 99}'])
def test_a_damaged_run_costs_only_itself(capsys, sweep, damage):
    Path("runs/a/run.json").write_text(damage)
    for line in "compare runs --json", "export runs --output points.csv", "report runs":
        assert main(line.split()) == 1
        printed = capsys.readouterr()
        assert re.fullmatch(r"trackhub: the run \S+/runs/a is left out: .+\n(trackhub: ranking by .+\n)?", printed.err)
        if "compare" in line:
            assert [entry["run"] for entry in strict_json(printed.out)] == ["c", "b", "d"]
    assert {row["run"] for row in csv.DictReader(Path("points.csv").read_text().splitlines())} == {"b", "c", "d"}
    assert "<title>3 runs" in Path("report.html").read_text()
    with pytest.warns(TrackhubWarning, match="runs/a is left out"):
        assert "<title>b" in write_report(["runs/a", "runs/b"], "page.html").read_text()
    assert main(["compare", "runs/a"]) == 2


@pytest.mark.parametrize("name", ["export", "report"])
def test_paths_are_settled_or_refused_by_their_flag(command, sweep, name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    command(name, "~/runs", "--output", "~/out/file")
    assert Path("out/file").stat().st_size
    assert "--output must be a local path" in command(name, "runs", "--output", "s3://bucket/file", code=2)
    assert "RUN must name a bucket" in command(name, "s3://bucket/../runs", code=2)
    refusal = command(name, "runs", "--output", "out/file/below", code=2)
    assert "out/file/below cannot be written (Not a directory)" in refusal and "--output" in refusal
    assert sorted(path.name for path in Path().iterdir()) == ["out", "runs"]
