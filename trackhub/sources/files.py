"""Finding and opening a source's files, without changing any."""

import os
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from trackhub.sources.base import SourceRun
from trackhub.support.keys import natural_order

MAX_SMALL_FILE = 50_000_000
"""The most bytes of a file that is read whole, such as a param or a table."""
COPY_ATTEMPTS = 5
_SQLITE_HEADER = b"SQLite format 3\x00"


class Folder(NamedTuple):
    """A folder, and the plain files in it by name."""

    path: Path
    files: list[Path]


def walk_folders(location: str) -> Iterator[Folder]:
    """Yield the folder at a location and all below it; for a file, its folder with that file alone.

    Left out below it are hidden folders, trackhub's own runs, and the copies that W&B and MLflow keep of a run's files.
    A link to a folder is followed, unless that would visit a folder twice.
    """
    if os.path.isfile(location):
        yield Folder(Path(location).parent, [Path(location)])
    visited = [Path(location).resolve()]
    for directory, children, names in os.walk(location, followlinks=True):
        if directory != location and "run.json" in names and "journal" in children:
            children.clear()
            continue
        copies = {"files"} if any(name.endswith(".wandb") for name in names) else set()
        copies |= {"artifacts", "metrics", "params", "tags"} if "meta.yaml" in names else set()
        children[:] = sorted(child for child in children if not child.startswith(".") and child not in copies)
        for link in [child for child in children if os.path.islink(os.path.join(directory, child))]:
            target = Path(os.path.realpath(os.path.join(directory, link)))
            if any(target.is_relative_to(tree) or tree.is_relative_to(target) for tree in visited):
                children.remove(link)
            else:
                visited.append(target)
        paths = (Path(directory, name) for name in sorted(names, key=natural_order))
        yield Folder(Path(directory), [path for path in paths if path.is_file()])


def name_below(path: Path, location: str) -> str:
    """Return a run's name: its path below the location, or its own name if it is the location."""
    if Path(location) in path.parents:
        return path.relative_to(location).as_posix()
    return path.name or str(path)


def unreadable(path: Path, error: Exception) -> SourceRun:
    """Return what stands for the runs in a file or folder that cannot be read."""
    return SourceRun(str(path), path.name, error=str(error))


def version_of(paths: Iterable[Path]) -> str:
    """Return a text that changes whenever one of these files does."""
    statuses = [path.stat() for path in paths if path.is_file()]
    size, changed = sum(status.st_size for status in statuses), sum(status.st_mtime_ns for status in statuses)
    return f"{len(statuses)} {size} {changed}"


class MissingFileError(ValueError):
    """A source names a file that is not there, though it may yet come. The argument is its path."""


def leave_out(run: SourceRun, what: str, error: Exception) -> None:
    """Count what an error has cost. If a file is missing, a later import looks for it again."""
    run.left_out[what] += 1
    if isinstance(error, MissingFileError):
        run._missing.add(error.args[0])


def file_within(folder: Path, relative: object) -> Path:
    """Return a plain file that a source names. Raises `ValueError` if there is none, or it lies outside the folder."""
    path = Path(os.path.realpath(folder / str(relative)))
    if not path.is_relative_to(os.path.realpath(folder)):
        raise ValueError(f"{relative} is not a file in {folder}")
    if not path.is_file():
        raise MissingFileError(path)
    return path


def small_text(path: Path) -> str:
    """Return the text of a file that is within `MAX_SMALL_FILE`."""
    if path.stat().st_size > MAX_SMALL_FILE:
        raise ValueError(f"{path} is larger than the limit of {MAX_SMALL_FILE:,} bytes")
    return path.read_text("utf-8-sig", errors="replace")


def is_sqlite(path: Path) -> bool:
    """Return whether a file is an SQLite database."""
    if path.suffix not in (".db", ".sqlite", ".sqlite3"):
        return False
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER


class Database:
    """A copy of an SQLite database. Even a read-only connection to the original would lock it, and make side files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        folder = tempfile.mkdtemp(prefix="trackhub-import-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for _ in range(COPY_ATTEMPTS):
            self.version = version_of(_with_side_files(path))
            for original in _with_side_files(path):
                Path(folder, original.name).unlink(missing_ok=True)
                if original.is_file():
                    shutil.copyfile(original, Path(folder, original.name))
            if self.is_current():
                break
        self._connection = sqlite3.connect(Path(folder, path.name))
        self._connection.row_factory = sqlite3.Row
        self._connection.execute("PRAGMA trusted_schema = OFF")
        ((page_size,),) = self.rows("PRAGMA page_size")
        if Path(folder, path.name).stat().st_size % page_size:  # SQLite would read the missing bytes as zeros.
            raise ValueError(f"{path} is damaged: it ends inside a page")

    def is_current(self) -> bool:
        """Return whether the original is unchanged."""
        return self.version == version_of(_with_side_files(self.path))

    def columns(self, table: str) -> set[str]:
        """Return the names of a table's columns, or nothing if there is no such table. A view does not count."""
        if not list(self.rows("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?", table)):
            return set()
        return {row[0] for row in self.rows("SELECT name FROM pragma_table_info(?)", table)}

    def rows(self, query: str, *arguments: object) -> Iterator[sqlite3.Row]:
        """Yield the rows of a query. Damage raises `ValueError`."""
        try:
            yield from self._connection.execute(query, arguments)
        except sqlite3.Error as error:
            raise ValueError(f"{self.path} is damaged: {error}") from None


class Databases:
    """The databases that a source has copied. One is copied again only when it has changed."""

    def __init__(self, tables: Iterable[str]) -> None:
        self._tables = set(tables)
        self._copies: dict[Path, Database] = {}

    def runs_at(self, location: str, runs_in: Callable[[Database], Iterable[SourceRun]]) -> Iterator[SourceRun]:
        """Yield the runs of each database at or below a location that has the wanted tables."""
        for path in (path for folder in walk_folders(location) for path in folder.files):
            try:
                if is_sqlite(path) and all(map(self._copy_of(path).columns, self._tables)):
                    yield from runs_in(self._copies[path])
            except (ValueError, OSError, LookupError) as error:
                yield unreadable(path, error)

    def _copy_of(self, path: Path) -> Database:
        if path not in self._copies or not self._copies[path].is_current():
            self._copies[path] = Database(path)
        return self._copies[path]


def _with_side_files(path: Path) -> list[Path]:
    return [path.with_name(path.name + suffix) for suffix in ("", "-wal", "-journal")]
