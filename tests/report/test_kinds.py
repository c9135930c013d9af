"""Tables, players, Markdown, axes, system metrics and a run's facts, as Chromium shows them."""

import math
import re
import time
import wave
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from tests.report.made import HOSTILE, make_run
from tests.report.test_browser import card, expect, hover, plotted
from trackhub.cli.main import main
from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import LabelChange, change_labels
from trackhub.journal.records import (
    Audio,
    Axis,
    End,
    Failure,
    Image,
    Provenance,
    Scalars,
    Summary,
    SystemMetrics,
    Table,
    Text,
    Video,
)
from trackhub.report.axes import positions_on
from trackhub.report.media import AUDIO_ROOM
from trackhub.report.page import write_report
from trackhub.runs import Series


def blob(writer, name, content):
    return writer.add_blob(name, lambda path: path.write_bytes(content))


def sound(writer, seconds):
    def write(path):
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(16_000 * seconds))

    return writer.add_blob("audio.wav", write)


def film(writer, name):
    """Two seconds of 64 by 48 pixels, in the one format that every build of Chromium plays."""
    av = pytest.importorskip("av")

    def write(path):
        with av.open(str(path), "w", format="webm") as file:
            stream = file.add_stream("libvpx", rate=10, width=64, height=48)
            for shade in range(20):
                file.mux(stream.encode(av.VideoFrame.from_image(PIL.Image.new("L", (64, 48), shade).convert("RGB"))))
            file.mux(stream.encode())

    return writer.add_blob(name, write)


def label(page, title):
    return card(page, title).locator(".axis-label")


def test_tables_and_captions_are_text(show):
    def records(writer):
        paths = [blob(writer, "t.csv", b"") for _ in range(3)]
        picture = writer.add_blob("i.png", PIL.Image.new("RGB", (4, 4)).save)
        return [
            Table(0, "cells", 1, paths[0], [HOSTILE, "n"], [[HOSTILE, 2**60 + 1], [None, 0], [True, 0.1]]),
            Table(0, "large", 1, paths[1], list(map(str, range(60))), [[0] * 60] * 300),
            Table(0, "wordy", 1, paths[2], ["text"], [["x" * 5000]] * 300),
            Image(0, "picture", 1, picture, 4, 4, HOSTILE),
        ]

    page = show(write_report(make_run("run", more=records), "report.html"))
    expect(card(page, "cells").locator("th")).to_have_text([HOSTILE, "n"])
    expect(card(page, "cells").locator("td")).to_have_text([HOSTILE, "1152921504606846977", "", "0", "True", "0.1"])
    expect(card(page, "large")).to_contain_text("The first 200 of 300 rows.The first 50 of 60 columns.")
    expect(card(page, "wordy")).to_contain_text("The first 50 of 300 rows.")
    expect(card(page, "picture").locator(".caption")).to_have_text(HOSTILE)
    assert page.locator("a, img[src=x]").count() == 0


def test_markdown_is_formatted_but_runs_and_loads_nothing(show):
    text = (
        f"# Title\n\n**bold** ![a <cat>](http://127.0.0.1:9/cat.png) [docs](http://127.0.0.1:9/docs)\n\n{HOSTILE}\n\n"
        "[bad](javascript:alert(1)) [file](other.html) ![x](data:image/png;base64,AA) <style>*{color:red}</style>\n\n"
        '|a|\n|-|\n|1|\n\n```"><script>alert(1)</script>\ncode\n```'
    )
    records = [Text(0, "rich", 1, text, markdown=True), Text(0, "plain", 1, "**bold**")]
    page = show(write_report(make_run("run", more=lambda _: records), "report.html"))

    shown = card(page, "rich").locator(".markdown")
    tags = shown.evaluate("shown => [...shown.querySelectorAll('*')].map((found) => found.localName)")
    assert set(tags) == {"h1", "p", "strong", "a", "table", "thead", "tbody", "tr", "th", "td", "pre", "code"}
    expect(shown.locator("a")).to_have_attribute("href", "http://127.0.0.1:9/docs")
    expect(shown).to_contain_text("[image: a <cat>]")
    expect(shown).to_contain_text("</script><img src=x onerror=alert(1)>")
    expect(card(page, "plain").locator("pre")).to_have_text("**bold**")


def test_audio_and_video_play_or_say_why_not(show):
    def records(writer):
        long = sound(writer, 100)
        return [
            *(Audio(0, "speech", step, sound(writer, step)) for step in (2, 3)),
            *(Audio(0, "long", step, long) for step in range(5)),
            Audio(0, "huge", 0, sound(writer, 200)),
            Video(0, "film", 0, film(writer, "film.WEBM")),
            Video(0, "damaged", 0, blob(writer, "video.mp4", b"?")),
            Video(0, "markup", 0, blob(writer, "video.html", HOSTILE.encode())),
        ]

    path = write_report(make_run("run", more=records), "report.html")
    assert path.stat().st_size < write_report(make_run("empty"), "empty.html").stat().st_size + AUDIO_ROOM
    page = show(path)
    player = card(page, "speech").locator("audio")
    expect(player).to_have_js_property("duration", 3)
    card(page, "speech").get_by_label("Step").fill("0")
    expect(player).to_have_js_property("duration", 2)
    player.evaluate("player => { player.currentTime = 1 }")
    card(page, "speech").get_by_title("Enlarge or shrink").click()
    assert card(page, "speech").locator("audio").evaluate("player => player.currentTime") == 1
    expect(card(page, "long")).to_contain_text("step 41 of 5 fit in this page")
    expect(card(page, "huge")).to_contain_text("audio.wav is left out: it is over 2.9 MB")
    expect(card(page, "film").locator("video")).to_have_js_property("videoWidth", 64)
    expect(card(page, "damaged")).to_contain_text("cannot play")
    expect(card(page, "markup")).to_contain_text("do not play its format")


def test_curves_against_their_own_axis(show):
    axis = [Axis(0, "validation/*", HOSTILE), Axis(0, "score", "never")]
    curves = {"training/loss": [9, 8, 7, 6], "validation/loss": [5, 4, 3, 2], "score": [1, 2]}
    make_run("a", {**curves, HOSTILE: [100, math.nan, 2**40 + 1]}, more=lambda _: axis)
    make_run("b", curves)
    page = show(write_report(["a", "b"], "report.html", views=[["training/loss", "validation/loss"]]))
    page.get_by_label("Smoothing").fill("0")

    [line] = plotted(page, "validation/loss")
    assert (line["x"], line["y"]) == ([100, 2**40 + 1], [5, 3])
    expect(label(page, "validation/loss")).to_have_text(HOSTILE)
    expect(card(page, "validation/loss")).to_contain_text(f"not drawn, for lack of {HOSTILE}: b · validation/loss")
    expect(card(page, "validation/loss")).to_contain_text(f"2 points with no {HOSTILE} left out")
    hover(page, "validation/loss")
    expect(page.locator("#tooltip th")).to_have_text(["", "value", HOSTILE, "step", "time"])
    for title in ("training/loss", "score", "training/loss + validation/loss"):
        expect(label(page, title)).to_have_text("step")
    expect(card(page, "score")).to_contain_text("no never at these steps")

    page.get_by_label("Step", exact=True).check()
    assert [line["x"] for line in plotted(page, "validation/loss")] == [[0, 1, 2, 3]] * 2
    expect(label(page, "validation/loss")).to_have_text("step")


@pytest.mark.parametrize(
    ("axis", "points", "expected"),
    [
        pytest.param([(1, 1), (2, 2), (4, 4)], [(2, 2.5), (3, 3), (4, 3.9)], [20, math.nan, 40], id="sparse"),
        pytest.param([(1, 1), (2, 2)], [(1, 50), (2, 51)], [10, 20], id="evaluated afterwards"),
        pytest.param([(n, n) for n in range(1, 21)], [(1, 10.5), (2, 20.5)], [math.nan] * 2, id="epochs"),
        pytest.param([(1, 1), (1, 5), (2, 2), (2, 6)], [(2, 2.1), (1, 4.9)], [20, 50], id="two trainings"),
        pytest.param([(1, 1), (2, 2), (1, 5)], [(2, 2), (2, 6)], [20, math.nan], id="only the first has the step"),
    ],
)
def test_a_point_gets_its_own_position_or_none(axis, points, expected):
    def series(pairs):
        steps, times = np.array(pairs, dtype=float).T
        return Series(steps.astype(np.int64), times * 10, times)

    logged = series(sorted(axis, key=lambda pair: pair[1]))
    ranks = logged.steps.argsort(kind="stable")
    by_step = Series(logged.steps[ranks], logged.values[ranks], logged.times[ranks], ranks)
    np.testing.assert_array_equal(positions_on(by_step, series(points)), expected)


def test_trainings_that_repeat_steps_stay_apart(show):
    now = time.time()

    def training(start, loss):
        points = [Scalars(now + start + step, step, {"loss": loss, "tokens": loss * step}) for step in (1, 2)]
        return [*points, Text(now + start + 3, "note", 2, f"at {loss}")]

    make_run("run", more=lambda _: [Axis(now, "loss", "tokens"), *training(0, 10), *training(10, 100)])
    page = show(write_report("run", "report.html"))
    page.get_by_label("Smoothing").fill("1")
    smoothed = plotted(page, "loss")[1]
    assert smoothed["x"] == [10, 20, None, 100, 200]
    assert smoothed["y"] == pytest.approx([10, 10, None, 100, 100])
    expect(card(page, "loss")).to_contain_text("steps go back")
    expect(card(page, "note").locator("pre")).to_have_text(["at 10", "at 100"])


def test_system_metrics_count_time_and_rank_nothing(show):
    def readings(writer):
        return [SystemMetrics(writer.start.time + age, age, {"system/disk_error": age}) for age in (60, 600)]

    make_run("run", {"zeta": [1, 2]}, more=readings)
    page = show(write_report("run", "report.html"))
    expect(page.locator("h2")).to_have_text(["Curves", "System"])
    assert plotted(page, "system/disk_error")[0]["x"] == pytest.approx([1, 10], abs=0.1)
    assert plotted(page, "system/disk_error", "layout.xaxis.ticksuffix") == " min"
    expect(label(page, "system/disk_error")).to_have_text("time since the run started")
    expect(page.locator("#runs th")).to_have_text(["Run", "Status", "Last step", "Duration", "Started"])
    expect(page.locator("#runs td").nth(2)).to_have_text("1")


def test_what_a_run_is_and_how_it_ended(show):
    git = {"commit": "0123abc", "dirty": True}
    records = [
        Provenance(0, {"git": git, "command": "unshown-command"}, {"diff": "unshown-diff", "host": "unshown-host"}),
        Summary(0, {HOSTILE: 0.5, "gap": -math.inf}),
        Failure(0, "ValueError", HOSTILE, "unshown-traceback"),
        End(time.time(), "failed", guessed=True),
    ]
    make_run("run", more=lambda _: records, status="killed")
    change_labels(RunFolder("run"), LabelChange(project="vision", group=HOSTILE, add_tags=["a", "b"], notes=HOSTILE))
    page = show(write_report("run", "report.html"))

    expect(page.locator("#runs")).to_contain_text("faileda guess")
    facts = ["vision", HOSTILE, "a, b", HOSTILE, "0123abc, with uncommitted changes", f"ValueError: {HOSTILE}"]
    expect(page.locator(".facts dd")).to_have_text(facts)
    expect(page.locator(".summary div")).to_have_text([f"{HOSTILE}0.5", "gap-inf"])
    assert "unshown" not in Path("report.html").read_text()
    assert page.locator("a, img").count() == 0
    assert main(["report", "run", "--include-private"]) == 0
    assert re.findall(r"unshown-(\w+)", Path("report.html").read_text()) == ["command", "host", "traceback"]
