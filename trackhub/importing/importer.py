"""Finding the runs of some sources, importing each, and delivering them."""

import hashlib
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from trackhub.capture.limits import MAX_KEY_LENGTH, storable_text
from trackhub.capture.params import ParamCapture
from trackhub.delivery.configured import configured_target
from trackhub.delivery.sync import ExitCode, Sync
from trackhub.importing.delivered import RunsAtHand
from trackhub.importing.destination import Destination, NoDestination, read_ledger
from trackhub.importing.renaming import check_renames
from trackhub.importing.run_import import ImportedRun, RunImport
from trackhub.importing.seats import Seats
from trackhub.journal.folder import RunFolder
from trackhub.mirror.trees import fetch_runs
from trackhub.settings import read_settings
from trackhub.sources.base import SOURCES, Source, SourceRun
from trackhub.support.notices import tell, warn
from trackhub.support.paths import StrPath, user_path
from trackhub.support.requirements import check_installed
from trackhub.support.secrets import Masker, without_login
from trackhub.support.urls import local_path, url_of

POLL_SECONDS = 1.0
IDLE_SECONDS = 1800.0
"""While following, a run without a status counts as live until it has been silent for this long."""
RETRY_SECONDS = 60.0
DELIVERY_TIMEOUT = 30.0
DIGEST_LENGTH = 10
LONGEST_NAME_IN_PATH = 100

Report = Callable[[ImportedRun], object]


def import_runs(
    *locations: StrPath,
    into: StrPath | None = None,
    source: str | Source | None = None,
    rename: Mapping[str, str] | None = None,
    to: str | Iterable[str] = (),
    follow: bool = False,
    dry_run: bool = False,
) -> list[ImportedRun]:
    """Import the runs at or below folders, files or an MLflow server's URL, each into a run folder in `into`.

    `source` names one format, where by default all are looked for. `rename` maps a key to its new name, or a beginning
    that ends in `*` to a new one. `to` names backends to deliver to. With `follow` this goes on until Ctrl-C.
    Importing again adds only what is new. A run that cannot be read has an `error`, and does not stop the others.
    """
    return Importer(locations, into, source, rename or {}, to, dry_run=dry_run).run(follow=follow)


@dataclass
class _Live:
    """A run whose attempt is open, since its source may add to it."""

    run_import: RunImport
    replay: Sync | None = None


class Importer:
    """One import. `report` hears of each run when it is done, and of a live one also when it is found."""

    def __init__(
        self,
        locations: Iterable[StrPath],
        into: StrPath | None,
        source: str | Source | None,
        renames: Mapping[str, str],
        to: str | Iterable[str],
        *,
        dry_run: bool,
        report: Report = lambda result: None,
    ) -> None:
        self.locations = [_settled(location) for location in locations]
        if not self.locations:
            raise ValueError("name a folder, a file or a server to import from")
        check_renames(renames)
        self._renames = renames
        self._into = read_settings().root_folder if into is None else local_path(into, "into")
        self._sources = _chosen_sources(source)
        self._backends = to.replace(",", " ").split() if isinstance(to, str) else list(to)
        for name in self._backends:
            configured_target(name, {}).build()
        self._is_dry_run = dry_run
        self._report = report
        self._params = ParamCapture()
        fetch_runs(self._into)
        names = os.listdir(self._into) if self._into.is_dir() else []
        self._folders = {name.rpartition("-")[2]: self._into / name for name in names}
        """By the digest of their run in its source, since that may have been renamed."""
        self._seats = Seats(self._folders)
        self._results: dict[str, ImportedRun] = {}
        self._versions: dict[str, str | None] = {}
        self._retry_at: dict[str, float] = {}
        self._live: dict[str, _Live] = {}
        self._delivered: set[str] = set()
        """The origins of the runs that are trackhub's own copies."""

    def run(self, *, follow: bool) -> list[ImportedRun]:
        """Import all that there is, and with `follow` all that comes until Ctrl-C."""
        if follow and self._is_dry_run:
            raise ValueError("a dry run cannot follow")
        try:
            if follow:
                with suppress(KeyboardInterrupt):
                    self._follow()
            else:
                self.poll(keeps_open=False)
        finally:
            for digest in list(self._live):
                self._finish(digest)
        return list(self._results.values())

    def _follow(self) -> None:
        while True:
            started = time.monotonic()
            self.poll(keeps_open=True)
            # Looking through a large tree must leave the machine to the jobs.
            time.sleep(min(max(POLL_SECONDS, time.monotonic() - started), 30 * POLL_SECONDS))

    def poll(self, *, keeps_open: bool) -> None:
        """Take what is new in each run."""
        for digest, name, run in self._find(may_be_empty=keeps_open):
            run._is_followed = keeps_open
            version = run.error or run.version
            is_due = time.monotonic() > self._retry_at.get(digest, math.inf)
            if version is None or version != self._versions.get(digest) or is_due:
                self._versions[digest] = version
                self._retry_at.pop(digest, None)
                self._take(digest, name, run)
                if self._results[digest].error and not run.error and keeps_open:
                    self._retry_at[digest] = time.monotonic() + RETRY_SECONDS
            if digest in self._live and not (keeps_open and _is_live(self._live[digest].run_import)):
                self._finish(digest)
            elif digest in self._live:
                self._deliver_live(self._live[digest])

    def _find(self, *, may_be_empty: bool) -> Iterator[tuple[str, str, SourceRun]]:
        """Yield each run with its digest and its source's name. All are found first, so a mistake imports nothing."""
        found: dict[str, tuple[str, SourceRun]] = {}
        locations: dict[str, list[SourceRun]] = {}
        for location in self.locations:
            runs = [(name, run) for name in self._sources for run in self._runs_of(name, location)]
            if not runs and not may_be_empty:
                raise FileNotFoundError(_nothing_found(location, self._sources))
            runs = self._without_delivered(runs, location)
            locations[location] = [run for _, run in runs]
            for name, run in runs:
                found.setdefault(_own_digest(name, run), (name, run))
        _tell_names_apart(locations)
        return ((self._seats.owner_of(run, digest), name, run) for digest, (name, run) in found.items())

    def _without_delivered(self, runs: list[tuple[str, SourceRun]], location: str) -> list[tuple[str, SourceRun]]:
        at_hand = RunsAtHand([self._into, *([Path(location)] if os.path.isdir(location) else [])])
        origins = {run.origin for _, run in runs if run.origin} - self._delivered
        new = {origin for origin in origins if origin in at_hand}
        if new:
            tell(
                f"skipped {len(new):,} of trackhub's own runs in {without_login(location)}, whose run folders are there"
            )
        self._delivered |= new
        return [(name, run) for name, run in runs if run.origin not in self._delivered]

    def _runs_of(self, name: str, location: str) -> Iterator[SourceRun]:
        try:
            yield from self._sources[name].find(location)
        except Exception as error:  # One source must not hide the runs of the others.
            message = Masker().text(f"{without_login(location)} could not be searched for {name} runs: {error}")
            if not os.path.exists(location) and not self._results:
                raise OSError(message) from None
            yield SourceRun(location, without_login(location), error=message)

    def _take(self, digest: str, source_name: str, run: SourceRun) -> None:
        name = Masker().text(storable_text(str(run.name)))[:MAX_KEY_LENGTH] or digest
        path = self._folders.setdefault(digest, self._into / f"{_slug(name)}-{digest}")
        result = self._results.setdefault(digest, ImportedRun(name, source_name))
        result.error = None
        try:
            if run.error:
                raise ValueError(run.error)
            if digest not in self._live:
                self._live[digest] = _Live(self._new_import(path, result))
            run_import = self._live[digest].run_import
            if run_import.has_news(run):
                source = self._sources[source_name]
                check_installed(type(source).__name__, source.requires)
                self._seats.note(run, _own_digest(source_name, run), digest, run_import.ledger)
                run_import.take(run, source.read)
        except Exception as error:  # One bad run must not stop the rest, even if the fault is a plugin's.
            is_expected = isinstance(error, ValueError | OSError | ImportError)
            result.error = Masker().text(str(error) if is_expected else repr(error))
            if digest not in self._live:
                self._report(result)
        result.path = path if RunFolder(path).is_run() else None

    def _new_import(self, path: Path, result: ImportedRun) -> RunImport:
        ledger = read_ledger(path, result.source, self._renames)
        kind = NoDestination if self._is_dry_run else Destination
        destination = kind(path, result.name, [configured_target(name, {}) for name in self._backends], ledger)
        return RunImport(destination, self._params, result)

    def _deliver_live(self, live: _Live) -> None:
        if live.replay is None:
            live.replay = self._replay(live.run_import.destination.path)
            live.replay.follow()
            self._report(live.run_import.result)

    def _replay(self, path: Path) -> Sync:
        targets = [configured_target(name, {}) for name in self._backends]
        return Sync(RunFolder(path), targets)

    def _finish(self, digest: str) -> None:
        live = self._live.pop(digest)
        result = live.run_import.result
        has_way = bool(self._backends or url_of(self._into))
        try:
            live.run_import.close()
            if live.replay is not None and not live.run_import.is_sound:
                live.replay.stop()
            elif has_way and result.path is not None and live.run_import.is_sound and not self._is_dry_run:
                replay = live.replay or self._replay(result.path)
                result.is_delivered = replay.finish(DELIVERY_TIMEOUT) is ExitCode.ARRIVED
        except (ValueError, OSError) as error:
            result.error = result.error or str(error)
        self._report(result)


def _own_digest(source_name: str, run: SourceRun) -> str:
    return hashlib.sha256(storable_text(f"{source_name} {run.id}").encode()).hexdigest()[:DIGEST_LENGTH]


def _tell_names_apart(runs_by_location: Mapping[str, list[SourceRun]]) -> None:
    """Put the location before a name that several have, as `jan/baseline` and `feb/baseline` do in `import *`."""
    folders = {Path(location): runs for location, runs in runs_by_location.items() if os.path.isabs(location)}
    counts = Counter(name for runs in folders.values() for name in {run.name for run in runs})
    for folder, runs in folders.items():
        for run in runs:
            if counts[run.name] > 1:
                below = folder.relative_to(os.path.commonpath(list(folders)))
                run.name = (below if below.name == run.name else below / run.name).as_posix()


def _is_live(run_import: RunImport) -> bool:
    has_ended = run_import.end is not None and not run_import.end.guessed
    is_recent = time.time() - run_import.ledger.last_time < IDLE_SECONDS
    return run_import.is_sound and run_import.destination.is_open and is_recent and not has_ended


def _settled(location: StrPath) -> str:
    """Return a server's URL as it is, and anything else as an absolute path that exists."""
    text = os.fsdecode(location)
    if text.startswith("sqlite:///"):
        text = text.removeprefix("sqlite:///")
    elif text.startswith("file:"):
        text = unquote(urlsplit(text).path)
    elif "://" in text or text == "databricks":
        return text
    path = os.path.abspath(user_path(text, "a source"))
    if not os.path.exists(path):
        raise FileNotFoundError(f"there is no file or folder {text}")
    return path


def _chosen_sources(choice: str | Source | None) -> dict[str, Source]:
    if isinstance(choice, Source):
        return {type(choice).__name__: choice}
    if choice is not None:
        return {choice: SOURCES.named(choice)()}
    sources = {}
    for name in SOURCES.offered():
        try:
            sources[name] = SOURCES.named(name)()
        except (ImportError, TypeError, ValueError) as error:
            warn(str(error))
    return sources


def _nothing_found(location: str, sources: Mapping[str, Source]) -> str:
    if not sources:
        return "no source is installed: install trackhub again, so that its entry points are found"
    message = f"there is no run at or below {without_login(location)}; the formats looked for are {', '.join(sources)}"
    if os.path.isfile(location):
        message += ". A CSV or JSON Lines log must be UTF-8 text, with a column such as step, epoch or loss"
    return message


def _slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.=]+", "-", name).strip("-.")[-LONGEST_NAME_IN_PATH:] or "run"
