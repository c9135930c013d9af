"""Delivering the rest of an attempt whose logger has gone, while another job may open the folder at any moment."""

import glob
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple

from trackhub.delivery.cursor import CursorStore
from trackhub.delivery.sync import FOLLOW_POLL, ExitCode, Sync
from trackhub.delivery.target import Target
from trackhub.delivery.watchdog import settling_lock
from trackhub.journal.folder import MOVE_NOTE, RunFolder
from trackhub.journal.lock import Lock
from trackhub.journal.moving import runs_set_aside
from trackhub.runs.overview import Attempt
from trackhub.runs.overview_reader import read_overview


class Remains(NamedTuple):
    """An attempt as it lies in a run folder, and those that came after it."""

    folder: RunFolder
    attempt: Attempt
    later: list[Attempt]

    @property
    def is_taken_over(self) -> bool:
        """Whether a later attempt has the say in the status, and in what is sent."""
        return any(attempt.trains for attempt in self.later)


def find_remains(folder: RunFolder, attempt_id: str) -> Remains | None:
    """Return an attempt that was made in a folder, wherever its run is now."""
    for place in _places(folder):
        with suppress(FileNotFoundError):
            attempts = read_overview(place).attempts
            for index, attempt in enumerate(attempts):
                if attempt.id == attempt_id:
                    return Remains(place, attempt, attempts[index + 1 :])
    return None


def settle(
    remains: Remains, targets: Sequence[Target], timeout: float, sync: Sync | None, on_progress: Callable[[], None]
) -> ExitCode | None:
    """Deliver the rest and the status. Returns None if the folder is in use, or is opened meanwhile.

    `sync` is one that has been following the run. This takes its lock and then looks for a writer, and a writer takes
    its lock and then waits for this one, so never do both go on.
    """
    folder = remains.folder
    lock = Lock(settling_lock(folder))
    if _is_in_use(folder):
        return None
    lock.path.parent.mkdir(exist_ok=True)
    if not lock.acquire(0):
        return None
    try:
        lease = _lease_of(folder)
        now = find_remains(folder, remains.attempt.id)
        if _is_in_use(folder) or now is None or (now.folder, len(now.later)) != (folder, len(remains.later)):
            return None
        sync = sync or Sync(folder, _reached(remains, targets))
        before = remains.later[0].number if remains.later else math.inf  # A later one may be for manual delivery.
        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(sync.finish, timeout, before=before)
            while not wait([outcome], FOLLOW_POLL).done:
                on_progress()
                if _is_in_use(folder) or _lease_of(folder) != lease:
                    sync.stop()
                    return None
        return outcome.result()
    finally:
        lock.release()


def _is_in_use(folder: RunFolder) -> bool:
    return folder.has_writer() or (folder.path / MOVE_NOTE).exists()


def _lease_of(folder: RunFolder) -> bytes | None:
    """A lease that changes shows a live writer, even one whose machine's clock is far behind."""
    try:
        return folder.inside("writer.lease").read_bytes()
    except FileNotFoundError:
        return None


def _reached(remains: Remains, targets: Sequence[Target]) -> list[Target]:
    """An attempt that died before it trained may have been about to start over, with trackers of its own."""
    if remains.attempt.trains or remains.attempt.end is not None:
        return list(targets)
    cursors = CursorStore(remains.folder, remains.folder.read_manifest().id).read_all()
    return [target for target in targets if target.id_among(cursors) in cursors]


def _places(folder: RunFolder) -> Iterator[RunFolder]:
    yield folder
    yield from runs_set_aside(folder)
    # A live run whose folder was taken by another is made again beside it.
    yield from map(RunFolder, folder.path.parent.glob(f"{glob.escape(folder.path.name)}-{'[0-9a-f]' * 8}"))
