"""The page gives what the commands and numpy give."""

import json
import math
import pickle
import threading

import numpy as np
import pytest

from tests.report.made import make_run
from tests.report.test_browser import card, expect, plotted
from tests.report.test_live import address  # noqa: F401
from trackhub import HubLogger
from trackhub.cli.main import main
from trackhub.report import live
from trackhub.report.page import write_report

CONDITIONS = [
    "dropout!=none",
    "dropout=none",
    "lr<0.001 or lr>0.1",
    "optimizer.name=sgd and not (lr>=0.1 or seed=1)",
    "accuracy:max>0.6",
    "val/loss<1",
    "betas=[0.9,0.99]",
    "name~r*1 && diverged=false",
    "status!=finished",
]


def run_command(capsys, *words):
    capsys.readouterr()
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def listed(page):
    return page.locator("#runs tbody tr").evaluate_all("rows => rows.map(row => row.textContent.match(/r\\d\\d/)[0])")


def test_choosing_ranking_and_grouping_give_what_the_commands_give(show, capsys):
    for number in range(12):
        lr, seed = [0.0001, 0.01, 0.1, 0.5][number % 4], number // 4
        params = {"lr": lr, "seed": seed, "optimizer.name": "sgd" if lr < 0.2 else "adam", "betas": [0.9, 0.99]}
        params |= [{}, {"dropout": None}, {"dropout": 0.1}, {"dropout": 0.2}][number % 4]
        accuracy = [0.5 + seed / 4, 0.75, 0.9, 0.95][number % 4]
        curves = {"val/accuracy": [accuracy], "val/loss": [math.nan if number == 3 else 2 - number / 10]}
        make_run(f"runs/r{number:02d}", curves, params=params, status="killed" if number == 2 else "finished")
    page = show(write_report("runs", "report.html"))
    for condition in ["", *CONDITIONS]:
        page.get_by_label("Find runs").fill(condition)
        where = ["--where", condition] if condition else []
        assert listed(page) == [row["run"] for row in run_command(capsys, "compare", *where)], condition
    page.get_by_label("Find runs").fill("adam")
    assert sorted(listed(page)) == ["r03", "r07", "r11"]
    page.get_by_label("Find runs").fill("")
    page.locator("#chooser summary").focus()
    page.keyboard.press("Enter")
    for _ in range(9):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.value") == "seed":
            break
    page.keyboard.press("Space")
    groups = run_command(capsys, "compare", "--over", "seed")
    expect(page.locator(".groups tbody tr")).to_contain_text([f"lr={group['params']['lr']}," for group in groups])
    expect(page.locator(".groups tbody td:nth-child(3)")).to_contain_text(
        [f"{g['metrics'][0]['mean']:g}" for g in groups]
    )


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


def test_a_loss_that_warms_up_stays_on_the_scale(show):
    for name, curve in {"a": [0.3, 0.3], "b": [0.31, 0.29], "c": [0.0001, 0.6]}.items():
        make_run(f"runs/{name}", {"loss": curve})
    low, high = plotted(show(write_report("runs", "report.html")), "loss", "layout.yaxis.range")
    assert low < 0.0001 and high > 0.6


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_a_live_page_shows_a_fork_and_its_guest_and_says_when_the_server_hangs(show, address, monkeypatch):  # noqa: F811
    make_run("trunk", {"loss": [4, 3, 2, 1]}, seconds=-1)
    with HubLogger([], run_dir="runs/branch", provenance=False) as logger:
        logger.rewind(1, parent="trunk")
        logger.log_metrics({"loss": 2.5}, 2)
        logger.flush()
        page = show(address)
        (shape,) = plotted(page, "loss", "layout.shapes")
        assert (shape["x0"], shape["label"]["text"]) == (2, "branch")
        expect(page.locator(".about")).to_contain_text("trunk, after step 1")
        with pickle.loads(pickle.dumps(logger)) as guest:
            guest.log_metrics({"score": 7}, 2)
        assert plotted(page, "score")[0]["y"] == [7]
    answering, state = threading.Event(), live.Library.state
    monkeypatch.setattr(live.Library, "state", lambda *arguments: answering.wait() and state(*arguments))
    try:
        expect(page.locator("#silence")).to_be_in_viewport()
    finally:
        answering.set()
    expect(page.locator("#silence")).to_be_hidden()
