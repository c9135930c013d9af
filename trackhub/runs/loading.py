"""Reading a whole run, once or as it grows."""

import copy
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from trackhub.journal.bookmark import Bookmark
from trackhub.journal.folder import RunFolder
from trackhub.journal.labels import read_labels
from trackhub.journal.reader import bytes_after, end_position, read_status
from trackhub.runs import Run, Series, cache
from trackhub.runs.assembling import Assembler
from trackhub.runs.cache import Cache, DamagedCacheError
from trackhub.runs.contents import Contents, StoredContents
from trackhub.support.keys import matches
from trackhub.support.notices import warn
from trackhub.support.paths import StrPath

_INDEX = "columns.index"
_GROWTH_WORTH_SAVING = 1.25


def read_run(path: StrPath, superseded: bool = False, *, keys: str | Iterable[str] | None = None) -> Run:
    """Read a run folder, whether the run is live, finished or dead. Damage costs the lines that it hit, and warns.

    With `superseded`, each series has every point ever logged, in journal order. With `keys`, which are names or
    shell-style patterns, only those curves are read.
    """
    if keys is None:
        keys = "*"
    patterns = [keys] if isinstance(keys, str) else list(keys)
    run = RunReader(RunFolder(path)).read(partial(matches, patterns=patterns), superseded=superseded)
    warn_of_skipped_lines(run.path, run.damaged_lines, run.unknown_lines)
    return run


def read_curves(path: StrPath, keys: Container[str], superseded: bool = False) -> dict[str, Series]:
    """Return some of a run's curves. Unlike `read_run`, this looks at no blob and warns of nothing."""
    return RunReader(RunFolder(path)).read(keys.__contains__, superseded=superseded, blobs=False).scalars


def warn_of_skipped_lines(path: StrPath, damaged: int, unknown: int) -> None:
    """Warn of the lines that a reader could not use, if there are any."""
    if damaged:
        warn(f"{path}: skipped {damaged} damaged journal line(s)")
    if unknown:
        warn(f"{path}: skipped {unknown} record(s) that a later trackhub wrote; upgrade to read them")


def read_header(folder: RunFolder) -> Run:
    """Return a run with its labels and status, and nothing of what was logged."""
    manifest = folder.read_manifest()
    labels = read_labels(folder, manifest)
    run = Run(folder.path, manifest.id, labels.name, *read_status(folder))
    run.project, run.group, run.tags, run.notes = labels.project, labels.group, labels.tags, labels.notes
    return run


def has_torn_end(folder: RunFolder, header: Run) -> bool:
    """Return whether the run was killed in the middle of a line."""
    return header.status == "killed" and bytes_after(folder, end_position(folder)) > 0


class _Index(NamedTuple):
    bookmark: Bookmark
    contents: StoredContents


class RunReader:
    """Reads a run again and again, and decodes each line once. It starts from the cache, and keeps that up to date.

    The runs that it returns may share arrays with it. One thread uses it at a time.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.bookmark = Bookmark()
        self.contents = Contents()
        self._cache = Cache(folder)
        self._saved: _Index | None = None

    def read(self, is_wanted: Callable[[str], bool], *, superseded: bool = False, blobs: bool = True) -> Run:
        """Return the run as it is now, with the wanted curves. Without `blobs`, only the journal is checked."""
        header = read_header(self.folder)
        self.catch_up()
        try:
            return self._assemble(header, is_wanted, superseded, blobs)
        except DamagedCacheError:
            self._forget()
            self._read_on()
            return self._assemble(header, is_wanted, superseded, blobs)

    def catch_up(self) -> None:
        """Take in what has been written since the last call."""
        if not self.bookmark.segments:
            self._restore()
        elif not self.bookmark.holds(self.folder, following=True):
            self._forget()
        self._read_on()

    def _assemble(self, header: Run, is_wanted: Callable[[str], bool], superseded: bool, blobs: bool) -> Run:
        self._save()
        run = copy.deepcopy(header)
        Assembler(run, self.contents, self.folder if blobs else None).finish(superseded, is_wanted)
        if blobs and has_torn_end(self.folder, header):
            run.damaged_lines += 1
        return run

    def _read_on(self) -> None:
        try:
            self.contents.extend(self.bookmark.read_on(self.folder))
        except BaseException:  # The bookmark may be ahead of the contents.
            self._forget()
            raise

    def _forget(self) -> None:
        self.bookmark, self.contents, self._saved = Bookmark(), Contents(), None

    def _restore(self) -> None:
        index = self._cache.load(_INDEX, _Index)
        if index is None:
            return
        bookmark = copy.deepcopy(index.bookmark)
        with suppress(ValueError):
            if bookmark.holds(self.folder):
                self.contents = Contents.restore(index.contents, self._cache)
                self.bookmark, self._saved = bookmark, index

    def _save(self) -> None:
        """Bring the cache up to date. While the run is live, that is done ever more seldom."""
        size, saved = self.bookmark.size, self._saved
        if size < cache.MIN_JOURNAL_BYTES or (saved and saved.bookmark == self.bookmark):
            return
        if saved and size < saved.bookmark.size * _GROWTH_WORTH_SAVING and self.folder.has_writer():
            return
        if saved and size == saved.bookmark.size:  # Only the stamps are new.
            stored = saved.contents
        else:
            try:
                with self._cache.writing_blocks() as writer:
                    stored = self.contents.store(writer)
            except DamagedCacheError:
                raise
            except (OSError, ValueError):
                return
        self._saved = _Index(copy.deepcopy(self.bookmark), stored)
        self._cache.save(_INDEX, self._saved)
