"""Reading a whole run, once or as it grows."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from functools import cache, partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trackhub.journal.folder import GuestLog, PrunedError, RunFolder, fetched
from trackhub.journal.lineage import Lineage
from trackhub.journal.private import whole_failure, whole_provenance
from trackhub.journal.reader import Position, read_chunks
from trackhub.journal.records import Merge, Params, Provenance, Start, Summary
from trackhub.journal.rows import Points, Rows
from trackhub.mirror.bucket import PARALLEL_REQUESTS, in_parallel
from trackhub.runs import LISTED, Run, Series
from trackhub.runs.batches import BATCH_CHUNKS, Batch, batches_of
from trackhub.runs.bookmark import Bookmark, NumberedFolder
from trackhub.runs.overview import Overview
from trackhub.runs.overview_reader import OverviewReader
from trackhub.support.keys import matches
from trackhub.support.notices import warn
from trackhub.support.paths import StrPath

POINTS_AT_ONCE = 4_000_000
_FROM_OVERVIEW = (
    *("id", "name", "project", "group", "tags", "notes", "parent", "status", "status_is_guess", "error"),
    *("start_times", "end_time", "params", "summary", "axes", "lost_points", "damaged_lines", "unknown_lines"),
)

_Piece = tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]]
"""Steps, values and times."""
_Writer = tuple[int, str]
"""Orders the points of a curve: the owner's come first, and then the guests', by attempt and by log."""
_OWNER = (-1, "")


def read_run(path: StrPath, superseded: bool = False, *, keys: str | Iterable[str] | None = None) -> Run:
    """Read a run folder, whether the run is live, finished or dead. Damage costs the lines that it hit, and warns.

    With `superseded`, each series has every point ever logged, in journal order. With `keys`, which are names or
    shell-style patterns, only those curves are read, and media only when they are first used.
    """
    patterns = ["*"]
    if keys is not None:
        patterns = [keys] if isinstance(keys, str) else list(keys)
    run = RunReader(fetched(path), partial(matches, patterns=patterns), superseded=superseded).read()
    if superseded:
        run._read_lists("param_history")  # That also brings the superseded results.
    elif keys is None:
        run._read_lists()
    warn_of_skipped_lines(run.path, run.damaged_lines, run.unknown_lines)
    return run


def read_curves(path: StrPath, keys: Container[str], superseded: bool = False) -> dict[str, Series]:
    """Return some of a run's curves. Unlike `read_run`, this warns of nothing."""
    return RunReader(RunFolder(path), keys.__contains__, superseded=superseded).read().scalars


def curves_in_turn(run: Overview, keys: Container[str], superseded: bool = False) -> Iterator[tuple[str, Series]]:
    """Yield some of a run's curves whole. They are read a few at a time, so memory grows only with the longest."""
    wanted = [key for key in (*run.keys_ever_logged, *map(run.key_of_reading, run.readings)) if key in keys]
    totals = accumulate(run.curves[key].points if key in run.curves else 0 for key in wanted)
    for _, group in groupby(zip(wanted, totals, strict=True), lambda pair: pair[1] // POINTS_AT_ONCE):
        yield from read_curves(run.folder, {key for key, _ in group}, superseded).items()


def stream_curves(path: StrPath, keys: Container[str], superseded: bool = False) -> Iterator[tuple[str, Series]]:
    """Yield some of a run's curves piece by piece, as they were logged, and so hold none of them whole."""
    reader = OverviewReader(RunFolder(path))
    overview = reader.read()
    lineage = None if superseded else overview.lineage()
    for batch in batches_of(read_chunks(reader.folder, Position(), reader.bookmark.position, media=False)):
        for key, piece in _pieces_of(batch, overview, lineage, keys.__contains__):
            yield key, Series(*piece)


def _pieces_of(
    batch: Batch, run: Overview, lineage: Lineage | None, is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, _Piece]]:
    """Yield what a batch has of each wanted curve. With no lineage, superseded points are kept."""
    kept = None if lineage is None else lineage.keeps(batch.log, batch.rows)
    yield from _by_key(batch.rows, batch.rows.points(kept, is_wanted))
    readings = batch.readings.points(None, lambda key: is_wanted(run.key_of_reading(key)))
    for key, piece in _by_key(batch.readings, readings):
        yield run.key_of_reading(key), piece


def _by_key(rows: Rows, points: Points) -> Iterator[tuple[str, _Piece]]:
    steps, times = rows.step[points.rows], rows.time[points.rows]
    for key, span in points.by_key():
        yield key, (steps[span], points.values[span], times[span])


def warn_of_skipped_lines(path: StrPath, damaged: int, unknown: int) -> None:
    """Warn of the lines that a reader could not use, if there are any."""
    if damaged:
        warn(f"{path}: skipped {damaged} damaged journal line(s)")
    if unknown:
        warn(f"{path}: skipped {unknown} record(s) that a later trackhub wrote; upgrade to read them")


class RunReader:
    """Reads a run again and again, and holds the wanted curves so that it decodes each line once.

    The runs that it returns share arrays with it. One thread uses it at a time.
    """

    def __init__(self, folder: RunFolder, is_wanted: Callable[[str], bool], *, superseded: bool = False) -> None:
        self._overviews = OverviewReader(folder)
        self._is_wanted = cache(is_wanted)
        self._superseded = superseded
        self._bookmark = Bookmark()
        self._lineage: Lineage | None = None
        self._pieces: dict[str, dict[_Writer, list[_Piece]]] = defaultdict(dict)
        self._keys_of_readings: list[str] = []

    def read(self, keys: Container[str | None] | None = None) -> Run:
        """Return the run as it is now, with the wanted curves or those of them that are among `keys`."""
        overview = self._overviews.read()
        lineage = None if self._superseded else overview.lineage()
        end = self._overviews.bookmark.position
        self._read_on(overview, lineage)
        run = Run(overview.path, **{name: getattr(overview, name) for name in _FROM_OVERVIEW})
        run.error = whole_failure(self._overviews.folder, overview.training.id, overview.error)
        run.goal = None if overview.goal is None else (overview.goal.key, overview.goal.mode)
        run._has_diverged = bool(overview.diverged)
        run._read_lists_later(partial(_read_lists, copy.copy(self._overviews.folder), end, lineage))
        for key in [*overview.keys_ever_logged, *self._keys_of_readings]:
            if key in self._pieces and (keys is None or key in keys):
                run.scalars[key] = self._series(key)
        return run

    def _read_on(self, overview: Overview, lineage: Lineage | None) -> None:
        folder, new = self._overviews.folder, self._overviews.bookmark
        old, self._bookmark = self._bookmark, Bookmark()  # After an error the pieces would be ahead of it.
        keys_of_readings = list(map(overview.key_of_reading, overview.readings))
        is_same_lineage = lineage is None or self._lineage is None or lineage.ancestry == self._lineage.ancestry
        is_same_naming = keys_of_readings[: len(self._keys_of_readings)] == self._keys_of_readings
        if not (is_same_lineage and is_same_naming and old.holds(folder, overview.id)):
            old = Bookmark()
            self._pieces.clear()
        wants_any = any(map(self._is_wanted, [*overview.keys_ever_logged, *keys_of_readings]))
        chunks = read_chunks(folder, old.position, new.position, media=False) if wants_any else ()
        attempt_of = overview.lineage().attempt_of
        # Each key costs a little in each batch, so many keys call for large ones.
        for batch in batches_of(chunks, min(BATCH_CHUNKS + len(overview.logged) // 100, 50)):
            log = batch.log
            writer = (attempt_of(log), log.name) if isinstance(log, GuestLog) else _OWNER
            for key, piece in _pieces_of(batch, overview, lineage, self._is_wanted):
                self._pieces[key].setdefault(writer, []).append(piece)
        self._bookmark, self._lineage, self._keys_of_readings = new, lineage, keys_of_readings

    def _series(self, key: str) -> Series:
        by_writer = self._pieces[key]
        for pieces in by_writer.values():
            pieces[:] = [_joined(pieces)]
        steps, values, times = _joined([by_writer[writer][0] for writer in sorted(by_writer)])
        if self._superseded or (steps[1:] >= steps[:-1]).all():
            return Series(steps, values, times)
        order = steps.argsort(kind="stable")
        return Series(steps[order], values[order], times[order], order)


def _joined(pieces: list[_Piece]) -> _Piece:
    if len(pieces) == 1:
        return pieces[0]
    steps, values, times = map(np.concatenate, zip(*pieces, strict=True))
    return steps, values, times


def _read_lists(
    folder: NumberedFolder, end: Position, lineage: Lineage | None, run: Run, names: Collection[str]
) -> None:
    """Give a run some of the fields that list records."""
    lists: dict[str, Any] = {name: empty() for name, empty in LISTED.items()}
    attempt_id, media = "", []
    for chunk in read_chunks(folder, Position(), end, scalars=False):
        for record in chunk.others:
            if type(record) is Start:
                attempt_id = record.id
            elif type(record) is Params:
                lists["param_history"].append(record)
            elif type(record) is Provenance:
                lists["provenance"].append(whole_provenance(folder, attempt_id, record))
            elif type(record) is Summary and lineage is None:
                run.summary.update(record.values)
        wanted = [record for record in chunk.others if record._collection in names]
        media += wanted if lineage is None else lineage.kept(chunk.log, wanted)
    threads = PARALLEL_REQUESTS if folder.mirror else 1
    for whole in in_parallel(partial(_whole, run, folder), media, threads):
        if whole is not None:
            lists[whole._collection].setdefault(whole.key, []).append(whole)
    if lineage is not None:
        for name, key in {(record._collection, record.key) for record in media if record._merge is Merge.BY_STEP}:
            lists[name].get(key, []).sort(key=lambda record: record.step)
    vars(run).update({name: lists[name] for name in names})


def _whole(run: Run, folder: RunFolder, record: Any) -> Any:
    try:
        return folder.whole(record)
    except PrunedError:
        return None
    except ConnectionError:
        raise
    except (ValueError, OSError):
        run.damaged_lines += 1
        return None
