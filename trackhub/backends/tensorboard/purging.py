"""Making TensorBoard's readers drop the points that a resume has superseded, and no others.

The default server always lets a point replace its tag's points from that step on. In a file of version 1, the Python
readers do so only for an event whose step is below the one before it, which empty events can steer. The usual way, a
START event, would also drop the points of tags on other axes.
"""

import math
from pathlib import Path
from typing import NamedTuple

from trackhub.journal.records import Rewind, Scalars
from trackhub.runs.loading import read_run


class Steering:
    """Makes the empty events that go before an event, and knows the step that the Python readers have seen last."""

    def __init__(self) -> None:
        from tensorboard.compat.proto import event_pb2

        self._event = event_pb2.Event
        self._last_step = math.inf

    def replacing(self, step: int) -> list[bytes]:
        """Return what makes the next event, which is at `step`, replace its tags' points from that step on."""
        self._last_step = math.inf  # The two readers now disagree.
        return [self._event(step=step + 1, summary={}).SerializeToString()]

    def keeping(self, step: int) -> list[bytes]:
        """Return what makes the next event, which is at `step`, replace nothing."""
        goes_back = step < self._last_step
        self._last_step = step
        if not goes_back:
            return []
        # One reader takes its step from an event without a summary, and the other from one with a summary.
        return [self._event(step=step).SerializeToString(), self._event(step=step, summary={}).SerializeToString()]


class Repair(NamedTuple):
    """How to take the curves back to a rewind. No event drops points without adding one."""

    tails: list[list[Scalars]]
    """For each curve that needs it, the points to write again. The first replaces all from its step on."""
    emptied: list[str]
    """The curves with no point left, which their next point must replace."""


def repair_after(rewind: Rewind, run_path: Path) -> Repair:
    """Work out from the run folder what the curves lost at a rewind, on whichever axis they are."""
    in_force = read_run(run_path).scalars
    repair = Repair([], [])
    for key, logged in read_run(run_path, superseded=True).scalars.items():
        written_steps = logged.steps[logged.times <= rewind.time]
        if not len(written_steps):
            continue
        curve = in_force.get(key)
        if curve is None or not (curve.times <= rewind.time).any():
            repair.emptied.append(key)
            continue
        is_earlier = curve.times <= rewind.time
        # After a baseline at an old step, the default server has lost the rest of the curve too.
        first_step = min(written_steps[-1], curve.steps[is_earlier][-1])
        if written_steps.max() > first_step:
            again = is_earlier & (curve.steps >= first_step)
            columns = (column[again].tolist() for column in (curve.times, curve.steps, curve.values))
            repair.tails.append([Scalars(time, step, {key: value}) for time, step, value in zip(*columns, strict=True)])
    return repair
