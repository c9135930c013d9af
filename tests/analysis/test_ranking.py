"""Choosing, ranking and grouping runs, from the command line and from Python."""

import json
import math
import re
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy
import pytest
from rich.cells import cell_len

from tests.report.made import HOSTILE, make_run
from trackhub import TrackhubWarning, read_run
from trackhub.analysis.collection import read_runs
from trackhub.analysis.goals import guess_goals
from trackhub.analysis.runs import short_names
from trackhub.cli.main import main
from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import LabelChange, change_labels
from trackhub.journal.records import Place, Resume, Scalars, Summary


@pytest.fixture
def command(capsys):
    def command(*arguments, code=0):
        assert main(arguments) == code
        printed = capsys.readouterr()
        command.notices = printed.err
        return json.loads(printed.out) if "--json" in arguments else printed.out

    return command


@pytest.fixture
def sweep():
    def member(name, lr, seed, accuracy, loss, **more):
        params = {"optimizer.lr": lr, "seed": seed, "aug": seed == 1, "net": "Res Net", "betas": [0.9, seed]}
        make_run(f"runs/{name}", {"val/accuracy": accuracy, "train/loss": loss}, params=params, **more)

    member("a1", 0.01, 1, [0.5, 0.8], [2, 1])
    member("a2", 0.01, 2, [0.9, 0.6], [2, 0.5], more=lambda _: [Summary(0, {"test/f1": 0.7})])
    member("b1", "1e-1", 1, [0.95, 0.1], [2, math.nan], status="failed")
    member("b2", "1e-1", 2, [0.45, math.nan], [2, math.inf])
    change_labels(RunFolder("runs/a1"), LabelChange(group="base", add_tags=["paper", "v2"]))
    change_labels(RunFolder("runs/b1"), LabelChange(add_tags=["paper"]))


def test_conditions(sweep):
    chosen_by = {
        "lr<0.1": "a1 a2",
        " optimizer.lr >= 1E-1 ": "b1 b2",
        "lr==0.1 AND seed=2": "b2",
        "seed=1 or seed=2 and lr<.1": "a1 a2 b1",
        "(seed=1 or seed=2) and not lr<.1": "b1 b2",
        "aug=True": "a1 b1",
        "aug=1": "",
        "net='res net' && name~A": "a1 a2",
        "betas=[0.9, 2]": "a2 b2",
        "group!=base": "a2 b1 b2",
        "group=none and diverged=false": "a2",
        "accuracy:max>0.85": "a2 b1",
        "validation/accuracy<0.7": "a2 b1",
        "tag=paper": "a1 b1",
        "tag!=v2": "a2 b1 b2",
        "tag~V and tag=paper": "a1",
        "test/f1>0": "a2",
        "params.seed>1 and step=1 and status=finished": "a2 b2",
    }
    for where, names in chosen_by.items():
        assert [run.name for run in read_runs(where=where)] == names.split(), where


def test_wrong_conditions_are_named_and_never_run(sweep, command):
    messages = {
        "sede=1": "did you mean 'seed'",
        "lr<0,1": "compares numbers",
        "lr=>1": "must be followed by one of",
        "lr<": "a value is missing",
        "0.01<lr<0.1": "compares numbers",
        "net=Res Net": "quote spaces",
        "(lr<1": "bracket is not closed",
        "net='Res": "quote is not closed",
        "(" * 5000: "more than 400 words",
        "open('made','w')": "must be followed by one of",
    }
    for where, message in messages.items():
        command("compare", "--where", where, code=2)
        assert message in command.notices, where
    assert not Path("made").exists()
    command("ls", "--status", "finshed", code=2)
    assert "did you mean 'finished'" in command.notices


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--tag paper --tag v2", {"a1"}),
        ("--status Failed,killed", {"b1"}),
        ("--status diverged", {"b1", "b2"}),
        ("--where lr<0.1 --where seed>0 --tag paper", {"a1"}),
    ],
)
def test_the_commands_choose_alike(sweep, command, flags, names):
    flags = flags.split()
    assert {run["name"] for run in command("ls", "--json", *flags)} == names
    assert {run["run"] for run in command("compare", "--json", *flags)} == names
    assert set(re.findall(r'(?m)^"(\w+)"', command("export", *flags))) == names
    command("report", *flags)
    assert set(re.findall(r'"label":"(\w+)"', Path("report.html").read_text())) == names


def test_choosing_no_run(sweep, command):
    assert command("ls", "--tag", "other", "--json") == []
    command("compare", "--tag", "other", code=2)
    assert "none of the 4 run(s)" in command.notices
    assert read_runs(tags="other").to_pandas().empty


def test_groups_are_ranked_by_their_mean(sweep, command):
    over = ["--over", "seed,aug", "--over", "bet*"]
    first, second = command("compare", *over, "--json")
    assert (first["params"], first["runs"], second["diverged"]) == ({"optimizer.lr": 0.01}, ["a2", "a1"], ["b1", "b2"])
    spread = {"key": "val/accuracy", "mode": "max", "mean": 0.85, "deviation": math.sqrt(0.005), "count": 2}
    assert first["metrics"] == [pytest.approx(spread)]
    table = command("compare", *over, "--metric", "accuracy:last")
    assert [re.split(r"\s\s+", line) for line in table.splitlines()[1:]] == [
        ["1", "2", "0.7 ± 0.14", "0.01"],
        ["-", "2, 2 diverged, 1 unfinished", "-", "1e-1"],
    ]
    command("compare", "--over", "seed")
    assert "each group has only one run" in command.notices


def test_a_pruned_trial_does_not_pass_for_a_whole_one(sweep, command):
    change_labels(RunFolder("runs/a2"), LabelChange(add_tags=["pruned"]))
    assert re.search(r"a2 +finished +pruned ", command("compare"))
    assert re.search(r"2, 1 pruned +0.8 \(of 1\)", command("compare", "--over", "seed,aug,betas"))
    assert re.search(r"\n1 +1 +0.8 ", command("compare", "--over", "seed,aug,betas", "--where", "tag!=pruned"))


def test_label_takes_a_condition(sweep, command):
    command("label", "runs", "--where", "lr=0.1", "--tag", "fast")
    assert [run.name for run in read_runs(tags="fast")] == ["b1", "b2"]
    command("label", "runs", "--where", "lr=7", "--tag", "none", code=2)
    assert "none of the 4 run(s)" in command.notices
    Path("runs/b2/run.json").write_text("")
    command("label", "runs", "--where", "seed=2", "--name", "second", code=2)
    assert ("b2 is left out" in command.notices, read_run("runs/a2").name) == (True, "second")


def test_runs_are_looked_up_by_name_or_number(sweep):
    runs = read_runs()
    assert ("a1" in runs, "a3" in runs, runs[numpy.int64(1)].name) == (True, False, "a2")
    with pytest.raises(IndexError, match="no run number 4 among 4"):
        runs[4]
    with pytest.raises(TypeError, match="not a Series; to filter"):
        runs[runs.to_pandas()["diverged"]]


def test_the_last_value_and_the_summary_rank(sweep, command):
    def order(metric):
        return [run["run"] for run in command("compare", "--metric", metric, "--json") if run["rank"]]

    assert order("accuracy:last") == ["a1", "a2", "b1"]
    assert order("loss:last") == ["a2", "a1"]
    assert order("loss:last:max") == ["a1", "a2"]
    assert order("test/f1:max") == ["a2"]


def test_spellings_of_a_split_rank_together(command):
    for name, key, value in [("a", "val/loss", 3), ("b", "val_loss", 1), ("c", "loss/valid", 2), ("d", "test/loss", 0)]:
        make_run(f"runs/{name}", {key: [value]})
    for flags in [], ["--metric", "validation/loss:min"]:
        ranking = command("compare", "--json", *flags)
        assert [(run["run"], run["rank"]) for run in ranking] == [("b", 1), ("c", 2), ("a", 3), ("d", None)]
        assert "is ranked together with" in command.notices


def test_a_spread_is_no_score():
    spreads = ["val/acc_std", "eval/std_reward", "val/acc/std", "val/accStd", "val/loss_var", "val/loss_scale"]
    assert guess_goals([*spreads, "val/accuracy"]) == [("val/accuracy", "max")]


def test_a_diverged_run_is_marked_until_it_is_rewound(command):
    make_run("runs/bad", {"loss": [1, math.nan]})
    make_run("runs/good", {"loss": [math.nan, 2], "grad_norm": [1, math.inf]})
    for name, marked in ("ls", [False, True, False]), ("compare", [False, False, True]):
        assert ["diverged" in line for line in command(name).splitlines()] == marked
    make_run("runs/bad", more=lambda writer: [Resume(0, writer.begin, Place(1, 2), 0)])
    assert "diverged" not in command("ls") + command("compare")


def test_the_step_and_the_best_value_follow_a_resume(command):
    make_run("run", {"loss": range(1000, 0, -1)}, first=1, status="killed")
    again = [Scalars(0, step, {"loss": 900}) for step in range(401, 551)]
    make_run("run", more=lambda writer: [Resume(0, writer.begin, Place(1, 800), 400), *again])
    assert command("ls", "run", "--json")[0]["step"] == 550
    assert command("compare", "run", "--json")[0]["metrics"][0]["step"] == 400


def test_tables_fit_80_columns_and_drop_nothing(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for number in range(4):
        params = {f"augmentation.option_{index}": number for index in range(8)} | {"lr": number, "名前": "漢" * number}
        name = f"resnet50-imagenet-cosine-warmup-mixup-trial{number}-label-smoothing-and-more-besides"
        make_run(f"runs/{name}", {"validation/accuracy": [number], "validation/loss": [1]}, params=params)
    for name in "ls", "compare":
        table = command(name)
        assert max(map(cell_len, table.splitlines())) <= 80
        assert all(f"trial{number}" in table for number in range(4))
    assert {"lr", *params} <= set(table.split())
    assert {len(block.splitlines()) for block in table.split("\n\n")} == {5}


def test_hydras_names_are_shortened_without_cutting_a_value():
    names = ["optimizer.lr=0.1,model.hidden=64,seed=1", "optimizer.lr=0.15,model.hidden=8,seed=2"]
    assert short_names(names, 32) == ["…lr=0.1,…hidden=64,seed=1", "…lr=0.15,…hidden=8,seed=2"]


def test_comparing_holds_one_runs_points_at_a_time(command):
    def peak(*paths):
        tracemalloc.start()
        command("compare", *paths)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    paths = [str(make_run(f"runs/{number}", {key: range(1000) for key in ("loss", *"abcd")})) for number in range(8)]
    command("compare", paths[0])
    assert peak(*paths[2:]) < 1.2 * peak(paths[1])


def test_tables_for_pandas(sweep):
    Path("runs/b2/run.json").write_text("")
    with pytest.warns(TrackhubWarning, match="b2 is left out"):
        runs = read_runs("runs")
    table = runs.to_pandas().set_index("run")
    assert (len(runs), runs["a2"].name, runs[-1].name, len(runs[1:])) == (3, "a2", "b1", 2)
    wanted = ["params.seed", "summary.test/f1", "val/accuracy:last", "val/accuracy:best", "train/loss:best", "step"]
    assert table.loc["a2", wanted].tolist() == [2, 0.7, 0.6, 0.9, 0.5, 1]
    assert (table.loc["a1", "tags"], table["diverged"].tolist()) == (["paper", "v2"], [False, False, True])
    curves = runs.curves("val*")
    assert curves[["run", "step", "value"]].to_numpy().tolist()[:3] == [["a1", 0, 0.5], ["a1", 1, 0.8], ["a2", 0, 0.9]]


def test_runs_display_as_curves(sweep):
    make_run("runs/odd", {HOSTILE: [0.003] * 3, "broken": [math.nan], "huge": [1e308, -1e308]}, name=HOSTILE)
    figure = ElementTree.fromstring(read_runs()._repr_html_())
    text = "".join(figure.itertext())
    assert text.index("a2") < text.index("a1") < text.index("b1 (diverged)")
    assert len(figure.findall(".//polyline")) == 11
    figure = ElementTree.fromstring(read_run("runs/odd")._repr_html_())
    assert (figure[0].text, figure.find(".//img")) == (f"{HOSTILE}: finished, diverged", None)
    lines = {panel[0].text: panel.find(".//polyline").get("points") for panel in figure[2]}
    assert lines[HOSTILE] == "62.0,80.0 187.0,80.0 312.0,80.0"
