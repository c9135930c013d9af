"""The page gives what the commands and numpy give."""

import json
import math
import pickle
import re
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from tests.report.made import make_run
from tests.report.test_browser import card, expect, plotted
from tests.report.test_live import address  # noqa: F401
from trackhub import HubLogger
from trackhub.cli.main import main
from trackhub.journal.records import Histogram, Scalars
from trackhub.report import live
from trackhub.report.page import write_report

# The name, lr, seed, optimizer, dropout, accuracies, last loss and status of each run.
RUNS = [
    ("a1", 0.0001, 1, "sgd", ..., [0.25, 0.5], 2.0, "finished"),
    ("a2", 0.0001, 2, "sgd", ..., [0.25, 1.0], 1.5, "finished"),
    ("b1", 0.01, 1, "sgd", None, [0.75, 0.3], 0.75, "finished"),
    ("b2", 0.01, 2, "sgd", None, [0.75, 0.7], 0.5, "finished"),
    ("c1", 0.1, 1, "sgd", 0.1, [0.1, 0.15], 3.0, "killed"),
    ("c2", 0.1, 2, "sgd", 0.1, [0.2, 0.875], 1.0, "finished"),
    ("d1", 0.5, 1, "adam", 0.2, [0.99, 0.1], math.nan, "finished"),
    ("d2", 0.5, 2, "adam", 0.2, [0.2, 0.9375], 0.25, "finished"),
]
# The flags of `compare`, and the runs that they give, best first. A group is its runs and its mean.
CASES = [
    ({}, "a2 d2 c2 b2 b1 a1 c1 d1"),
    ({"metric": "val/accuracy:max"}, "a2 d1 d2 c2 b1 b2 a1 c1"),
    ({"metric": "val/accuracy:last"}, "a2 d2 c2 b2 a1 b1 c1 d1"),
    ({"metric": "val/loss:last"}, "d2 b2 b1 c2 a2 a1 c1 d1"),
    ({"where": "dropout!=none"}, "d2 c2 c1 d1"),
    ({"where": "dropout=none"}, "a2 b2 b1 a1"),
    ({"where": "lr<0.001 or lr>0.1"}, "a2 d2 a1 d1"),
    ({"where": "optimizer.name=SGD and not (lr>=0.1 or seed=1)"}, "a2 b2"),
    ({"where": "accuracy:max>0.9"}, "a2 d2 d1"),
    ({"where": "val/loss<1"}, "d2 b2 b1"),
    ({"where": "validation/loss<1"}, "d2 b2 b1"),
    ({"where": "loss_val:min<1 and eval.accuracy>0.5"}, "d2 b2"),
    ({"where": "betas=[0.9,0.99] and lr=1e-2"}, "b2 b1"),
    ({"where": "name~?1 && diverged=false"}, "b1 a1 c1"),
    ({"where": "name~[ac]2"}, "a2 c2"),
    ({"where": "status!=finished"}, "c1"),
    ({"over": "seed"}, "c2+c1=0.875 b2+b1=0.75 a2+a1=0.75 d2+d1=0.9375"),
    ({"over": "seed", "metric": "val/loss:last"}, "b2+b1=0.625 c2+c1=1 a2+a1=1.75 d2+d1=0.25"),
    ({"over": "seed", "where": "diverged=false"}, "d2=0.9375 c2+c1=0.875 b2+b1=0.75 a2+a1=0.75"),
]


def by_command(capsys, flags):
    capsys.readouterr()
    assert main(["compare", "--json", *(f"--{flag}={value}" for flag, value in flags.items())]) == 0
    rows = json.loads(capsys.readouterr().out)
    if "over" in flags:
        return [(set(row["runs"]), row["metrics"][0]["mean"]) for row in rows]
    return [row["run"] for row in rows]


def by_page(page, flags):
    page.get_by_label("Find runs").fill(flags.get("where", ""))
    if "metric" in flags:
        key, mode = flags["metric"].split(":")
        page.get_by_label("Metric").select_option(key)
        page.get_by_label("Which value counts").select_option(mode)
    if "over" not in flags:
        return page.locator("#runs td.run label").all_text_contents()
    page.get_by_text("Average over").click()
    page.locator("#grouping").get_by_label(flags["over"]).check()
    legend = card(page, "val/loss").locator(".runs span")
    members = [set(entry.get_attribute("title").split()) for entry in legend.all()]
    means = page.locator(".groups tbody td:nth-child(3)").evaluate_all("all => all.map(one => one.firstChild.data)")
    return list(zip(members, map(float, means), strict=True))


def test_the_page_and_the_commands_choose_rank_and_group_as_the_table_says(show, capsys):
    for name, lr, seed, optimizer, dropout, accuracies, loss, status in RUNS:
        params = {"lr": lr, "seed": seed, "optimizer.name": optimizer, "betas": [0.9, 0.99]}
        params |= {} if dropout is ... else {"dropout": dropout}
        make_run(f"runs/{name}", {"val/accuracy": accuracies, "val/loss": [9, loss]}, params=params, status=status)
    page = show(write_report("runs", "report.html"))
    expect(page.locator("#reason")).to_contain_text("val/accuracy:max, going by its name")
    page.get_by_label("Find runs").fill("adam")
    expect(page.locator("#runs td.run label")).to_have_text(["d2", "d1"])
    for flags, words in sorted(CASES, key=lambda case: ("over" in case[0], "metric" in case[0])):
        expected = words.split()
        if "over" in flags:
            expected = [(set(runs.split("+")), float(mean)) for runs, mean in (word.split("=") for word in expected)]
            show(Path("report.html").resolve())
        assert by_command(capsys, flags) == expected, flags
        assert by_page(page, flags) == expected, flags


def test_a_groups_band_is_numpys_also_where_the_curves_are_thinned(show):
    values = np.random.default_rng(0).normal(1, 0.1, (3, 20_000))
    values[1, 12_345] = 9
    for seed, curve in enumerate(values):
        make_run(f"runs/{seed}", {"loss": curve, "tokens": [854_983_379]}, params={"seed": seed})
    page = show(f"{write_report('runs', 'report.html').as_uri()}#over=seed&smoothing=0")
    band, line = plotted(page, "loss")[:2]
    steps, means = np.array(line["x"]), np.array(line["y"])
    is_exact = np.isclose(means, values.mean(0)[steps])
    upper = np.array(band["y"][: len(steps)])
    assert is_exact.mean() > 0.95 and means[steps == 12_345] > 3
    assert np.allclose((upper - means)[is_exact], values.std(0, ddof=1)[steps][is_exact])
    frame = card(page, "loss").locator(".frame")
    frame.focus()
    page.keyboard.press("Home")
    expect(page.locator("#tooltip")).to_contain_text(f"{values[:, 0].mean():.6f}"[:7])
    assert plotted(page, "tokens")[1]["y"] == [854_983_379]


def test_a_mean_of_some_of_the_values_at_a_step_is_marked_as_an_estimate(show):
    for seed, values in enumerate(np.random.default_rng(0).exponential(1, (2, 10, 1000))):
        episodes = [Scalars(1, step, {"return": value}) for (step, _), value in np.ndenumerate(values)]
        make_run(f"runs/{seed}", params={"seed": seed}, more=lambda _, episodes=episodes: episodes)
    page = show(f"{write_report('runs', 'report.html').as_uri()}#over=seed&smoothing=0")
    assert plotted(page, "return")[1]["y"] == pytest.approx([1] * 10, abs=0.1)
    card(page, "return").locator(".frame").press("Home")
    expect(page.locator("#tooltip td").nth(1)).to_contain_text("≈")


def test_scales_hide_no_run_and_what_is_older_or_empty_says_so(show):
    losses = {0: [0.3, 0.3], 1e-5: [0.31, 0.29], 1e-4: [0.0001, 0.6], 1e-2: [0.2, 0.2]}
    for number, (decay, loss) in enumerate(losses.items()):
        bins = [Histogram(0, "weights", 100 if number else 30, [0, 1, 2], [5, 2], 0, 0)]
        make_run(f"runs/r{number}", {"loss": loss, "lr": [1]}, params={"decay": decay}, more=lambda _, bins=bins: bins)
    page = show(f"{write_report('runs', 'report.html').as_uri()}#zoom=lr@50_60")
    low, high = plotted(page, "loss", "layout.yaxis.range")
    assert low < 0.0001 and high > 0.6
    expect(card(page, "lr")).to_contain_text("no points in this zoom")
    lines = card(page, "Parallel coordinates").locator("polyline").all()
    heights = sorted(float(line.get_attribute("points").split()[0].split(",")[1]) for line in lines)
    assert len(heights) == 4 and np.diff(heights).min() > 30
    expect(card(page, "weights").locator(".note", has_text="step")).to_have_text(["r0 step 30"])


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_a_live_page_shows_a_fork_and_its_guest_and_says_when_the_server_hangs(show, address, monkeypatch):  # noqa: F811
    yesterday = [Scalars(time.time() - 90_000, step, {"loss": loss}) for step, loss in enumerate([4, 2, 1, 1])]
    make_run("trunk", more=lambda _: yesterday)
    with HubLogger([], run_dir="runs/branch", provenance=False) as logger:
        logger.rewind(1, parent="trunk")
        logger.log_metrics({"loss": 2.5}, 2)
        logger.flush()
        page = show(address)
        (shape,) = plotted(page, "loss", "layout.shapes")
        assert (shape["x0"], shape["label"]["text"]) == (2, "branch")
        expect(page.locator(".about")).to_contain_text("trunk, after step 1")
        expect(page.locator("#runs td").nth(2)).to_have_text("2.5at 2")
        expect(page.locator("#runs td").nth(4)).to_have_text(re.compile(r" s$"))  # Its duration is not a day.
        with pickle.loads(pickle.dumps(logger)) as guest:
            guest.log_metrics({"score": 7}, 2)
        assert plotted(page, "score")[0]["y"] == [7]
        expect(page.locator("#runs")).to_contain_text("a fork1 guest")
        expect(page.locator(".about")).to_contain_text("Guests1 ")
    answering, state = threading.Event(), live.Library.state
    monkeypatch.setattr(live.Library, "state", lambda *arguments: answering.wait() and state(*arguments))
    try:
        expect(page.locator("#silence")).to_be_in_viewport()
    finally:
        answering.set()
    expect(page.locator("#silence")).to_be_hidden()
