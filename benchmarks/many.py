"""Thousands of runs and thousands of keys, beside the code of the last release. `READING_SIZE=0.1` scales them down."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.harness import show
from benchmarks.reading import ROOT, Side, release_code, versus
from tests.report.chromium import chromium

SIZE = float(os.environ.get("READING_SIZE", 1))
PATIENCE_MILLISECONDS = 3_600_000
# Each of the first three panels has a line of each of the three runs.
OUR_CHARTS = """() => [...document.querySelectorAll("#panels .card")].slice(0, 3).filter((card) =>
    new Set(card.querySelector(".plot").data?.map(({ line }) => line?.color).filter(Boolean)).size >= 3).length == 3"""
# TensorBoard draws what it has loaded so far, and any line of any run counts.
THEIR_CHART = "scalar-card line-chart:not(.ng-hide)"


def many_runs():
    sides, runs = (Side(ROOT), Side(release_code())), int(10_000 * SIZE)
    for side in sides:
        side("write_sweep", "sweep", runs)
    read_many_runs(sides, runs)


def read_many_runs(sides, runs):
    def listing(side):
        return side("command", "ls", "sweep", expected=0)

    for side in sides:
        listing(side)  # This fills the release's caches, and the file system's.
    versus(f"ls on {runs:,} runs, in CPU time", sides, listing, "cpu", least=3)
    for command in ("watch", "serve"):
        idle = lambda side, command=command: side("idle_looks", command, "sweep")  # noqa: E731
        versus(f"  an idle look of {command}", sides, idle, "result", least=10)
    ours, theirs = (side("command", "report", "sweep", expected=0) for side in sides)
    size = (sides[0].folder / "report.html").stat().st_size / 1e6
    note = f"against {theirs['cpu']:.3g} s; {ours['megabytes']:.0f} MB of memory, and a file of {size:.1f} MB"
    show("  report", [ours["cpu"]], " s", note=note)


def many_keys():
    sides, keys = (Side(ROOT), Side(release_code())), int(10_000 * SIZE)
    for side in sides:
        write_three(side, "wide", keys)
    serve_many_keys(sides, keys)
    write_three(sides[0], "narrow", keys // 10, "tensorboard")
    beside_tensorboard(sides[0], keys // 10)


def write_three(side, folder, keys, tracker=None):
    side("write", f"{folder}/0", keys, 10_000, "float32")
    if tracker:
        side("command", "sync", f"{folder}/0", "--to", tracker, expected=0)
    for number in (1, 2):
        side("copy_run", f"{folder}/0", f"{folder}/{number}")


def serve_many_keys(sides, keys):
    for side in sides:
        side.forget_readings("wide/*")
    for label, least in (f"First charts of 3 runs of {keys:,} keys", {"least": 5}), ("  from a second serve", {}):
        ours, theirs = (first_charts(side, "wide") for side in sides)
        note = "; ".join(f"{ours[part]:.3g} against {theirs[part]:.3g} s{words}" for part, words in TIMES.items())
        show(label, [theirs["seconds"] / ours["seconds"]], "x", note=note, **least)
        show("  the server's memory", [ours["megabytes"]], " MB", most=1000, note=f"against {theirs['megabytes']:,.0f}")


TIMES = {"seconds": "", "cpu": " of the server's CPU"}


def beside_tensorboard(side, keys):
    ours, theirs = first_charts(side, "narrow"), tensorboards_first_chart(side, "narrow")
    note = f"{ours['megabytes']:.0f} MB; TensorBoard {theirs['seconds']:.3g} s and {theirs['megabytes']:.0f} MB"
    show(f"First charts of 3 runs of {keys:,} keys", [ours["seconds"]], " s", note=note)


def first_charts(side, folder):
    with timed_server(side, "trackhub", "serve", folder, "--port", "0") as (server, page, result):
        page.goto(server.stdout.readline().strip())
        page.wait_for_function(OUR_CHARTS, polling=100)
    return result


def tensorboards_first_chart(side, folder):
    from playwright.sync_api import Error

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    flags = ["--logdir", folder, "--host", "127.0.0.1", "--port", port]
    with timed_server(side, "tensorboard.main", *flags) as (server, page, result):
        while server.poll() is None and not page.locator(THEIR_CHART).count():
            time.sleep(0.2)
            with suppress(Error):  # Its page does not look again for the first data.
                if page.request.get(f"http://127.0.0.1:{port}/data/plugin/timeseries/tags").json()["scalars"][
                    "runTagInfo"
                ]:
                    page.goto(f"http://127.0.0.1:{port}/#timeseries")
                    page.locator(THEIR_CHART).first.wait_for()
    return result


@contextmanager
def timed_server(side, *words):
    """Gives a server, a page of a browser that was open before it, and later what the server had used by the end."""
    result = {}
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1300, "height": 900})
        page.set_default_timeout(PATIENCE_MILLISECONDS)
        started = time.perf_counter()
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with psutil.Popen([sys.executable, "-m", *words], cwd=side.folder, env=side.environment, **output) as server:
            try:
                yield server, page, result
                result["seconds"] = time.perf_counter() - started
                family = [server, *server.children(recursive=True)]
                result["cpu"] = sum(sum(process.cpu_times()[:2]) for process in family)
                result["megabytes"] = sum(map(peak_megabytes, family))
            finally:
                for process in (*server.children(recursive=True), server):
                    process.kill()


def peak_megabytes(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1000
