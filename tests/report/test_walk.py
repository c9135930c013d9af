"""A served page from top to bottom, through a restart of its server, by nothing but keys."""

import csv
import pickle
import time
from pathlib import Path

import PIL.Image
import pytest

from tests.report.made import Writer, make_run
from tests.report.test_browser import card, expect, plotted
from tests.report.test_kinds import blob, sound
from tests.report.test_live import ask, reserved, serving
from trackhub import HubLogger
from trackhub.journal.records import Audio, Console, Failure, Image, Scalars, Table

HAS_FOCUS = "element => element === document.activeElement"
IS_AHEAD = "element => Boolean(document.activeElement.compareDocumentPosition(element) & 4)"


def use(target, *keys):
    """Go to an element with Tab, or Shift and Tab, and press some keys there."""
    keyboard, tab = target.page.keyboard, "Tab" if target.evaluate(IS_AHEAD) else "Shift+Tab"
    for _ in range(150):
        if target.evaluate(HAS_FOCUS):
            break
        keyboard.press(tab)
    assert target.evaluate(HAS_FOCUS)
    for key in keys:
        keyboard.press(key)


def retype(field, text):
    use(field, "ControlOrMeta+a", "Delete")
    field.page.keyboard.type(text)


def everything(writer):
    now, picture = time.time(), writer.add_blob("i.png", PIL.Image.new("RGB", (8, 8)).save)
    return [
        *(Image(now, "sample", step, picture, 8, 8, f"number {step}") for step in range(3)),
        Table(now, "rows", 1, blob(writer, "t.csv", b""), ["n"], [[n] for n in range(300)]),
        Audio(now, "clip", 1, sound(writer, 20)),
        Console(now, blob(writer, "console.txt", b"the last words\n")),
        Failure(now, "OSError", "no space left", "the traceback"),
    ]


def make_runs():
    layers = {f"grad/{layer}": [1, 90 if layer == 21 else 0.5] for layer in range(30)}
    make_run("runs/b", {"loss": [4, 3], **layers}, params={"lr": 1, "seed": 1}, status="killed")
    make_run("runs/b", {"loss": [2]}, first=2, status="failed", more=everything)
    again = [Scalars(time.time(), step, {"loss": loss}) for step, loss in [(0, 8), (1, 7)]]
    make_run("runs/c", {"loss": [6, 5]}, params={"lr": 1, "seed": 2}, more=lambda _: again)
    with HubLogger([], run_dir="runs/d", params={"lr": 2, "seed": 1}, provenance=False) as logger:
        logger.rewind(1, parent="runs/b")
        with pickle.loads(pickle.dumps(logger)) as guest:
            guest.log_metrics({"loss": 1}, 2)


def choose_and_group(page):
    names = page.locator("#runs td.run label")
    expect(page.locator("#runs tbody tr")).to_contain_text(["dfinisheda fork1 guest", "bfailed1 resume", "cfinished"])
    retype(page.get_by_label("Find runs"), "lr=1")
    expect(names).to_have_text(["b", "c"])
    use(page.get_by_label("Which value counts"), "ArrowDown")
    expect(names).to_have_text(["c", "b"])
    use(page.locator("#chooser summary"), "Enter")
    use(page.locator("#grouping").get_by_label("seed"), "Space")
    expect(page.locator(".groups tbody tr")).to_have_count(1)
    page.keyboard.press("Space")
    page.keyboard.press("Escape")
    retype(page.get_by_label("Find runs"), "")
    use(page.get_by_label("Smoothing"), "Home")


def read_and_save_a_chart(page):
    loss = card(page, "loss")
    expect(loss).to_contain_text("a new line begins where the steps go back")
    use(loss.locator(".frame"), "Home")
    expect(page.locator("#tooltip td:nth-child(2)")).to_have_text(["4", "4", "6", "8"])
    page.keyboard.press("+")
    use(loss.locator("summary"), "Enter")
    with page.expect_download() as download:
        use(loss.get_by_role("button", name="CSV"), "Enter")
    rows = csv.DictReader(Path(download.value.path()).read_text().splitlines())
    assert [row["value"] for row in rows if row["run"] == "c"] == ["6", "5", "8", "7"]


def find_the_layer_that_exploded(page):
    use(page.get_by_label("Order of grad"), "End")
    expect(page.locator("h3", has_text="grad/").first).to_have_text("grad/21")
    retype(page.get_by_label("Filter"), "grad/*")
    use(card(page, "grad/*").locator(".frame"), "End")
    expect(page.locator("#tooltip td")).to_have_text(["grad/21", "90", "1", "largest"])
    retype(page.get_by_label("Filter"), "^[^g]")


def open_media_and_the_error(page):
    use(card(page, "sample").get_by_label("Step"), "ArrowLeft")
    expect(card(page, "sample")).to_contain_text("number 1")
    use(card(page, "rows").get_by_role("button", name="Next"), "Enter")
    expect(card(page, "rows").locator("td").last).to_have_text("299")
    player = card(page, "clip").locator("audio")
    expect(player).to_have_js_property("duration", 20)  # Until then its controls are off.
    use(player, "Space")
    expect(player).to_have_js_property("played.length", 1)
    use(page.get_by_role("button", name="failed"), "Enter")
    about = page.locator(".about", has_text="no space left")
    expect(about).to_be_focused()
    expect(about.locator("li")).to_contain_text(["killed at step 1", "failed at step 2"])
    use(about.get_by_text("Console"), "Enter")
    expect(about.locator(".console pre")).to_contain_text("the last words")


@pytest.fixture
def port():
    with reserved() as port:
        yield port


@pytest.mark.filterwarnings("ignore::trackhub.TrackhubWarning")
def test_the_whole_page_by_keyboard(port, show, capsys):
    make_runs()
    words = ["--port", str(port)]
    with serving(capsys, *words) as first_address:
        page = show(first_address)
        choose_and_group(page)
        read_and_save_a_chart(page)
        zoom = plotted(page, "loss", "layout.xaxis.range")
        find_the_layer_that_exploded(page)
        open_media_and_the_error(page)
    expect(page.locator("#silence")).to_be_in_viewport()
    expect(page.locator("#written")).not_to_contain_text("live")

    writer = Writer("runs/a")  # It comes first, so every other run gets another number.
    writer.append([Scalars(time.time(), 0, {"loss": 9})])
    with serving(capsys, *words) as address:
        expect(page.locator("#silence")).to_be_hidden()
        expect(page.locator("#runs tbody tr").first).to_contain_text("arunning")
        expect(page.locator(".about", has_text="no space left").locator("h3")).to_have_text("b")
        expect(card(page, "sample").locator("figure")).to_contain_text("bnumber 1")
        expect(card(page, "loss").locator(".runs span")).to_have_text(["a", "c", "b", "d"])
        assert plotted(page, "loss", "layout.xaxis.range") == zoom
        assert page.url.startswith(f"{address}#") and ask(first_address, "/state", 0)[0] == 403
        page.close()
    writer.close()
    show.errors[:] = [error for error in show.errors if "Failed to load resource" not in str(error)]
