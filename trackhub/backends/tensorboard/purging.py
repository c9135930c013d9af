"""Making TensorBoard's readers drop the points that a resume has superseded, and no others.

The default server always lets a point replace its tag's points from that step on. In a file of version 1, the Python
readers do so only for an event whose step is below the one before it, which empty events can steer. The usual way, a
START event, would also drop the points of tags on other axes.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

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

    def erasing(self, tag: str, step: int) -> list[bytes]:
        """Return what drops a curve's points from `step` on and adds none: a value of a type that no reader shows."""
        metadata = {"plugin_data": {"plugin_name": "scalars"}, "data_class": "DATA_CLASS_SCALAR"}
        value = {"tag": tag, "metadata": metadata, "obsolete_old_style_histogram": b""}
        return [*self.replacing(step), self._event(step=step, summary={"value": [value]}).SerializeToString()]


class Tail(NamedTuple):
    """All the points that a curve should have from a step on."""

    key: str
    step: int
    points: list[Scalars]


class _Curve(NamedTuple):
    """All that was logged under a key, in order."""

    key: str
    steps: NDArray[np.int64]
    times: NDArray[np.float64]
    values: NDArray[np.float64]
    in_force: NDArray[np.bool_]
    """A row for each of some lineages."""

    def tail(self, kept: NDArray[np.bool_], wrong: NDArray[np.bool_]) -> Tail:
        """Return the tail that has the wrong points' steps. It begins at a point that stays, if there is one."""
        first_wrong = self.steps[wrong].min()
        earlier = self.steps[kept & (self.steps <= first_wrong)]
        first = int(earlier.max() if len(earlier) else first_wrong)
        again = kept & (self.steps >= first)
        rows = zip(*(column[again].tolist() for column in (self.times, self.steps, self.values)), strict=True)
        return Tail(self.key, first, [Scalars(time, step, {self.key: value}) for time, step, value in rows])


def tails_after(resume: Resume, folder: RunFolder, repaired: int | None, guests: dict[str, int]) -> Iterator[Tail]:
    """Yield the tail of each curve that is wrong once `resume` is made, on whichever axis it is.

    The curves are as the first `repaired` resumes have left them. That is None in formats 1 and 2, which do not say
    what each resume has superseded. `guests` says how far their logs have been sent.
    """
    reader = OverviewReader(folder)
    run = reader.read()
    lineages = [run.lineage()]
    if repaired is not None:
        counts = run.resumes.index(resume) + 1, repaired
        lineages = [Lineage(run.resumes[:count], lineages[0].adding, lineages[0].numbers) for count in counts]
        if lineages[0].ancestry == lineages[1].ancestry:
            return
    guests_chunks = read_chunks(reader.folder, Position(), Position(guests=guests))
    for curve in _curves(chain(_chunks_before(resume, reader.folder), guests_chunks), lineages):
        kept, *before = curve.in_force
        wrong = kept != before[0] if before else ~kept
        if wrong.any():
            yield curve.tail(kept, wrong)


def tails_before(position: Position, folder: RunFolder) -> Iterator[Tail]:
    """Yield the tails that take back whichever points after `position` a delivery wrote before it was cut off."""
    reader = OverviewReader(folder)
    lineage = reader.read().lineage()
    # The reader's folder has old formats rewritten, so the position means nothing there, and points are counted.
    owners_part = read_chunks(folder, Position(), Position(position.segment, position.offset))
    sent = {curve.key: len(curve.steps) for curve in _curves(owners_part, [])}
    guests_part = list(read_chunks(folder, Position(), Position(guests=position.guests)))
    early = {curve.key: len(curve.steps) for curve in _curves(guests_part, [])}
    rest = read_chunks(reader.folder, Position(guests=position.guests))
    for curve in _curves(chain(guests_part, rest), [lineage]):
        is_later = np.arange(len(curve.steps)) >= early.get(curve.key, 0) + sent.get(curve.key, 0)
        if is_later.any():
            yield curve.tail(curve.in_force[0] & ~is_later, is_later)


def _curves(chunks: Iterable[Chunk], lineages: list[Lineage]) -> Iterator[_Curve]:
    parts, masks = [Rows.of([])], [np.ones((len(lineages), 0), bool)]
    for batch in batches_of(chunks):
        mask = np.ones((len(lineages), len(batch.rows.seq) + len(batch.readings.seq)), bool)
        for index, lineage in enumerate(lineages):
            mask[index, : len(batch.rows.seq)] = lineage.keeps(batch.log, batch.rows)
        parts += [batch.rows, batch.readings]
        masks.append(mask)
    rows, in_force = Rows.joined(parts), np.hstack(masks)
    points = rows.points()
    for key, span in points.by_key():
        where = points.rows[span]
        yield _Curve(key, rows.step[where], rows.time[where], points.values[span], in_force[:, where])


def _chunks_before(resume: Resume, folder: RunFolder) -> Iterator[Chunk]:
    for chunk in read_chunks(folder, Position()):
        for index, line in enumerate(chunk.lines):
            if isinstance(line, Resume | Start | Rewind | Restart) and resume in (line, *line._fallback()):
                del chunk.lines[index:]
                yield chunk
                return
        yield chunk
