"""The page, driven in Chromium."""

import math
import time

import numpy as np
import PIL.Image
import pytest

from tests.report.made import HOSTILE, make_run
from tests.servers import wait_for
from trackhub.journal.records import Histogram, Image, Lost, Place, Resume, Text
from trackhub.report.page import write_report

expect = pytest.importorskip("playwright.sync_api").expect

# A live page may replace a card, and drawing one may move those after it, out of sight or from under the pointer.
SCROLL_AND_IS_SETTLED = """card => {
  card.scrollIntoViewIfNeeded();
  const isInSight = (box) => box.height > 0 && box.bottom > 0 && box.top < innerHeight;
  const mayMoveIt = (other) => isInSight(other.getBoundingClientRect()) && other.offsetTop <= card.offsetTop;
  const busy = [...document.querySelectorAll(".card[aria-busy=true]")];
  return card.isConnected && card.ariaBusy === "false" && !busy.some(mayMoveIt);
}"""


def card(page, title):
    """Return a card once it is in sight and drawn."""
    found = page.locator(".card").filter(has=page.get_by_role("heading", name=title, exact=True)).first
    wait_for(lambda: found.evaluate(SCROLL_AND_IS_SETTLED), 180)
    return found


def plotted(page, title, what="data"):
    return card(page, title).locator(".plot").evaluate(f"plot => plot.{what}")


def hover(page, title):
    area = card(page, title).locator(".frame")
    area.hover(force=True)
    expect(page.locator("#tooltip")).to_be_visible()
    return area.bounding_box()


def media(key, steps, text):
    def records(writer):
        for step in steps:
            path = writer.add_blob("image.png", PIL.Image.new("RGB", (step, 4)).save)
            yield Image(time.time(), f"{key} image", step, path, step, 4)
            yield Text(time.time(), f"{key} text", step, f"{text} {step}")
            yield Histogram(time.time(), f"{key} histogram", step, [0, 1, 2], [step, 2], 0, 0, non_finite=3)

    return lambda writer: list(records(writer))


def test_runs_side_by_side_under_every_control(show):
    curves = {"training/loss": [4, 0, 4, 1, 4], "validation/loss": [5, 4, 3, 2, 1]}
    make_run("a", curves, params={"lr": 0.1, "seed": 7}, seconds=2)
    make_run("b", {"training/loss": [9, 8]}, params={"lr": 0.2, "seed": 7}, status="killed")
    time.sleep(0.01)  # The page has times to the millisecond.
    resume = [Resume(time.time(), Place(2, 0), Place(1, 2), 0), Lost(time.time(), 3)]
    make_run("b", {"training/loss": [7, 6]}, first=1, status="failed", more=lambda _: resume)
    page = show(write_report(["a", "b"], "report.html"))

    expect(page.locator("#runs tbody tr")).to_contain_text(["afinished1at 40.1", "bfailed1 resume3 points lost"])
    expect(page.locator(".params tbody tr")).to_have_text(["lr0.10.2"])
    expect(page.locator("dl")).to_have_text("seed7")

    page.get_by_label("Smoothing").fill("0")
    train_a, train_b, validation_a = plotted(page, "loss")
    assert (train_a["y"], train_b["y"], validation_a["y"]) == ([4, 0, 4, 1, 4], [9, 7, 6], [5, 4, 3, 2, 1])
    assert train_a["line"]["color"] == validation_a["line"]["color"] != train_b["line"]["color"]
    assert train_a["line"]["dash"] == train_b["line"]["dash"] != validation_a["line"]["dash"]
    assert [shape["x0"] for shape in plotted(page, "loss", "layout.shapes")] == [1]

    area = hover(page, "loss")
    expect(page.locator("#tooltip tr")).to_contain_text(["value", "a · training/loss42", "b · training/loss62"])

    middle = area["y"] + area["height"] / 2
    page.mouse.move(area["x"] + area["width"] * 0.4, middle)
    page.mouse.down()
    page.mouse.move(area["x"] + area["width"] * 0.6, middle, steps=3)
    page.mouse.up()
    page.get_by_label("Log", exact=True).check()
    assert plotted(page, "loss", "layout.yaxis.type") == "log"
    expect(card(page, "loss")).to_contain_text("values ≤ 0 hidden")
    low, high = plotted(page, "loss", "layout.xaxis.range")
    assert 1 < low < high < 3
    page.mouse.dblclick(area["x"] + area["width"] / 2, middle)
    expect(card(page, "loss").locator(".xtick").get_by_text("0", exact=True)).to_be_visible()
    page.get_by_label("Linear").check()
    assert plotted(page, "loss", "layout.xaxis.range")[1] >= 4
    page.get_by_label("Log", exact=True).check()

    page.get_by_label("Time").check()
    assert np.diff(plotted(page, "loss")[0]["x"]) == pytest.approx([4, 2, 2], abs=0.01)
    assert plotted(page, "loss", "layout.xaxis.range")[1] >= 8

    page.locator("#runs").get_by_label("b", exact=True).uncheck()
    page.reload()
    assert len(plotted(page, "loss")) == 2
    assert plotted(page, "loss", "layout.yaxis.type") == "log"
    page.get_by_role("button", name="training/loss").click()
    assert [trace["y"] for trace in plotted(page, "loss")] == [[5, 4, 3, 2, 1]]
    page.locator("#runs").get_by_label("a", exact=True).uncheck()
    assert plotted(page, "loss") == []


def test_a_long_curve_keeps_its_spikes_its_non_finite_points_and_its_mean(show):
    values = np.where(np.arange(60_000) % 10, 1.0, 11.0)  # The extremes average 6, and the curve 2.
    values[[12_345, 23_456, 30_001, 40_001, 50_001]] = 500, -70, math.nan, math.inf, -math.inf
    extremes = {"huge": [1.7e308, -1.7e308, 5e-324], "broken": [math.nan] * 3, "lone": [2]}
    page = show(write_report(make_run("run", {"loss": values, **extremes}), "report.html"))

    line, marks = plotted(page, "loss")
    points = dict(zip(line["x"], line["y"], strict=True))
    assert len(points) <= 4000
    assert (points[12_345], points[23_456], min(points), max(points)) == (500, -70, 0, 59_999)
    assert marks["x"] == [30_001, 40_001, 50_001]
    assert marks["marker"]["symbol"] == ["x", "triangle-up", "triangle-down"]
    expect(card(page, "loss")).to_contain_text("thinned from 60,000 points")
    expect(card(page, "broken").locator(".point")).to_have_count(3)
    expect(card(page, "huge").locator(".point")).to_have_count(3)

    page.get_by_label("Smoothing").fill("1")
    raw, smoothed, spikes, _ = plotted(page, "loss")
    assert spikes["y"] == [500, -70]
    assert raw["y"] == line["y"]
    assert smoothed["y"] == pytest.approx([2] * len(points), abs=0.15)
    assert plotted(page, "lone")[1]["y"] == [2]


def test_images_text_and_histograms_by_step(show):
    page = show(write_report(make_run("run", more=media("my", [2, 6, 8], "epoch")), "report.html"))

    expect(card(page, "my text").locator("pre")).to_have_text("epoch 8")
    expect(card(page, "my image").locator("img")).to_have_js_property("naturalWidth", 8)
    for slider in page.locator(".card").get_by_label("Step").all():
        slider.fill("1")
    expect(card(page, "my text").locator("pre")).to_have_text("epoch 6")
    expect(card(page, "my image").locator("img")).to_have_js_property("naturalWidth", 6)
    first, chosen = plotted(page, "my histogram")
    assert (first["y"], chosen["y"], chosen["x"]) == ([0, 0.5, 0.5, 0], [0, 0.75, 0.25, 0], [0, 0, 1, 2])
    expect(card(page, "my histogram")).to_contain_text("3 not finite")


def test_users_text_stays_text(show):
    curves = {f"training/{HOSTILE}": [1, 2], f"validation/{HOSTILE}": [2, 3], "__proto__": [1], "<!--<script>": [1]}
    make_run("a", curves, name=HOSTILE, params={HOSTILE: HOSTILE}, more=media(HOSTILE, [1], HOSTILE))
    make_run("b", curves)
    page = show(write_report(["a", "b"], "report.html"))

    hover(page, HOSTILE)
    expect(page.locator("#tooltip")).to_contain_text(f"{HOSTILE[-15:]} · training/{HOSTILE}")
    expect(page.get_by_title(HOSTILE, exact=True).first).to_contain_text(HOSTILE[:15])
    expect(card(page, HOSTILE).locator(".legend").first).to_contain_text(f"validation/{HOSTILE}")
    expect(card(page, f"{HOSTILE} text").locator("pre")).to_have_text(f"{HOSTILE} 1")
    expect(page.locator(".params tbody")).to_contain_text(HOSTILE * 2)
    assert plotted(page, "__proto__")[0]["y"] == [1]
    assert page.locator("a, img[src=x]").count() == 0

    page = show(write_report("a", "one.html"))
    expect(page.locator("h1")).to_have_text(HOSTILE)
    assert page.title().startswith(HOSTILE)


def test_ten_thousand_keys_in_a_narrow_window(show):
    make_run("run", {f"grads/layer{index}": [index, 0] for index in range(10_000)}, params={"path": "x" * 500})
    page = show(write_report("run", "report.html", views=[["grads/layer7", "later"]]))
    page.set_viewport_size({"width": 360, "height": 700})

    expect(page.locator("h3").first).to_have_text("grads/layer7 + later")
    expect(card(page, "grads/layer7 + later")).to_contain_text("later: not logged")
    assert page.locator(".card").count() == 13
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("button", name="Show more (9,988 left)").click()
    assert page.locator(".card").count() == 61
    assert page.locator(".js-plotly-plot").count() < 30

    page.get_by_label("Filter").fill("layer999[89]")
    expect(page.locator("h3")).to_have_text(["grads/layer9998", "grads/layer9999"])
    assert plotted(page, "grads/layer9999")[0]["y"] == [9999, 0]
    page.get_by_label("Filter").fill("(")
    expect(page.locator("main")).to_have_text("No name matches the filter.", use_inner_text=True)


def test_an_empty_run(show):
    page = show(write_report(make_run("run"), "report.html"))
    expect(page.locator("main")).to_contain_text("Nothing has been logged yet.")
