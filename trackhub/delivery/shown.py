"""What trackers get of a journal: what `read_run` shows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from trackhub.journal.folder import RunFolder
from trackhub.journal.lineage import END, Lineage
from trackhub.journal.reader import (
    CHUNK_POINTS,
    Chunk,
    Position,
    end_position,
    owners_end,
    position_before,
    read_chunks,
)
from trackhub.journal.records import MAX_STEP, Entry, Logged, Params, Parent, Resume, Scalars, Summary, SystemMetrics
from trackhub.journal.rows import Rows
from trackhub.runs.overview import Overview
from trackhub.runs.overview_reader import OverviewReader

_WHOLE_SEGMENT = 2**62


class RunView:
    """A run as it was at the last `look`."""

    def __init__(self, folder: RunFolder) -> None:
        self.run = Overview()
        self.lineage = self.run.lineage()
        self.old_end = Position()
        """Where the segments of formats 1 and 2 end."""
        self.folder = folder
        self._reader = OverviewReader(folder)

    def look(self) -> None:
        """Catch up with the journal."""
        self._reader.folder.path = self.folder.path
        self.run = self._reader.read()
        self.lineage = self.run.lineage()
        old = self._reader.folder.old_files
        self.old_end = owners_end(self.folder, before=old[-1].number + 1) if old else Position()

    def chunks(self, start: Position, end: Position) -> Iterator[Chunk]:
        """Yield the values between two of a cursor's positions. Old formats come rewritten, in whole segments."""
        return self.chunks_after(self._rounded_up(start), end)

    def chunks_after(self, start: Position, end: Position) -> Iterator[Chunk]:
        """Do the same from where one of those chunks has ended."""
        return read_chunks(self._reader.folder, start, self._rounded_up(end), media=False)

    def _rounded_up(self, position: Position) -> Position:
        is_in_old_segment = position.offset and position.segment <= self.old_end.segment
        return replace(position, offset=_WHOLE_SEGMENT) if is_in_old_segment else position

    def lineages_since(self, resumes: int) -> list[Lineage]:
        """Return what was in force after a number of resumes, and after each later one."""
        latest = len(self.run.resumes)
        return [self.run.lineage(resumes=count) for count in range(min(resumes, latest), latest + 1)]

    def start_of(self, resumes: Iterable[Resume]) -> Position:
        """Return a position before all that these resumes supersede."""
        first = min((resume.to for resume in resumes), default=END)
        return Position(first.attempt) if self.old_end.offset else position_before(self.folder, first)

    def shown(self, chunk: Chunk) -> list[Entry]:
        """Return what a tracker gets of a chunk of the journal's files. Old formats do not say what is in force."""
        is_old = isinstance(chunk.log, int) and chunk.log <= self.old_end.segment
        records: list[Any] = self.in_force(chunk, None if is_old else self.lineage)
        lost = tuple(self.folder.mirror.blobs.lost()) if self.folder.mirror else ()
        return [record for record in records if not (lost and record._has_blob and str(record.path).startswith(lost))]

    def in_force(self, chunk: Chunk, lineage: Lineage | None) -> list[Entry]:
        """Return the records that are in force, with only the latest of params and results. None keeps all points."""
        series = [line for line in chunk.lines if isinstance(line, Logged) and type(line) is not Summary]
        kept = set(map(id, series if lineage is None else lineage.kept(chunk.log, series)))
        records: list[Entry] = []
        for line in chunk.lines:
            if type(line) is Rows:
                records += line.records(None if lineage is None else lineage.keeps(chunk.log, line))
            elif isinstance(line, Params | Summary):
                records += self._latest_of(line)
            elif isinstance(line, Logged):
                records += [line] if id(line) in kept else []
            elif type(line) is not Parent or line == self.run.parent:
                records.append(line)
        return records

    def _latest_of(self, record: Any) -> list[Entry]:
        latest = self.run.params if type(record) is Params else self.run.summary
        values = {key: value for key, value in record.values.items() if key in latest}
        values = {key: value for key, value in values.items() if repr(latest[key]) == repr(value)}
        return [replace(record, values=values)] if values else []

    def sorted_curves(self, keys: Mapping[str, object], end: Position) -> Iterator[list[Scalars]]:
        """Yield some curves' points in the order of their steps."""
        pieces: dict[str, list[Any]] = defaultdict(list)
        for chunk in self.chunks(Position(), end):
            for rows in chunk.rows:
                points = rows.points(self.lineage.keeps(chunk.log, rows), keys.__contains__)
                for key, span in points.by_key():
                    where = points.rows[span]
                    pieces[key].append((rows.time[where], rows.step[where], points.values[span]))
        for key, parts in pieces.items():
            times, steps, values = map(np.concatenate, zip(*parts, strict=True))
            for order in np.array_split(steps.argsort(kind="stable"), len(steps) // CHUNK_POINTS + 1):
                columns = zip(times[order].tolist(), steps[order].tolist(), values[order].tolist(), strict=True)
                yield [Scalars(time, step, {key: value}) for time, step, value in columns]


def resumes_between(lineages: Sequence[Lineage]) -> list[Resume]:
    """Return the resumes in which some lineages differ."""
    ancestries = [{(resume.start, resume.to, resume.step): resume for resume in each.ancestry} for each in lineages]
    shared = set(ancestries[0]).intersection(*ancestries)
    return [resume for ancestry in ancestries for key, resume in ancestry.items() if key not in shared]


def deliverable_end(folder: RunFolder, known: Position) -> Position:
    """Return how far a live run may be delivered. A tracker must not get what would vanish with this machine."""
    end = end_position(folder, known)
    return end if folder.mirror is None else folder.mirror.sent_part(folder, end)


def tails_in(chunk: Chunk, lineage: Lineage, first_steps: Mapping[str, int]) -> list[Entry]:
    """Return the points that are in force on some curves, each from a step on."""
    records: list[Any] = [record for record in chunk.lines if type(record) is SystemMetrics]
    for rows in chunk.rows:
        firsts = [[first_steps[key] for key in layout if key in first_steps] for layout in rows.layouts]
        lowest = np.array([min(steps, default=MAX_STEP + 1) for steps in firsts], np.int64)
        records += rows.records(lineage.keeps(chunk.log, rows) & (rows.step >= lowest[rows.layout]))
    tails = []
    for record in records:
        values = {key: value for key, value in record.values.items() if record.step >= first_steps.get(key, math.inf)}
        tails += [replace(record, values=values)] if values else []
    return tails
