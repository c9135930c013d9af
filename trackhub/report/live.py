"""What the server knows of the runs below some folders, and its answers to the page."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trackhub.analysis.runs import by_label, left_out
from trackhub.analysis.scanning import Scanner
from trackhub.journal.console import console_of
from trackhub.journal.folder import RunFolder
from trackhub.report.about import describe_about
from trackhub.report.content import describe_run, lay_out, names_of, valid_unicode
from trackhub.report.curves import Curve, CurveTable, against, curve_of, pack, start_times, table_of, within
from trackhub.report.opening import ItemRequest, find_record, list_media, part_of
from trackhub.runs import Run, Series
from trackhub.runs.loading import RunReader
from trackhub.runs.overview import Overview
from trackhub.runs.overview_reader import OverviewReader
from trackhub.support.paths import StrPath

FRESH_SECONDS = 0.4
READING_SECONDS = 1.0
"""After this long, runs that have never been read wait for the next refresh, so that the page fills as they come."""
HELD_POINTS = 15_000_000
OUTLINE_POINTS = 40
"""A reader also has an outline of every curve, which takes the memory of so many points."""
HELD_READERS = 400
RUNS_AT_ONCE = 4
DETAILED_RUNS = 24
UNZOOMED, ZOOMED = (2000, 40_000), (20_000, 200_000)
"""How many points one answer may have: for each curve, and in all."""
FEWEST_POINTS = 100


class CurveRequest(NamedTuple):
    """A panel's curves. `axis` is a key to plot them against, and `window` a range of the horizontal axis."""

    runs: list[int]
    keys: list[str]
    axis: str | None = None
    by_time: bool = False
    window: tuple[float, float] | None = None
    nearby: Sequence[str] = ()
    """The keys of the panels around it. They are read along, since each reading goes through the whole journal."""


@dataclass
class _Entry:
    number: int
    reader: OverviewReader
    is_stale: bool = True
    may_change_unseen: bool = False
    """Whether the run is live or unreadable. Neither a death nor a mended disk changes a file."""
    overview: Overview | None = None
    problem: str | None = None
    curves_lock: threading.Lock = field(default_factory=threading.Lock)
    row: dict[str, Any] = field(default_factory=dict)
    row_sources: object = None
    revision: int = 0
    """The library's revision when `row` last changed."""


class Library:
    """Any thread may call it. It reads only when it is asked, and the page names runs by number, never by path."""

    def __init__(self, paths: Sequence[StrPath], views: Sequence[Sequence[str]] = ()) -> None:
        self._scanner = Scanner(paths)
        self.roots = self._scanner.roots
        self._views = views
        self._numbers = itertools.count()
        self._state_lock = threading.Lock()
        self._entries: dict[Path, _Entry] = {}
        self._shown: dict[int, _Entry] = {}
        """Replaced whole, so it may be read without the lock."""
        self._layout = lay_out({}, views, ())
        self._revision = self._layout_revision = 1
        self._fresh_until = 0.0
        self._readers_lock = threading.Lock()
        self._readers: OrderedDict[tuple[int, frozenset[str]], tuple[RunReader, int]] = OrderedDict()
        """By run and keys: a reader that holds those keys, and its size in points."""
        self._media_lock = threading.Lock()
        self._media: OrderedDict[int, tuple[int, Run]] = OrderedDict()
        """By run: its row's `records`, and the run without curves."""

    def state(self, since: int) -> dict[str, Any]:
        """Return the numbers of all the runs, and the rows and the layout if they have changed after a revision."""
        with self._state_lock:
            if time.monotonic() >= self._fresh_until:
                self._refresh()
                self._fresh_until = time.monotonic() + FRESH_SECONDS
            entries = self._entries.values()
            return {
                "revision": self._revision,
                "written": time.time(),
                "ids": list(self._shown),
                "changed": [entry.row for entry in self._shown.values() if entry.revision > since],
                "layout": self._layout._asdict() if self._layout_revision > since else None,
                "unread": sum(entry.is_stale for entry in entries),
                "problems": [entry.problem for entry in entries if entry.problem],
            }

    def _refresh(self) -> None:
        found = self._scanner.scan()
        known, self._entries = self._entries, {}
        for path, (folder, has_changed) in found.items():
            entry = known.pop(path) if path in known else _Entry(next(self._numbers), OverviewReader(folder))
            self._entries[path] = entry
            entry.is_stale |= has_changed or entry.may_change_unseen
        has_news = bool(known)
        deadline = time.monotonic() + READING_SECONDS
        stale = [entry for entry in self._entries.values() if entry.is_stale]
        for entry in sorted(stale, key=lambda entry: -entry.number):
            if entry.overview or time.monotonic() < deadline:
                has_news |= self._read(entry)
        if has_news:
            self._describe()

    def _read(self, entry: _Entry) -> bool:
        """Read a run's overview again, and return whether it has changed."""
        before = entry.overview
        try:
            entry.overview, entry.problem = entry.reader.read(), None
        except (ValueError, OSError) as error:
            entry.overview, entry.problem = None, valid_unicode(left_out(entry.reader.folder.path, error))
        if entry.overview and (before is None or before.id != entry.overview.id) and entry.row:
            entry.number = next(self._numbers)  # The folder may have another run now, of which the page knows nothing.
        entry.is_stale = False
        entry.may_change_unseen = entry.overview is None or entry.overview.status == "running"
        return entry.overview != before

    def _describe(self) -> None:
        self._revision += 1
        readable = [(entry, entry.overview) for entry in self._entries.values() if entry.overview]
        labelled = by_label([overview for _, overview in readable])
        layout = lay_out(labelled, self._views, ())
        if layout != self._layout:
            self._layout, self._layout_revision = layout, self._revision
        for (entry, overview), names in zip(readable, names_of(list(labelled)), strict=True):
            sources = (entry.number, names, overview, layout.metrics, layout.differing)
            if sources != entry.row_sources:
                entry.row, entry.row_sources = describe_run(entry.number, names, overview, layout), sources
                entry.revision = self._revision
        self._shown = {entry.number: entry for entry, _ in readable}

    def curves(self, request: CurveRequest) -> bytes:
        """Return a panel's curves, packed. They name a key by its place in the request."""
        each, total = ZOOMED if request.window else UNZOOMED
        share = total // max(len(request.runs) * len(request.keys), 1)
        limit = max(min(each, share), FEWEST_POINTS)

        def tables_of(number: int) -> list[CurveTable]:
            return [table_of(curve, limit) for curve in self._curves_of(number, request)]

        with ThreadPoolExecutor(RUNS_AT_ONCE) as pool:  # Most of a reading is zlib's, which leaves the GIL free.
            return pack(itertools.chain.from_iterable(pool.map(tables_of, request.runs)))

    def _curves_of(self, number: int, request: CurveRequest) -> Iterator[Curve]:
        entry = self._shown.get(number)
        overview = entry and entry.overview
        if not entry or not overview or not any(key in overview.curves for key in request.keys):
            return
        scalars: dict[str, Series] = {}
        keys = frozenset(request.keys if request.axis is None else [*request.keys, request.axis])
        with entry.curves_lock, suppress(ValueError, OSError):  # The run is gone.
            scalars = self._reader_of(number, overview, keys, request.nearby).read(keys).scalars
        for place, key in enumerate(request.keys):
            if key in scalars:
                curve = curve_of(number, place, scalars[key], start_times(overview))
                if request.axis is not None:
                    curve = against(curve, scalars.get(request.axis))
                yield within(curve, *request.window, request.by_time) if request.window else curve

    def extremes(self, numbers: Sequence[int]) -> list[tuple[str, float, float, bool, float]]:
        """Return each curve's key, its lowest and highest value, whether the lowest came first, and its last value."""
        rows = []
        for overview in filter(None, map(self._overview, numbers)):
            for key, curve in overview.curves.items():
                low, high = curve.lowest or curve.last, curve.highest or curve.last
                rows.append((key, low.value, high.value, low.step < high.step, curve.last.value))
        return rows

    def details(self, numbers: Sequence[int]) -> dict[str, Any]:
        """Return the facts of the first `DETAILED_RUNS` of these runs, and which media they have."""
        runs, about = {}, []
        for number in numbers[:DETAILED_RUNS]:
            overview, run = self._overview(number), self._read_media(number)
            if overview and run:
                runs[number] = run
                about.append(describe_about(number, run, overview, private=True))
        return {**list_media(runs), "about": about}

    def record(self, request: ItemRequest) -> Any:
        """Return one record of media, or None if it is gone."""
        run = self._read_media(request.run)
        return run and find_record(run, request)

    def console(self, number: int, first: int | None) -> dict[str, Any]:
        """Return some lines of what a run has printed."""
        entry, text = self._shown.get(number), ""
        with suppress(ValueError, OSError):  # The run is gone.
            text = console_of(entry.reader.folder) if entry else ""
        return part_of(text.split("\n")[:-1], first)

    def _overview(self, number: int) -> Overview | None:
        entry = self._shown.get(number)
        return entry.overview if entry else None

    def _read_media(self, number: int) -> Run | None:
        """Read a run without its curves, or return None if it is gone. The runs that were used last are kept."""
        with self._media_lock, suppress(KeyError, ValueError, OSError):
            entry = self._shown[number]
            version = entry.row["records"]
            known_version, run = self._media.pop(number, (None, None))
            if run is None or known_version != version:
                run = RunReader(entry.reader.folder, lambda key: False).read()
                run._read_lists()
            self._media[number] = version, run
            if len(self._media) > DETAILED_RUNS:
                self._media.popitem(last=False)
            return run
        return None

    def _reader_of(self, number: int, run: Overview, keys: frozenset[str], nearby: Sequence[str]) -> RunReader:
        """Return a reader that holds a panel's keys of a run. Those that were used last are kept."""
        with self._readers_lock:
            fitting = (held for owner, held in self._readers if owner == number and held >= keys)
            held = next(fitting, keys.union(nearby))
            known = self._readers.pop((number, held), None)
            reader = known[0] if known else RunReader(RunFolder(run.folder), held.__contains__)
            while len(self._readers) >= HELD_READERS or sum(size for _, size in self._readers.values()) > HELD_POINTS:
                self._readers.popitem(last=False)
            points = sum(run.curves[key].points for key in held if key in run.curves)
            self._readers[number, held] = reader, points + OUTLINE_POINTS * len(run.curves)
            return reader
