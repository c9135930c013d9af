"""`make bench`: each case beside its peer, in alternating fresh processes. Exits with 1 if a target is missed."""

import argparse
import math
import os
import signal
import subprocess
import sys
import time
from statistics import median

from tests.quiet import stay_on_loopback

stay_on_loopback()

from benchmarks.buckets import buckets  # noqa: E402
from benchmarks.drop_ins import drop_ins  # noqa: E402
from benchmarks.harness import cleanup, measure, missed, options, scratch, show, url_of, versus  # noqa: E402
from benchmarks.importing import importing  # noqa: E402
from benchmarks.many import many_keys, many_runs  # noqa: E402
from benchmarks.reading import reading  # noqa: E402
from benchmarks.trackio_log import trackio  # noqa: E402
from benchmarks.unchanged import unchanged  # noqa: E402
from tests.servers import mlflow_server  # noqa: E402


def added(label, rounds, most=math.inf):
    samples = [sample for results in rounds for sample in results]
    step, working, waiting = (median(sample[part] for sample in samples) for part in ("bare", "working", "waiting"))
    note = f"{working * 1e6:,.0f} µs working and {waiting * 1e6:,.0f} waiting, on a step of {step * 1e6:,.0f} µs"
    percents = [100 * (sample["working"] + sample["waiting"]) / sample["bare"] for sample in samples]
    show(label, percents, "%", most=most, note=note)


def engine():
    versus("Engine alone, empty step", "engine", (2_000_000, 200_000), {"loop": 5})


def trackers():
    for label, name, step, steps, targets in [
        ("TensorBoard, empty step", "tensorboard", "empty", (50_000, 2000), {"loop": 100, "total": 50}),
        ("MLflow server, MLP step", "mlflow", "mlp", (3000, 300), {"loop": 10, "total": 4}),
        ("W&B offline, empty step", "wandb", "empty", (10_000, 10_000), {"loop": 20, "total": 0.8}),
        ("ClearML offline, empty step", "clearml", "empty", (1000, 1000), {"total": 1}),
        ("Neptune offline, empty step", "neptune", "empty", (2000, 2000), {"total": 1}),
        ("Visdom server, empty step", "visdom", "empty", (2000, 50), {"total": 20}),
        ("Polyaxon offline, empty step", "polyaxon", "empty", (2000, 2000), {"total": 1}),
    ]:
        if name in TRACKERS or not TRACKERS:
            versus(label, "tracker", steps, targets, name=name, url=url_of(name), step=step)


def engines():
    url = url_of("mlflow")
    on_ignite = {"name": "mlflow", "url": url, "step": "mlp", "engine_of": "ignite"}
    versus("ignite's engine to the MLflow server", "tracker", (3000, 300), {"loop": 5}, **on_ignite)
    steps, peer = (1500, 300), "lightning"
    versus("Lightning to the MLflow server", peer, steps, {"loop": 5}, peer=peer, url=url, values=1)
    # Ten `self.log` calls take Lightning longer than the step itself, which bounds what any logger can gain.
    versus("The same with 10 values", peer, steps, {"loop": -math.inf}, peer=peer, url=url, values=10)
    alone = [measure(peer, side="no logger", steps=1500, url=url, values=10)["loop"] * 1e3 for _ in range(ROUNDS)]
    show("Lightning with 10 values and no logger", alone, " ms")


def images():
    for form in ("floats", "bytes"):
        versus(f"A 512x512 image of {form}", "image", (30, 30), {"loop": 5}, peer="SummaryWriter", form=form)


def loop():
    sides, arguments = {"trackhub": 10, "ignite": math.inf}, {"samples": 4, "device": DEVICE}
    rounds = [[measure("overhead.full_loop", side=side, **arguments) for side in sides] for _ in range(ROUNDS)]
    for (side, most), results in zip(sides.items(), zip(*rounds, strict=True), strict=True):
        added(f"Full loop on {DEVICE} over a bare loop: {side}", results, most if DEVICE == "cpu" else math.inf)


def overhead():
    def rounds(count=ROUNDS, samples=6, **arguments):
        return [measure("overhead.logging", samples=samples, **arguments) for _ in range(count)]

    added("No logger, as a check of the method", rounds(backends=[]))
    # This figure lies within the noise of its target, so it gets more samples, from more processes.
    added("Logging adds: TensorBoard", rounds(4 * ROUNDS, samples=4, backends=["tensorboard"]), 3)
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[1:])
    with mlflow_server(scratch()) as server:
        os.sched_setaffinity(0, cores)
        results = rounds(backends=["tensorboard", "mlflow", "wandb"], delivery="process", url=server.url)
    added("Logging adds: TensorBoard, MLflow and W&B by process", results, 5)


def paths():
    """Whether the set-up's own path for plain floats is worth having beside `log_metrics`."""
    pairs = [[measure("overhead.empty_steps", one_path=one) for one in (False, True)] for _ in range(5 * ROUNDS)]
    for label, times in zip(("its own path", "log_metrics alone"), zip(*pairs, strict=True), strict=True):
        show(f"An empty step, by {label}", [seconds * 1e6 for seconds in times], " µs")
    arguments = {"samples": 5, "backends": ["tensorboard"]}
    rounds = [[measure("overhead.logging", one_path=one, **arguments) for one in (False, True)] for _ in range(ROUNDS)]
    for label, results in zip(("its own path", "log_metrics alone"), zip(*rounds, strict=True), strict=True):
        added(f"Logging adds, by {label}", results)


def life_of_a_run(steps, keys):
    run, page = scratch() / "run", scratch() / "report.html"
    return {
        "write": measure("scale.write", run_dir=run, steps=steps, keys=keys),
        "sync": measure("scale.command", words=["sync", run, "--to", "tensorboard"]),
        "read": measure("scale.read", run_dir=run, points=steps * keys),
        "export": measure("scale.command", words=["export", run, "--output", page.with_suffix(".parquet")]),
        "report": measure("scale.command", words=["report", run, "--output", page], output=page),
    }


def scale():
    small, large, wide = life_of_a_run(100_000, 10), life_of_a_run(1_000_000, 10), life_of_a_run(100, 10_000)
    for stage, figure, most in [
        *[(stage, "seconds", 13) for stage in ("write", "sync", "read")],
        *[(stage, "megabytes", 1.5) for stage in ("write", "sync", "export")],
    ]:
        low, high = small[stage][figure], large[stage][figure]
        show(
            f"1 to 10 million points: {stage}, {figure}", [high / low], "x", most=most, note=f"{low:.3g} to {high:.3g}"
        )
    show("10 million points: read", [large["read"]["seconds"]], " s", most=10)
    show("10 million points: report", [large["report"]["seconds"]], " s", most=20)
    show("10 million points: the report's size", [large["report"]["file megabytes"]], " MB", most=10)
    for stage, result in wide.items():
        show(f"10,000 keys of 100 steps: {stage}", [result["seconds"]], " s")
    low, high = (measure("scale.write", run_dir="run", steps=steps, keys=10, outage=True) for steps in (10**5, 10**6))
    note = f"{low['megabytes']:.3g} to {high['megabytes']:.3g} MB"
    show(
        "Outage of 100,000 to a million steps: memory", [high["megabytes"] / low["megabytes"]], "x", most=1.5, note=note
    )


def startup():
    def milliseconds(*arguments):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return (time.perf_counter() - started) * 1000

    imports = [milliseconds("-c", "import trackhub") - milliseconds("-c", "pass") for _ in range(5 * ROUNDS)]
    show("import trackhub", imports, " ms", most=50)
    show("trackhub --help", [milliseconds("-m", "trackhub", "--help") for _ in range(5 * ROUNDS)], " ms", most=300)


def opening():
    measure("opening.make_repository", folder=(repository := scratch()), files=10_000)
    rounds = [
        [measure("opening.open_loggers", repository=repository, provenance=choice) for choice in (True, False)]
        for _ in range(5 * ROUNDS)
    ]
    for part in ("first", "later"):
        on, off = (median(pair[index][part] for pair in rounds) for index in (0, 1))
        ratios = [on[part] / off[part] for on, off in rounds]
        note = f"{on * 1e3:.1f} against {off * 1e3:.1f} ms"
        show(f"Opening with provenance over without: a {part} logger", ratios, "x", most=1.5, note=note)


def console():
    for label, buffering in (("a file", -1), ("a terminal's buffering", 1)):
        rounds = [measure("console.prints", buffering=buffering) for _ in range(ROUNDS)]
        pairs = [pair for pairs in rounds for pair in pairs]
        off, on = (median(pair[side] for pair in pairs) * 1e6 for side in (0, 1))
        note = f"{on:.2f} against {off:.2f} µs"
        show(f"The console adds to a print: {label}", [(on - off) * 1e6 for off, on in pairs], " µs", most=5, note=note)


def saves():
    rounds = [[measure("saves.save", background=choice) for choice in (False, True)] for _ in range(ROUNDS)]
    blocking, background = (median(pair[index]["held"] for pair in rounds) for index in (0, 1))
    note = f"{background:.2f} against {blocking:.2f} s, for {rounds[0][0]['megabytes']:.0f} MB"
    ratios = [blocking["held"] / background["held"] for blocking, background in rounds]
    show("Training is held: a blocking save over a background one", ratios, "x", least=5, note=note)
    show("  a process's first save", [blocking["first"] / background["first"] for blocking, background in rounds], "x")
    # One copy, and a fifth of one for the allocator and the check for NaN.
    show("A background save's peak memory, in copies", [pair[1]["copies"] for pair in rounds], "", most=1.2)


GROUPS = {
    group.__name__: group
    for group in (
        engine,
        trackers,
        trackio,
        drop_ins,
        unchanged,
        engines,
        images,
        loop,
        overhead,
        paths,
        scale,
        reading,
        many_runs,
        many_keys,
        buckets,
        importing,
        startup,
        opening,
        console,
        saves,
    )
}
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS, help="the groups of cases to run")
parser.add_argument("--trackers", nargs="+", default=[], help="within the group of trackers, only these")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--device", default="cpu", help="where the full loop trains, such as cuda")
parser.parse_args(namespace=options)
ROUNDS, DEVICE, TRACKERS = options.rounds, options.device, options.trackers
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the servers are stopped.
with cleanup:
    for name in options.only:
        GROUPS[name]()
sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
