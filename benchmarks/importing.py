"""Importing event files, beside TensorBoard's own reader merely reading them."""

import sys
from pathlib import Path
from statistics import median

from benchmarks.scale import measured
from benchmarks.workloads import SCALARS

POINTS = 1_000_000


def importing():
    from benchmarks.harness import measure, options, scratch, show

    small, large = scratch(), scratch()
    measure("importing.write_events", folder=small, points=POINTS)
    sides = ("importing.import_events", "importing.accumulate")
    rounds = [[measure(side, folder=small, points=POINTS) for side in sides] for _ in range(options.rounds)]
    ours, theirs = (median(pair[index]["seconds"] for pair in rounds) for index in (0, 1))
    ratios = [theirs["seconds"] / ours["seconds"] for ours, theirs in rounds]
    show(
        "Importing a million points, over EventAccumulator",
        ratios,
        "x",
        least=4,
        note=f"{ours:.2f} against {theirs:.1f} s",
    )
    measure("importing.write_events", folder=large, points=10 * POINTS)
    high = measure("importing.import_events", folder=large, points=10 * POINTS)
    for figure, most in [("seconds", 13), ("megabytes", 1.5)]:
        low = median(pair[0][figure] for pair in rounds)
        note = f"{low:.3g} to {high[figure]:.3g}"
        show(f"Importing 1 to 10 million points: {figure}", [high[figure] / low], "x", most=most, note=note)


def write_events(folder, points):
    """One point for each event, as torch writes them."""
    from tensorboard.compat.proto.event_pb2 import Event

    from trackhub.support.framing.tensorboard import framed

    with Path(folder, "events.out.tfevents.1700000000.host").open("wb") as file:
        file.write(framed([Event(wall_time=1.7e9, file_version="brain.Event:2").SerializeToString()]))
        events = [Event(summary={"value": [{"tag": tag, "simple_value": 0}]}) for tag in SCALARS]
        for step in range(points // len(SCALARS)):
            for index, event in enumerate(events):
                event.wall_time, event.step = 1.7e9 + step / 10 + index / 1e4, step
                event.summary.value[0].simple_value = index / (step + 1)
            file.write(framed(event.SerializeToString() for event in events))
    return {}


def import_events(folder, points):
    import tensorboard.compat.proto.event_pb2  # noqa: F401 - neither side's imports are timed.

    from trackhub import import_runs, read_run

    results = []
    figures = measured(lambda: results.extend(import_runs(folder, source="tensorboard")))
    if sum(map(len, read_run(results[0].path).scalars.values())) != points:
        sys.exit(f"the import holds too few points: {results}")
    return figures


def accumulate(folder, points):
    from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator

    events = EventAccumulator(folder, size_guidance=STORE_EVERYTHING_SIZE_GUIDANCE)
    figures = measured(events.Reload)
    if sum(len(events.Scalars(tag)) for tag in SCALARS) != points:
        sys.exit("EventAccumulator holds too few points")
    return figures
