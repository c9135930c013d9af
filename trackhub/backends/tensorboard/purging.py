"""Making TensorBoard's readers drop the points that a resume has superseded, and no others.

The default server always lets a point replace its tag's points from that step on. In a file of version 1, the Python
readers do so only for an event whose step is below the one before it, which empty events can steer. The usual way, a
START event, would also drop the points of tags on other axes.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trackhub.journal.folder import RunFolder
from trackhub.journal.lineage import Lineage
from trackhub.journal.reader import Chunk, Position, read_chunks
from trackhub.journal.records import Restart, Resume, Rewind, Scalars, Start
from trackhub.journal.rows import Rows
from trackhub.runs.batches import batches_of
from trackhub.runs.overview_reader import OverviewReader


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
    """How to take the curves back to a resume. No event drops points without adding one."""

    tails: list[list[Scalars]]
    """For each curve that needs it, the points to write again. The first replaces all from its step on."""
    emptied: list[str]
    """The curves with no point left, which their next point must replace."""


def repair_after(resume: Resume, run_path: Path) -> Repair:
    """Work out from the run folder what a resume changes in the curves, on whichever axis they are."""
    reader = OverviewReader(RunFolder(run_path))
    run = reader.read()
    before, after = None, run.lineage()
    if resume in run.resumes:
        count = run.resumes.index(resume)
        before, after = (Lineage(run.resumes[:end], after.adding) for end in (count, count + 1))
    repair = Repair([], [])
    if before is not None and before.ancestry == after.ancestry:
        return repair
    parts, was_shown, is_kept = [Rows.of([])], [np.ones(0, bool)], [np.ones(0, bool)]
    for batch in batches_of(_chunks_before(resume, reader.folder)):
        rows = batch.rows
        parts.append(rows)
        was_shown.append(before.keeps(batch.attempt, rows.seq, rows.step) if before else np.ones(len(rows.seq), bool))
        is_kept.append(after.keeps(batch.attempt, rows.seq, rows.step))
    rows, kept_rows = Rows.joined(parts), np.concatenate(is_kept)
    changed_rows = kept_rows != np.concatenate(was_shown)
    points = rows.points()
    for key, span in points.by_key():
        where = points.rows[span]
        steps, kept, changed = rows.step[where], kept_rows[where], changed_rows[where]
        if not kept.any():
            repair.emptied.append(key)
        elif changed.any():
            # The tail begins with a point that stays, since only a point can replace others.
            earlier = steps[kept & (steps <= steps[changed].min())]
            again = kept & (steps >= earlier.max() if len(earlier) else True)
            columns = (column[again].tolist() for column in (rows.time[where], steps, points.values[span]))
            repair.tails.append([Scalars(time, step, {key: value}) for time, step, value in zip(*columns, strict=True)])
    return repair


def _chunks_before(resume: Resume, folder: RunFolder) -> Iterator[Chunk]:
    for chunk in read_chunks(folder, Position()):
        for index, line in enumerate(chunk.lines):
            if isinstance(line, Resume | Start | Rewind | Restart) and resume in (line, *line._fallback()):
                del chunk.lines[index:]
                yield chunk
                return
        yield chunk
