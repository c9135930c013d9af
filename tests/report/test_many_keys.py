"""Finding one key among thousands, and taking a chart away."""

import csv
import math
import time
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.report.made import HOSTILE, make_run
from tests.report.test_browser import card, expect, plotted
from tests.report.test_live import address  # noqa: F401
from trackhub.journal.records import Histogram
from trackhub.report import live
from trackhub.report.page import write_report


def make_layers():
    curves = {f"grad_norm/{layer}": [2, 1.5, 1, 1] for layer in range(2000)}
    curves["grad_norm/77"] = [9000, 8000, 7000, 6000]
    curves["grad_norm/1234"] = [1, 2, 500, 400]
    return make_run("runs/a", curves)


@pytest.mark.parametrize("is_served", [False, True])
def test_the_layer_that_exploded_is_found_by_order_and_by_pattern(show, address, is_served):  # noqa: F811
    make_layers()
    page = show(address if is_served else write_report("runs", "report.html"))
    for order, first in ("growth", "grad_norm/1234"), ("highest", "grad_norm/77"), ("name", "grad_norm/0"):
        page.get_by_label("Order of grad_norm").select_option(order)
        expect(page.locator("h3").first).to_have_text(first)

    page.get_by_label("Filter").fill("grad_norm/1*")
    panel = card(page, "grad_norm/1*")
    expect(panel).to_contain_text("1,111 keys")
    panel.locator(".frame").press("End")
    expect(page.locator("#tooltip td")).to_have_text(["grad_norm/1234", "400", "3", "largest"])
    panel.get_by_label("Keep").check()
    page.get_by_label("Filter").fill("")
    panel.get_by_role("button", name="Overlay").click()
    expect(card(page, "grad_norm/1*")).to_contain_text("the highest 20 of 1,111 keys")
    assert [1, 2, 500, 400] in [line["y"] for line in plotted(page, "grad_norm/1*")]


def test_the_server_holds_only_the_keys_that_are_near():
    library = live.Library([make_layers()])
    library.state(0)
    library.curves(live.CurveRequest([0], ["grad_norm/1"], nearby=["grad_norm/2"]))
    library.curves(live.CurveRequest([0], ["grad_norm/2"], nearby=["grad_norm/3"]))
    [(reader, _)] = library._readers.values()
    assert set(reader.read().scalars) == {"grad_norm/1", "grad_norm/2"}


def save(page, title, kind):
    card(page, title).get_by_text("Save", exact=True).click()
    with page.expect_download() as download:
        card(page, title).get_by_role("button", name=kind).click()
    download.value.save_as(download.value.suggested_filename)
    return Path(download.value.suggested_filename)


def test_charts_are_saved_with_users_text_as_text(show):
    key = f"=1+1;@{HOSTILE}"
    for name, lr in ("-a", 0.1), ("b", 0.2):
        curves = {key: [0.1, math.nan, -math.inf, -3], "loss": [lr], **{f"g/{n}<b>": [n, 1] for n in range(30)}}
        bins = [Histogram(time.time(), "weights", 1, [0, 1, 2], [5, 2], 0, 0)]
        make_run(f"runs/{name}", curves, params={"lr": lr}, more=lambda _, bins=bins: bins)
    page = show(write_report("runs", "report.html", views=[["g/*"], ["g/[12]<*"]]))
    assert len(plotted(page, "g/[12]<*")) == 2 * 2 * 2  # Two keys of two runs, raw and smoothed.

    def texts(title):
        return ["".join(text.itertext()) for text in ET.parse(save(page, title, "SVG")).findall(".//{*}text")]

    def rows(title):
        return list(csv.reader(save(page, title, "CSV").read_text().splitlines()))

    assert {key, "step", "b", "\u00d7 NaN"} <= set(texts(key))
    assert {"g/*", "30 keys", "g/0<b>"} <= set(texts("g/*"))
    expected = [["'-a", f"'=1+1;'@{HOSTILE}", f"{n}", value] for n, value in enumerate(["0.1", "nan", "-1e999", "-3"])]
    assert [row[:4] for row in rows(key) if row[0] == "'-a"] == expected
    assert rows("weights")[1] == ["'-a", "1", "0", "1", "5"]
    assert rows("Parallel coordinates")[1] == ["'-a", "0.1", "0.1"]
    for title in "g/*", "Parallel coordinates":
        with PIL.Image.open(save(page, title, "PNG")) as picture:
            assert (np.ptp(np.array(picture.convert("RGB")), axis=2) > 60).mean() > 0.002  # It has colours.
