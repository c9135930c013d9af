"""A run without its points: what it takes to list, choose and rank runs."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from trackhub.journal.bookmark import Bookmark
from trackhub.journal.folder import RunFolder
from trackhub.journal.records import Failure, Status
from trackhub.runs import Run, Series, cache
from trackhub.runs.cache import Cache
from trackhub.runs.columns import Columns
from trackhub.runs.contents import Contents
from trackhub.runs.loading import RunReader, has_torn_end, read_header
from trackhub.support.keys import diverged_keys, is_system_key

_CACHED = "overview"
_HEADER_FIELDS = ("id", "name", "status", "end_time", "project", "group", "tags", "notes")


class Point(NamedTuple):
    """A value, and the step at which it was logged."""

    value: float
    step: int


class Outline(NamedTuple):
    """A curve's ends and extremes. An extreme is the first point that reached it, and is finite or else None."""

    points: int
    first_step: int
    first_time: float
    last: Point
    last_time: float
    lowest: Point | None
    highest: Point | None

    @classmethod
    def of(cls, series: Series) -> Self:
        def point(index: Any) -> Point:
            return Point(float(series.values[index]), int(series.steps[index]))

        finite = np.isfinite(series.values)
        lowest = highest = None
        if finite.any():
            lowest = point(np.where(finite, series.values, np.inf).argmin())
            highest = point(np.where(finite, series.values, -np.inf).argmax())
        first_time, last_time = float(series.times.min()), float(series.times.max())
        return cls(len(series), int(series.steps[0]), first_time, point(-1), last_time, lowest, highest)

    def followed_by(self, later: "Outline") -> "Outline":
        return Outline(
            self.points + later.points,
            self.first_step,
            min(self.first_time, later.first_time),
            later.last,
            max(self.last_time, later.last_time),
            min(filter(None, [self.lowest, later.lowest]), key=lambda point: point.value, default=None),
            max(filter(None, [self.highest, later.highest]), key=lambda point: point.value, default=None),
        )


class Overview(msgspec.Struct, kw_only=True):
    """Has the fields of `Run` that are small, and an outline of each curve."""

    folder: str = ""
    id: str = ""
    name: str = ""
    status: Status = "running"
    end_time: float | None = None
    project: str | None = None
    group: str | None = None
    tags: list[str] = []
    notes: str | None = None
    status_is_guess: bool = False
    error: Failure | None = None
    start_times: list[float] = []
    params: dict[str, Any] = {}
    summary: dict[str, float] = {}
    axes: dict[str, str] = {}
    curves: dict[str, Outline] = {}
    sampled: list[str] = []
    """The curves that are trackhub's readings of the machine."""
    superseded_keys: list[str] = []
    """The keys of which no point is left."""
    other_records: int = 0
    """How many records are not curves' points. It changes when there are new media."""
    lost_points: int = 0
    damaged_lines: int = 0
    unknown_lines: int = 0

    @property
    def path(self) -> Path:
        return Path(self.folder)

    @property
    def step(self) -> int | None:
        """The highest step of training."""
        return max((curve.last.step for key, curve in self.curves.items() if not is_system_key(key)), default=None)

    @property
    def diverged(self) -> list[str]:
        """The keys which show that the run has diverged."""
        return diverged_keys({key: curve.last.value for key, curve in self.curves.items()})


class _State(NamedTuple):
    bookmark: Bookmark
    overview: Overview


class OverviewReader:
    """Reads a run's overview again and again, and holds no points in between.

    Points that only lengthen their curves are added to the outlines. Anything else has the whole run read again.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._cache = Cache(folder)
        self._state: _State | None = None

    def read(self) -> Overview:
        """Return the overview as it is now. Raises `ValueError` or `OSError` if the run cannot be read."""
        header = read_header(self.folder)
        is_following = self._state is not None
        before = self._state or self._cache.load(_CACHED, _State)
        state = None if before is None else self._continued(before, is_following)
        if state is None:
            state = self._from_whole_run()
        self._state = state
        is_worth_saving = not is_following or header.status != "running"
        is_news = before is None or state.bookmark != before.bookmark
        if is_worth_saving and is_news and state.bookmark.size >= cache.MIN_JOURNAL_BYTES:
            self._cache.save(_CACHED, state)
        return msgspec.structs.replace(
            state.overview,
            folder=str(self.folder.path),
            damaged_lines=state.overview.damaged_lines + has_torn_end(self.folder, header),
            **{name: getattr(header, name) for name in _HEADER_FIELDS},
        )

    def _continued(self, state: _State, is_following: bool) -> _State | None:
        """Return the state with what is new in the journal, or None if the whole run has to be read again."""
        bookmark = Bookmark(list(map(copy.copy, state.bookmark.segments)))
        if not bookmark.holds(self.folder, following=is_following):
            return None
        news = Contents()
        news.extend(bookmark.read_on(self.folder))
        if not news.attempts:
            return _State(bookmark, state.overview)
        known = state.bookmark.segments
        has_new_segment = len(bookmark.segments) > len(known)
        has_filled_empty_segment = any(segment.number in news.attempts and not segment.length for segment in known)
        is_same_attempt = not (has_new_segment or has_filled_empty_segment)
        if is_same_attempt and all(record._collection for _, record in news.others):
            with suppress(LookupError):
                return _State(bookmark, _lengthened(state.overview, news))
        return None

    def _from_whole_run(self) -> _State:
        reader = RunReader(self.folder)
        run = reader.read(lambda key: True, blobs=False)
        return _State(reader.bookmark, _overview_of(run, reader.contents))


def _overview_of(run: Run, contents: Contents) -> Overview:
    return Overview(
        status_is_guess=run.status_is_guess,
        error=run.error,
        start_times=run.start_times,
        params=run.params,
        summary=run.summary,
        axes=run.axes,
        curves={key: Outline.of(series) for key, series in run.scalars.items()},
        sampled=[key for key in run.scalars if key not in contents.scalars.rows],
        superseded_keys=[key for key in contents.scalars.rows if key not in run.scalars],
        other_records=len(contents.others),
        lost_points=run.lost_points,
        damaged_lines=run.damaged_lines,
        unknown_lines=run.unknown_lines,
    )


def _lengthened(overview: Overview, news: Contents) -> Overview:
    """Return the overview with new points. Raises `LookupError` unless each goes on the end of a known curve."""
    curves = dict(overview.curves)
    for columns in (news.scalars, news.system_metrics):
        for key, series in _curves_in(columns):
            is_same_source = (key in overview.sampled) == (columns is news.system_metrics)
            rises = series.steps[0] > curves[key].last.step and (series.steps[1:] > series.steps[:-1]).all()
            if not (is_same_source and rises):
                raise LookupError(key)
            curves[key] = curves[key].followed_by(Outline.of(series))
    return msgspec.structs.replace(
        overview,
        curves=curves,
        other_records=overview.other_records + len(news.others),
        damaged_lines=overview.damaged_lines + news.damaged,
        unknown_lines=overview.unknown_lines + news.unknown,
    )


def _curves_in(columns: Columns) -> Iterator[tuple[str, Series]]:
    for key, column in columns.rows.items():
        rows = column.array()
        yield key, Series(columns.steps.array()[rows], columns.values[key].array(), columns.times.array()[rows])
