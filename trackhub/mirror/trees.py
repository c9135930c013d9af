"""All the runs below a URL: finding them, following them, and clearing away their copies."""

import shutil
import time
import weakref
from contextlib import suppress
from pathlib import Path

import msgspec

from trackhub.journal.encoding import UNREADABLE
from trackhub.journal.folder import RECORD_PARTS, RunFolder, find_runs
from trackhub.mirror.bucket import LISTING_TIMEOUT, Bucket, in_parallel
from trackhub.mirror.copy import STATES, Copy, State, copy_at
from trackhub.mirror.exchange import Exchange
from trackhub.mirror.files import folder_of, read_files
from trackhub.mirror.pieces import PIECES
from trackhub.mirror.pulling import remove_run
from trackhub.support.notices import BackgroundThread, WarnOnce
from trackhub.support.urls import copies_folder, local_path, named, url_of

DAY = 24 * 3600.0
KEPT_FOR = 7 * DAY
SHORTEST_PAUSE, LONGEST_PAUSE = 3.0, 600.0
LISTING_INTERVAL = 10.0
LISTED_AGAIN = 20
"""So many known runs are listed again each time, in turn, since another run may begin inside one."""


class Tree:
    """The copies of the runs at or below a folder of a bucket. Each method raises `OSError` if that cannot be read."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._copies: dict[Path, Copy] = {}
        self._warn = WarnOnce()

    def fetch(self, *, with_inner: bool = True) -> None:
        """Catch up with every run. Without `with_inner`, nothing is looked for inside a root that is a run."""
        self._find_new(with_inner)
        for folder in find_runs(self._root) if with_inner or not self._copies else ():
            if folder.mirror is not None:  # The bucket may have lost it, or have yet to get it.
                self._copies.setdefault(folder.mirror.home, folder.mirror)
        in_parallel(self._pull, list(self._copies.values()))
        clean_up()

    def follow(self, user: object) -> None:
        """Keep up in the background for as long as `user` exists. A run is asked less often the longer it is silent."""
        is_wanted = weakref.ref(user)

        def keep_up() -> None:
            listed_at = time.monotonic()
            while is_wanted() is not None:
                time.sleep(SHORTEST_PAUSE / 3)
                try:
                    if time.monotonic() > listed_at + LISTING_INTERVAL:
                        listed_at = time.monotonic()
                        self._find_new(with_inner=True)
                    in_parallel(self._pull, list(filter(_is_due, self._copies.values())))
                except (OSError, RuntimeError) as error:
                    self._warn(f"{error}; the runs are shown as they last were", type(error).__name__)
                    time.sleep(LISTING_INTERVAL)

        BackgroundThread("follow", keep_up).start()

    def _find_new(self, with_inner: bool) -> None:
        root = RunFolder(self._root)
        if root.mirror is not None and root.mirror.home != root.path:  # It was set aside.
            self._copies[root.mirror.home] = root.mirror
            return

        def folders_in(path: Path) -> list[Path]:
            entries = _entries(Bucket(named(path)))
            is_run = PIECES in entries or {"run.json", "journal"} <= entries.keys()
            if is_run:
                self._copies[path] = copy_at(path)
            names = [name for name, size in entries.items() if size is None]
            if is_run and not with_inner and path == self._root:
                return []
            return [path / name for name in names if not (is_run and name in (PIECES, *RECORD_PARTS))]

        again = list(self._copies)[:LISTED_AGAIN]
        self._copies |= {path: self._copies.pop(path) for path in again}  # They go to the end of the line.
        level = [self._root, *(path for found in in_parallel(folders_in, again) for path in found)]
        while level := [path for path in level if path not in self._copies]:
            level = [path for found in in_parallel(folders_in, level) for path in found]

    def _pull(self, copy: Copy) -> None:
        try:
            Exchange(copy).pull()
        except ValueError as error:
            if copy.home == self._root:
                raise
            self._warn(f"the run {copy.bucket.url} is left out: {error}")
            with copy.turn():
                _remove(copy)


def fetch_runs(root: Path, *, with_inner: bool = True) -> None:
    """If a folder is the copy of one in a bucket, catch up with the runs at or below it."""
    if url_of(root):
        Tree(root).fetch(with_inner=with_inner)


def clean_up() -> None:
    """Delete the copies that nothing has used for `KEPT_FOR`, if the bucket has all of them. This looks once a day."""
    states, stamp = copies_folder() / STATES, copies_folder() / ".cleaned"
    with suppress(OSError):
        if stamp.exists() and time.time() < stamp.stat().st_mtime + DAY:
            return
        stamp.touch()
        for path in states.glob("*/state"):
            with suppress(OSError, *UNREADABLE):
                if time.time() > path.stat().st_mtime + KEPT_FOR:
                    copy = copy_at(local_path(msgspec.msgpack.decode(path.read_bytes(), type=State).url, "the run"))
                    with copy.turn(0):
                        _remove(copy)


def _entries(bucket: Bucket) -> dict[str, int | None]:
    """A folder of very many runs takes long to list. Only a bucket that answers at all is given that time."""
    try:
        return bucket.entries()
    except ConnectionError:
        bucket.check()
        return bucket.entries(timeout=LISTING_TIMEOUT)


def _remove(copy: Copy) -> None:
    files = read_files(copy.home)
    if not (files.locks or copy.unsent_bytes(files) or copy.blobs.unsent()):
        for suffix in files.runs:
            remove_run(folder_of(copy.home, suffix))
        copy.store(base=("", 0), notes={}, overviews={})
        shutil.rmtree(copy.state_folder)


def _is_due(copy: Copy) -> bool:
    remote = copy.state.remote
    silence = remote.seen_at - max(index.time for index in remote.indexes)
    return time.time() > remote.seen_at + min(max(silence / 10, SHORTEST_PAUSE), LONGEST_PAUSE)
