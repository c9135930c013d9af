"""Opening media, errors and output on demand, and reading in peace."""

import math
import time

import PIL.Image

from tests.report.made import HOSTILE, Writer, make_run
from tests.report.test_browser import card, expect, plotted
from tests.report.test_kinds import blob, film, sound
from tests.report.test_live import address, ask  # noqa: F401
from trackhub.analysis.output import replace_file
from trackhub.analysis.runs import folders_at, read_overviews
from trackhub.journal.records import (
    Audio,
    Console,
    Failure,
    Histogram,
    Image,
    Place,
    Resume,
    Scalars,
    Table,
    Text,
    Video,
)
from trackhub.report.page import PageOptions, render_page, write_report


def test_any_media_open_and_news_leave_them_alone(show, address):  # noqa: F811
    writer, now = Writer("runs/a"), time.time()

    def table(step):
        return Table(now, "rows", step, blob(writer, "t.csv", b""), ["n"], [[f"{step}: {n}"] for n in range(1000)])

    picture = writer.add_blob("i.png", PIL.Image.new("RGB", (1600, 4)).save)
    writer.append([Image(now, "picture", step, picture, 1600, 4, f"number {step}") for step in range(1500)])
    writer.append([table(1), Audio(now, "long", 1, sound(writer, 200)), Video(now, "film", 1, film(writer, "f.webm"))])
    old_note = Text(now, "note", 1, "old")
    writer.append([old_note, Histogram(now, "weights", 1, [0, 1, 2], [6, 2], 0, 0)])
    page = show(address)
    card(page, "picture").get_by_label("Step").fill("1001")
    expect(card(page, "picture")).to_contain_text("number 1001")
    with page.expect_popup() as popup:
        page.get_by_text("Full size").click()
    expect(popup.value.locator("img")).to_have_js_property("naturalWidth", 1600)
    popup.value.close()
    assert plotted(page, "weights")[0]["y"] == [0, 0.75, 0.25, 0]
    video = card(page, "film").locator("video")
    expect(video).to_have_js_property("videoWidth", 64)
    video.evaluate("video => video.play()")
    expect(video).to_have_js_property("ended", True)
    player = card(page, "long").locator("audio")
    expect(player).to_have_js_property("duration", 200)
    player.evaluate("player => { player.currentTime = 150 }")
    first_row, sheet = card(page, "rows").get_by_label("First row"), card(page, "rows").locator(".sheet")
    first_row.fill("701")
    first_row.press("Enter")
    expect(sheet.locator("td").first).to_have_text("1: 700")
    sheet.evaluate("sheet => { sheet.scrollTop = 300 }")

    writer.append([table(2), Text(now, "a new key", 1, "hello"), Scalars(now, 1, {"loss": 1})])
    expect(card(page, "a new key")).to_contain_text("hello")
    expect(card(page, "rows").get_by_label("Step")).to_be_visible()
    expect(first_row).to_be_focused()
    expect(sheet).to_have_js_property("scrollTop", 300)
    expect(player).to_have_js_property("currentTime", 150)
    writer.close()

    # The players' files stay in force, since the browser may ask for more of them at any moment.
    again = [Resume(time.time(), Place(2, 0), Place(1, old_note.seq), 1), Text(time.time(), "note", 1, "new")]
    make_run("runs/a", more=lambda _: again)
    expect(card(page, "note").locator("pre")).to_have_text(["new"])
    assert ask(address, "/file", [0, "images", "picture", 1])[0] == 404


def test_failed_leads_to_each_attempts_error_and_the_console_is_in_no_file(show, address):  # noqa: F811
    def ending(message):
        printed = "".join(f"printed {n} {HOSTILE}\n" for n in range(300)).encode()
        failure = Failure(0, "OSError", message, f"traceback of {message}")
        return lambda writer: [failure, Console(0, blob(writer, "console.txt", printed))]

    make_run("runs/a", {"loss": [1, 2]}, status="failed", more=ending("full"))
    make_run("runs/a", {"loss": [3]}, first=2, status="killed")
    make_run("runs/a", {"loss": [4]}, first=3, status="failed", more=ending("gone"))
    make_run("runs/b", {"loss": [1]})
    text = write_report("runs", "report.html").read_text()
    assert "OSError: full" in text and "traceback of" not in text and "printed 1" not in text

    page = show(f"{address}#hide=a&filter=loss")
    page.get_by_role("button", name="failed").click()
    about = page.locator(".about:focus")
    expect(about).to_be_in_viewport()
    expect(about).to_contain_text("OSError: gonetraceback of gone")
    expect(about.locator("li")).to_contain_text(
        ["OSError: fulltraceback of full", "killed at step 2", "failed at step 3"]
    )
    page.get_by_text("Console", exact=True).click()
    expect(page.locator(".console")).to_contain_text("to 601 of 601 lines")
    page.get_by_label("First line").fill("7")
    page.keyboard.press("Enter")
    expect(page.locator(".console pre")).to_contain_text(f"printed 6 {HOSTILE}\nprinted 7")


def test_a_file_whose_writer_has_died_stops_saying_running(show):
    writer = Writer("run")
    writer.append([Scalars(time.time(), 1, {"loss": 1})])
    options = PageOptions(reload_seconds=600, stale_seconds=0.001)
    page = show(replace_file("view.html", [render_page(read_overviews(folders_at("run"), print), options)]))
    writer.close()
    expect(page.locator("#runs .status")).to_have_text("silent")
    expect(page.locator("#written")).to_contain_text("probably been killed")


def test_keys_reach_a_plot_a_spike_is_easily_read_and_a_group_can_be_chosen(show):
    for number in range(4):
        loss = [50 if step == 1500 else 1 + number for step in range(3000)]
        params = {"lr": number // 2, "seed": number % 2}
        make_run(f"runs/{number}", {"loss": loss, "score": [1] + [math.nan] * 999}, params=params)
    page = show(f"{write_report('runs', 'report.html').as_uri()}#over=seed&smoothing=0")
    color = plotted(page, "loss")[-1]["line"]["color"]
    for key in "Tab", "Enter", "Home", "ArrowRight", "ArrowRight":
        page.keyboard.press(key)
    reading = page.locator("#tooltip").text_content()
    page.keyboard.press("+")
    assert plotted(page, "loss", "layout.xaxis.range")[1] < 2000
    expect(page.locator("#tooltip")).to_be_visible()
    expect(page.locator("#tooltip")).to_have_text(reading)
    page.keyboard.press("0")

    page.get_by_title("Draw only lr=1").click()
    expect(page.locator("#count")).to_contain_text("2 of 4 runs chosen")
    assert plotted(page, "loss")[-1]["line"]["color"] == color
    x = plotted(page, "loss", "_fullLayout.xaxis.l2p(1500) + plot._fullLayout._size.l")
    card(page, "loss").locator(".frame").hover(position={"x": x + 3, "y": 15})
    expect(page.locator("#tooltip td").nth(1)).to_have_text("50")
    assert 1 < len(plotted(page, "score")[-1]["x"]) <= 21
