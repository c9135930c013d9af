"""Many runs on the page: choosing, grouping and reading them by mouse, finger and keyboard."""

import itertools
import math
from pathlib import Path

import pytest

from tests.report.made import make_run
from tests.report.test_browser import card, expect, hover, plotted
from trackhub import write_report
from trackhub.cli.main import main

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


def names(page):
    return page.locator("#runs td.run label")


def test_a_sweep(show):
    for rate, seed in itertools.product([1, 2, 3, 4], [1, 2, 3]):
        loss = [9, 1e12, math.nan] if (rate, seed) == (1, 3) else [9, 7, 5 - rate + seed / 10]
        curves = {"val/loss": loss, "tokens": [0, 10 * rate, 20 * rate]}
        make_run(f"runs/a-long-name-that-all-begin-with-{rate}.{seed}", curves, params={"o.lr": rate, "seed": seed})
    page = show(write_report("runs", "report.html"))

    expect(names(page).first).to_have_text("…4.1")
    expect(page.locator("#runs tbody tr").last).to_contain_text("…1.3finisheddiverged")
    assert plotted(page, "val/loss", "layout.yaxis.range")[1] < 15
    assert max(trace["y"][0] for trace in plotted(page, "val/loss")) == pytest.approx(9)
    expect(page.locator(".card", has_text="Parallel coordinates")).to_have_count(1)
    expect(card(page, "Parallel coordinates").locator("polyline")).to_have_count(12)
    expect(page.locator(".sweep .title")).to_have_text(["o.lr", "seed", "val/loss:min"])

    page.get_by_label("Smoothing").fill("0")
    page.get_by_role("button", name="seed", exact=True).press("Enter")
    page.keyboard.press("Enter")
    expect(names(page).first).to_have_text("…4.3")
    page.get_by_title("Draw only").first.click()
    page.locator("#runs").get_by_label("…2.1").check()
    expect(card(page, "val/loss").locator(".runs span")).to_have_text(["…4.3", "…2.1"])
    assert len({trace["line"]["color"] for trace in plotted(page, "val/loss")}) == 2
    expect(page.locator(".params tbody tr")).to_have_text(["o.lr42", "seed31"])
    page.get_by_label("Key to plot against").select_option("tokens")
    assert [trace["x"] for trace in plotted(page, "val/loss")] == [[0, 40, 80], [0, 20, 40]]
    page.get_by_role("button", name="None").click()
    assert plotted(page, "val/loss") == []

    page.get_by_role("button", name="All").click()
    page.get_by_label("Step", exact=True).check()
    page.get_by_label("Find runs").fill("lr >= 3 finished")
    page.get_by_text("Average over").click()
    page.locator("#grouping").get_by_label("seed").check()
    page.keyboard.press("Escape")
    expect(page.locator(".groups tbody tr")).to_have_text(["lr=431.20.1", "lr=332.20.1"])
    band, _, mean, _ = plotted(page, "val/loss")
    assert (mean["y"], band["y"]) == (pytest.approx([9, 7, 1.2]), pytest.approx([9, 7, 1.3, 1.1, 7, 9]))

    card(page, "val/loss").get_by_title("Enlarge or shrink").click()
    card(page, "val/loss").locator(".frame").press("+")
    zoom = plotted(page, "val/loss", "layout.xaxis.range")
    page.reload()
    expect(names(page)).to_have_text(["…4.3", "…3.3", "…4.2", "…3.2", "…4.1", "…3.1"])
    expect(card(page, "val/loss")).to_have_class("card wide")
    assert plotted(page, "val/loss", "layout.xaxis.range") == zoom
    assert len(plotted(page, "val/loss")) == 4 and zoom[0] > 0


def test_the_page_leads_from_a_sweep_to_its_best_run(show):
    for number, (rate, seed) in enumerate(itertools.product([1, 2], [1, 2])):
        params = {"lr": rate, "seed": seed, "out": f"out/{number}"}
        make_run(f"runs/{number}", {"loss": [9 - number]}, params=params, status="finished" if number else "failed")
    assert main(["label", "runs/2", "--tag", "pruned"]) == main(["report", "--include-private"]) == 0
    page = show(Path("report.html").resolve())

    expect(page.locator(".about h3")).to_have_text(["3", "2", "1", "0"])
    expect(page.locator(".about").first).to_contain_text(f"Folder{Path('runs/3').resolve()}")
    page.get_by_text("Average over").click()
    page.locator("#grouping").get_by_label("seed").check()
    expect(page.locator("#groups .note")).to_contain_text("may need ticking too: out")
    page.locator("#grouping").get_by_label("out").check()
    expect(page.locator(".groups td:nth-child(2)")).to_have_text(["21 pruned", "21 unfinished"])
    expect(page.locator("#groups .note")).to_have_count(0)
    page.keyboard.press("Escape")
    page.get_by_label("Find runs").fill("tag!=pruned")
    expect(names(page)).to_have_text(["3", "1", "0"])


@pytest.mark.parametrize("show", [PHONE], indirect=True)
def test_a_phone_and_a_keyboard(show):
    make_run("run", {"count": [123_456.7 + step for step in range(11)], "lr": [0.003] * 11})
    page = show(write_report("run", "report.html"))
    tooltip, frame = page.locator("#tooltip td:nth-child(2)"), card(page, "count").locator(".frame")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    frame.tap()
    expect(tooltip).to_contain_text("123,46")
    box, finger = frame.bounding_box(), page.context.new_cdp_session(page)
    for kind, shares in ("touchStart", [0.5]), ("touchMove", [0.6]), ("touchMove", [0.8]), ("touchEnd", []):
        page.wait_for_timeout(150)  # A quick swipe is a fling, and the browser takes the next tap as its end.
        points = [{"x": box["x"] + box["width"] * share, "y": box["y"] + 100} for share in shares]
        finger.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    reset = page.get_by_role("button", name="Reset zoom")
    expect(reset).to_be_visible()
    low, high = plotted(page, "count", "layout.xaxis.range")
    assert 2 < low < high < 9
    reset.tap()
    expect(reset).to_be_hidden()

    for key, value in ("Home", "123,456.7"), ("ArrowRight", "123,457.7"), ("End", "123,466.7"):
        frame.press(key)
        expect(tooltip).to_have_text(value)

    page.get_by_label("Smoothing").fill("0.5")
    raw, smoothed = plotted(page, "lr")
    assert smoothed["y"] == raw["y"]
    assert plotted(page, "lr", "layout.yaxis.range") == pytest.approx([0.0027, 0.0033])


def test_of_many_runs_the_best_are_drawn_and_listed_first(show):
    for number in range(70):
        make_run(f"runs/{number}", {"loss": [100 - number] * 2})
    page = show(write_report("runs", "report.html"))
    expect(page.locator("#count")).to_have_text("10 of 70 runs chosen")
    page.get_by_label("Smoothing").fill("0")
    assert [trace["y"][0] for trace in plotted(page, "loss")] == list(range(31, 41))
    page.get_by_role("button", name="All").click()
    hover(page, "loss")
    expect(page.locator("#tooltip tr").nth(1)).to_contain_text("6931")
