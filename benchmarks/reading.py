"""Writing and reading runs, beside the code of the last release. Each side runs in a fresh process."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path
from statistics import median

from benchmarks.harness import options, scratch, show
from tests.quiet import GUARD

RELEASE = "adad713"
ROOT = Path(__file__).parent.parent
LOSS = "validation/loss"


class Side:
    """One version of the code, and a folder for the runs that it writes."""

    def __init__(self, code):
        self.code, self.folder = code, scratch()
        self.environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(code), str(GUARD)])}

    def __call__(self, function, *arguments, expected=None):
        order = json.dumps([f"tiny/{uuid.uuid4().hex}", function, arguments])
        command = [sys.executable, ROOT / "benchmarks/reading_sides.py", order]
        done = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        if done.returncode or expected not in (None, json.loads(done.stdout)["result"]):
            sys.exit(f"{function}{arguments} failed: {done.stdout}{done.stderr[-3000:]}")
        return json.loads(done.stdout)

    def first_reading(self, run, *arguments, expected):
        self.forget_readings(run)
        return self("read", run, *arguments, expected=expected)

    def forget_readings(self, runs):
        """What readers have cached is deleted, and what the writer has left stays."""
        for path in self.folder.glob(f"{runs}/.trackhub-cache/*"):
            if self.code != ROOT or path.name == "old-segments":
                path.unlink()


def release_code():
    folder = scratch()
    archive = subprocess.run(["git", "archive", RELEASE, "trackhub"], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def versus(label, sides, measure, field="seconds", **target):
    pairs = [[measure(side)[field] for side in sides] for _ in range(options.rounds)]
    ours, theirs = map(median, zip(*pairs, strict=True))
    show(label, [theirs / ours for ours, theirs in pairs], "x", note=f"{ours:.3g} against {theirs:.3g} s", **target)


def long_run(sides, keys, steps, dtype, **size_target):
    run, points = f"keys-{keys}", keys * steps
    ours, theirs = (side("write", run, keys, steps, dtype)["result"] for side in sides)
    label = f"{points:,} {dtype} points on {keys:,} keys"
    show(label, [ours], " bytes each", note=f"against {theirs:.1f}", **size_target)
    versus("  read_run, the first time", sides, lambda side: side.first_reading(run, expected=points), least=3)
    versus("  again", sides, lambda side: side("read", run, expected=points))
    versus("  one key, again", sides, lambda side: side("read", run, LOSS, expected=steps))


def old_run(sides, points):
    """The run that the release has written, as both sides read it."""
    ours, theirs = sides
    shutil.copytree(theirs.folder / "keys-10", ours.folder / "old", copy_function=os.link)
    runs = {ours: "old", theirs: "keys-10"}
    versus(
        "The same run in format 2, the first time", sides, lambda side: side.first_reading(runs[side], expected=points)
    )
    versus("  again", sides, lambda side: side("read", runs[side], expected=points))


def first_compare(sides, points):
    for side in sides:
        side("write", "huge", 100, points // 100)
    ours, theirs = (side("command", "compare", "huge", expected=0) for side in sides)
    note = f"against {theirs['megabytes']:,.0f} MB; {ours['seconds']:.2g} against {theirs['seconds']:.2g} s"
    show(f"The first compare on {points:,} points", [ours["megabytes"]], " MB", most=300, note=note)
    for side in sides:
        shutil.rmtree(side.folder / "huge")


def growth(label, sides, small, large, **target):
    """`small` and `large` measure a side, on a run and on one with ten times as much of something."""
    times = [
        [median(size(side)["seconds"] for _ in range(options.rounds)) for size in (small, large)] for side in sides
    ]
    note = "; the release ".join(f"{low:.2g} to {high:.2g} s" for low, high in times)
    show(label, [times[0][1] / times[0][0]], "x", note=note, **target)


def growth_with_media(sides, count):
    for side in sides:
        side("write_media", "few", count // 10)
        side("write_media", "many", count)
    few, many = (lambda side, run=run: side("read", run, LOSS, expected=100_000) for run in ("few", "many"))
    growth(f"One curve, from {count // 10:,} to {count:,} images and tables", sides, few, many, most=1.5)


def growth_with_attempts(sides, count):
    for side in sides:
        side("resume", "short", 0, count // 10)
        side("resume", "long", 0, count)
    short, long = (lambda side, run=run: side("read", run) for run in ("short", "long"))
    growth(f"read_run, from {count // 10:,} to {count:,} attempts", sides, short, long, most=10)
    short, long = (lambda side, one=one: side("resume", *one, 1) for one in (("short", count // 10), ("long", count)))
    growth("  one more attempt", sides, short, long, most=10)


def reading():
    """`READING_SIZE=0.1` scales the runs down, for a quick look."""
    size = float(os.environ.get("READING_SIZE", 1))
    sides = Side(ROOT), Side(release_code())
    for keys in (1, 10):
        call = lambda side, keys=keys: side("log_call", uuid.uuid4().hex, keys)  # noqa: E731
        versus(f"A call of log_metrics with {keys} value(s)", sides, call, "result")
    long_run(sides, 3000, int(3000 * size), "float32", most=12)
    long_run(sides, 10, int(10**6 * size), "float64")
    old_run(sides, int(10**7 * size))
    first_compare(sides, int(10**8 * size))
    growth_with_media(sides, int(10_000 * size))
    growth_with_attempts(sides, int(1000 * size))
