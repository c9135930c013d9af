"""A line never doubles back: each stretch of rising steps is drawn by itself."""

import itertools
import re
import time

import pytest

import trackhub
from tests.report.made import make_run
from tests.report.test_browser import card, expect, hover, plotted
from tests.report.test_live import address  # noqa: F401
from trackhub.journal.records import Axis, Scalars, Text
from trackhub.report.curves import MAX_POINTS


def logged(path, points, more=(), **options):
    """The clock stands still, so it gives no order."""
    now = time.time()
    rows = [Scalars(now, step, {"loss": loss, "tokens": 10 * index}) for index, (step, loss) in enumerate(points)]
    return make_run(path, more=lambda _: [*rows, *more], **options)


def pieces(trace):
    groups = itertools.groupby(zip(trace["x"], trace["y"], strict=True), lambda point: point[0] is None)
    return [list(points) for is_gap, points in groups if not is_gap]


@pytest.fixture(params=["file", "served"])
def open_runs(request):
    served = request.param == "served" and request.getfixturevalue("address")  # First, so that it outlives the page.
    show = request.getfixturevalue("show")
    return lambda: show(served or trackhub.write_report("runs", "report.html"))


def test_stretches_stay_apart_under_every_control(open_runs):
    stretches = [[(0, 8), (1, 8), (2, 8), (9, 8)], [(0, 1), (1, 2), (1, 4), (2, 3)]]
    texts = [Text(0, "note", 2, "first"), Text(0, "note", 2, "second")]
    logged("runs/a", itertools.chain(*stretches), texts)
    page = open_runs()
    assert pieces(plotted(page, "loss")[0]) == stretches
    expect(card(page, "loss")).to_contain_text("last8a new line begins where the steps go back")
    expect(card(page, "note").locator("pre")).to_have_text(["first", "second"])

    card(page, "loss").locator(".frame").focus()
    for key in ("Home", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#tooltip td:nth-child(2)")).to_have_text(["2", "4", "8"])
    page.keyboard.press("+")
    assert [piece[:3] for piece in pieces(plotted(page, "loss")[0])] == [stretch[:3] for stretch in stretches]

    page.get_by_label("Time").check()
    assert [len(piece) for piece in pieces(plotted(page, "loss")[0])] == [4, 4]
    page.locator("select[name=along]").select_option("key:tokens")
    assert plotted(page, "loss")[0]["x"] == [0, 10, 20, 30, None, 40, 50, 60, 70]
    page.get_by_label("Smoothing").fill("1")
    first, second = pieces(plotted(page, "loss")[1])
    assert [y for _, y in first] == pytest.approx([8] * 4)
    assert max(y for _, y in second) < 4


def test_a_groups_mean_is_taken_stretch_by_stretch(open_runs):
    for seed in (0, 1):
        points = [(0, 10), (1, 8), (0, 4), (1, 1), (1, 3)]
        logged(f"runs/{seed}", [(step, loss + 2 * seed) for step, loss in points], params={"seed": seed})
    page = open_runs()
    page.get_by_label("Smoothing").fill("0")
    page.locator("details:has(#grouping) summary").click()
    page.locator("#grouping").get_by_label("seed").check()
    page.keyboard.press("Escape")
    band, mean = plotted(page, "loss")
    assert (pieces(mean), len(pieces(band))) == ([[(0, 11), (1, 9)], [(0, 5), (1, 3)]], 2)
    hover(page, "loss")


def test_thousands_of_stretches_fit_and_are_never_joined(open_runs):
    points = [(step, epoch) for epoch in range(5000) for step in range(epoch % 7, 10)]
    logged("runs/a", points, [Axis(0, "other", "tokens")])
    drawn = pieces(plotted(open_runs(), "loss")[0])
    assert 500 < sum(map(len, drawn)) <= MAX_POINTS
    assert all(len({epoch for _, epoch in piece}) == 1 for piece in drawn)


def test_the_notebooks_sketch():
    picture = trackhub.read_run(logged("run", [(0, 1), (5, 2), (0, 3), (0, 4), (3, 5)]), keys="loss")._repr_html_()
    lines = [re.findall(r"([0-9.]+),", points) for points in re.findall(r'points="(.*?)"', picture)]
    assert lines == [["62.0", "312.0"], ["62.0", "62.0", "212.0"]]
