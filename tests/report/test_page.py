"""What goes into the page, and how it is written."""

import json
import math
import os
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.report.made import Writer, make_run
from trackhub.analysis.output import replace_file
from trackhub.cli.main import main
from trackhub.journal.records import Image, Scalars, Text
from trackhub.report.curves import curve_of, pack_to_fit
from trackhub.report.media import IMAGE_ROOM
from trackhub.report.page import write_report
from trackhub.report.thinning import MIN_POINTS, means_between, thin
from trackhub.runs import Series


def content_of(*runs, **options):
    return content_in(write_report(runs, "report.html", **options))


def content_in(page):
    return json.loads(re.search(r'id="content">(.*?)</script>', page.read_text(), re.DOTALL)[1])


def test_curves_are_grouped_by_name():
    layers = [f"grads/layer{index}" for index in (10, 9, 2, 1)]
    keys = ["lr/group_0", "val_loss", "training/loss", "Acc/test", "Acc/train", "eval_epoch/f1", "train_epoch/f1"]
    make_run("run", {key: [1] for key in [*layers, *keys, "validation/top5", "value"]})
    assert content_of("run", views=[["value", "val_loss"]])["panels"] == [
        ["Views", "value + val_loss", ["value", "val_loss"]],
        ["Curves", "Acc", ["Acc/train", "Acc/test"]],
        ["Curves", "epoch/f1", ["train_epoch/f1", "eval_epoch/f1"]],
        ["Curves", "loss", ["training/loss", "val_loss"]],
        *(["Curves", key, [key]] for key in ["validation/top5", "lr/group_0", "value"]),
        *(["grads", key, [key]] for key in reversed(layers)),
    ]


@pytest.mark.parametrize(("step", "titles"), [(100, ["loss"]), (1, ["training/loss", "validation/loss"])])
def test_epochs_are_not_drawn_over_iterations(step, titles):
    training = [Scalars(index, index, {"training/loss": 1}) for index in range(1, 1000)]
    make_run("run", more=lambda _: [*training, Scalars(100.5, step, {"validation/loss": 1})])
    assert [title for _, title, _ in content_of("run")["panels"]] == titles


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.floats(width=32), min_size=1, max_size=200), st.integers(MIN_POINTS, 40), st.integers(1, 400))
def test_thinning_keeps_the_outline(numbers, limit, length):
    values, stretches = np.array(numbers), np.arange(len(numbers)) // length
    kept, finite = thin(values, stretches, limit), np.isfinite(values)
    assert len(kept) <= limit
    assert (kept[0], kept[-1]) == (0, len(values) - 1)
    assert (np.diff(kept) > 0).all()
    assert finite[kept].all() == finite.all()
    if finite.any():
        assert {values[finite].min(), values[finite].max()} <= set(values[kept])
    means, counts = means_between(values, stretches, kept)
    assert (counts <= length).all()
    if 4 * stretches[-1] > limit - MIN_POINTS:  # Then the ends of the stretches have no room.
        return
    assert counts.sum() == finite.sum()
    assert means @ counts == pytest.approx(math.fsum(values[finite]), abs=1e-9 * abs(values[finite]).sum())


def test_curves_that_compress_badly_still_fit():
    random = np.random.default_rng(0)
    steps, times = random.integers(1, 2**40, 5000).cumsum(), random.random(5000) * 1e9
    curves = [curve_of(0, key, Series(steps + key**9, random.normal(size=5000), times), [key]) for key in range(20)]
    assert 50_000 < len(pack_to_fit(lambda: curves, [(key, 5000) for key in range(20)], 1, 100_000)) <= 100_000


def test_media_share_their_room_and_keep_both_ends():
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200, 3), dtype=np.uint8))

    def records(writer):
        path, damaged = writer.add_blob("a.png", noise.save), writer.add_blob("b.png", lambda to: to.write_text("?"))
        images = [Image(0, key, step, path, 200, 200) for key in "ab" for step in range(100)]
        return [*images, Image(0, "c", 0, damaged, 1, 1), Text(0, "log", 0, f"start{'.' * 900_000}end")]

    content = content_of(make_run("run", more=records))
    *whole, damaged = content["images"]
    assert len(json.dumps(whole)) < IMAGE_ROOM * 1.01
    for series in whole:
        steps = [item["step"] for item in series["items"]]
        assert (steps[0], steps[-1], series["logged"]) == (0, 99, 100)
        assert 49 in steps
    assert damaged["items"] == [{"step": 0, "source": None}]
    [item] = content["texts"][0]["items"]
    assert item["clipped"]
    assert re.fullmatch(r"start\.+…\.+end", item["text"])


def test_every_key_gets_media_and_small_ones_are_all_kept():
    def records(writer):
        pixels = np.random.default_rng(0).integers(0, 256, (224, 224, 3), dtype=np.uint8)
        path = writer.add_blob("a.png", PIL.Image.fromarray(pixels).save)
        images = [Image(0, key, step, path, 224, 224) for key in "abcd" for step in range(3)]
        return [*images, *(Text(0, "log", step, "a line") for step in range(50))]

    def counts(kind):
        assert main(["report"]) == 0
        return [len(series["items"]) for series in content_in(Path("report.html"))[kind]]

    for number in range(6):
        make_run(f"runs/{number}", more=records)
    assert 0 < min(counts("images")) < 3
    assert counts("texts") == [50] * 6


def test_a_live_run():
    writer = Writer("run")
    writer.append([Scalars(1, 5, {"loss": 1})])
    with writer.folder.segment(1).open("ab") as file:
        file.write(b'{"kind":"scal')
    [run] = content_of("run")["runs"]
    writer.close()
    assert (run["status"], run["step"], run["damaged"]) == ("running", 5, 0)


def test_runs_of_one_name_are_told_apart():
    runs = [make_run("a/run"), make_run("b/run"), make_run("c", name="run"), "a/run", make_run("d")]
    assert [run["label"] for run in content_of(*runs)["runs"]] == ["a/run", "b/run", "run (c)", "d"]


def test_the_output_is_whole_or_as_it_was():
    def pieces():
        yield "new" * 10_000
        assert Path("page").read_text() == "old"
        raise OSError("the disk is full")

    replace_file("page", ["old"])
    with pytest.raises(OSError, match="full"):
        replace_file("page", pieces())
    assert (os.listdir(), Path("page").read_text()) == (["page"], "old")


@pytest.mark.parametrize(
    ("runs", "output", "views", "message"),
    [
        ([], "page.html", None, "at least one run"),
        ("elsewhere", "page.html", None, "no run folder"),
        ("run", "run", None, "plain file"),
        ("run", "run/run.json", None, "part of a run"),
        ("run", "run/journal/0001.jsonl", None, "part of a run"),
        ("run", "page.html", ["loss"], "list of keys"),
        ("run", "page.html", "loss", "views: .*not .loss."),
        ("run", "s3://bucket/page.html", None, "output must be a local path"),
        ("run", "page.html", [["loss", ""]], "list of keys"),
    ],
)
def test_mistakes_are_named(runs, output, views, message):
    make_run("run")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        write_report(runs, output, views=views)
