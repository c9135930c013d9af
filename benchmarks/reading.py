"""Reading runs again, beside the code of the first release. Each side runs in a fresh process."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
import uuid
from pathlib import Path

from benchmarks.harness import options, scratch, show

RELEASE = "7455c72"
ROOT = Path(__file__).parent.parent
KEYS = ["validation/loss", *(f"value_{index}" for index in range(9))]
NEW_STEPS = 100

# Imports are made before the clock starts, by a call on a tiny run. `getrusage` would count the parent's memory.
PROGRAM = """
import contextlib, io, json, re, sys, time, trackhub
from trackhub.cli.main import main
def call(path):
    with contextlib.redirect_stdout(io.StringIO()):
        return {call}
call(sys.argv[1])
started = time.perf_counter()
result = call(sys.argv[2])
seconds = time.perf_counter() - started
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps(dict(seconds=seconds, megabytes=peak / 1000, result=result)))
"""
READ = "sum(map(len, trackhub.read_run(path).scalars.values()))"
READ_ONE_KEY = "sum(map(len, trackhub.read_run(path, keys='value_0').scalars.values()))"
COMPARE = "main(['compare', path])"
LS = "main(['ls', path])"


def lines(steps):
    for step in steps:
        values = ",".join(f'"{key}":{(index + 1) / (step + 7)}' for index, key in enumerate(KEYS))
        yield f'{{"kind":"scalars","time":{1.7e9 + step / 8},"step":{step},"values":{{{values}}}}}\n'


def write_runs(count, points, ended=True):
    """Return a folder of runs in format 1, which both sides read. Their journals are links to one file."""
    folder = scratch()
    with (folder / "journal.jsonl").open("w") as file:
        file.write('{"kind":"start","time":1.7e9}\n')
        file.writelines(lines(range(points // len(KEYS))))
        file.write('{"kind":"end","time":1.8e9,"status":"finished"}\n' * ended)
    for index in range(count):
        run = folder / f"run-{index}"
        (run / "journal").mkdir(parents=True)
        os.link(folder / "journal.jsonl", run / "journal" / "0001.jsonl")
        manifest = {"format": 1, "id": uuid.uuid4().hex, "name": run.name, "created": 1.7e9, "backends": []}
        (run / "run.json").write_text(json.dumps(manifest))
    return folder


def release_code():
    folder = scratch()
    archive = subprocess.run(["git", "archive", RELEASE, "trackhub"], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def following(points):
    """Return the seconds that it takes to take in `NEW_STEPS` more steps of a run, at best."""
    from trackhub.journal.folder import RunFolder
    from trackhub.runs.loading import RunReader
    from trackhub.runs.overview import OverviewReader

    folder = RunFolder(write_runs(1, points, ended=False) / "run-0")
    readers = RunReader(folder).catch_up, OverviewReader(folder).read
    times = []
    for first in range(points, points + 100 * NEW_STEPS, NEW_STEPS):
        with folder.segment(1).open("a") as file:
            file.writelines(lines(range(first, first + NEW_STEPS)))
        started = time.perf_counter()
        for read in readers:
            read()
        times.append(time.perf_counter() - started)
    return min(times)


def reading(size=None):
    """`size` scales the numbers of points and of runs; `READING_SIZE=0.1` sets it for a quick look."""
    size = size or float(os.environ.get("READING_SIZE", 1))
    points, count = int(10**7 * size), int(1000 * size)
    release, tiny = release_code(), write_runs(1, 100) / "run-0"
    long, many, short = write_runs(1, points) / "run-0", write_runs(count, 10**5), write_runs(count, 10**3)
    time.sleep(2)  # A journal that changed a moment ago is checked byte by byte.

    def measure(code, call, path, expected=0):
        command = [sys.executable, "-c", PROGRAM.format(call=call), tiny, path]
        printed = subprocess.run(command, cwd=code, stdout=subprocess.PIPE, check=True).stdout
        figures = json.loads(printed)
        if figures["result"] != expected:
            sys.exit(f"{call} gave {figures['result']}, not {expected}")
        return figures

    def versus(label, theirs, ours, **target):
        note = f"{ours[0]['seconds']:.3g} against {theirs['seconds']:.3g} s"
        show(label, [theirs["seconds"] / one["seconds"] for one in ours], "x", note=note, **target)

    def rounds(*arguments):
        return [measure(ROOT, *arguments) for _ in range(options.rounds)]

    theirs = measure(release, READ, long, points)
    versus(f"Reading {points:,} points, the first time", theirs, [measure(ROOT, READ, long, points)])
    versus("  again", theirs, rounds(READ, long, points), least=5)
    versus("  one key of ten", theirs, rounds(READ_ONE_KEY, long, points // 10), least=5)
    for folder, each in (many, "100,000"), (short, "1,000"):
        versus(f"ls on {count:,} runs of {each} points", measure(release, LS, folder), rounds(LS, folder), least=1)
    theirs, first = measure(release, COMPARE, many), measure(ROOT, COMPARE, many)
    versus(f"compare on {count:,} runs of 100,000 points, the first time", theirs, [first])
    versus("  again", theirs, rounds(COMPARE, many), least=10)
    least = measure(ROOT, COMPARE, short)["megabytes"]
    note = f"{least:.0f} to {first['megabytes']:.0f} MB; the release takes {theirs['megabytes']:.0f} MB"
    show("  memory, from 1,000 to 100,000 points a run", [first["megabytes"] / least], "x", most=1.5, note=note)
    shutil.rmtree(many)
    low, high = following(points // 100), following(points)
    note = f"{low * 1e3:.2g} to {high * 1e3:.2g} ms for {NEW_STEPS} new steps"
    show("Following a run that is 100 times as long", [high / low], "x", most=1.5, note=note)
