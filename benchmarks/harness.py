"""What every group of the benchmark uses: fresh processes, scratch folders, servers, and a line for each figure."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from statistics import median, quantiles

from tests.backends.visdom_server import visdom_server
from tests.servers import mlflow_server

options = argparse.Namespace()
"""The command's flags, once they are parsed."""
cleanup = ExitStack()
missed = []


def scratch():
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench")))


@cache
def url_of(tracker):
    servers = {"mlflow": mlflow_server, "visdom": visdom_server}
    return cleanup.enter_context(servers[tracker](scratch())).url if tracker in servers else ""


def measure(function, **arguments):
    folder = scratch()
    command = [sys.executable, "-m", "benchmarks.sides", function, json.dumps(arguments, default=str)]
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{function} {arguments} failed:\n{process.stderr[-3000:]}")
    return json.loads((folder / "result.json").read_text())


def show(label, samples, unit, *, least=-math.inf, most=math.inf, note=""):
    middle = median(samples)
    ends = quantiles(samples) if len(samples) >= 10 else samples  # The quartiles, or with few samples the range.
    spread = f" ({min(ends):.3g} to {max(ends):.3g})" if len(samples) > 1 else ""
    target = f"at least {least:g}" if least > -math.inf else f"at most {most:g}" if most < math.inf else ""
    if not least <= middle <= most:
        missed.append(label)
        target += ": MISSED"
    print(f"{label:<58}{f'{middle:.4g}{unit}{spread}':<28}{target:<22}{note}", flush=True)


def versus(label, function, steps, targets, peer="ignite", **arguments):
    """`steps` is ours and the peer's: the slower side takes fewer, and times are per step."""
    sides = list(zip(("trackhub", peer), steps, strict=True))
    rounds = [
        [measure(function, side=side, steps=count, **arguments) for side, count in sides] for _ in range(options.rounds)
    ]
    for part, least in targets.items():
        ours, theirs = (median(pair[index][part] for pair in rounds) for index in (0, 1))
        note = f"{ours * 1e6:,.1f} against {theirs * 1e6:,.1f} µs a step"
        note += f"; {10 / ours:,.0f} against {10 / theirs:,.0f} points/s" * (part == "total")
        ratios = [theirs[part] / ours[part] for ours, theirs in rounds]
        show(f"{label}, {'in the loop' if part == 'loop' else 'counting close'}", ratios, "x", least=least, note=note)
