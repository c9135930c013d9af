"""Which run a file goes on with, if a resumed job has begun it anew, as Lightning's CSV logger does."""

import os
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from trackhub.importing.destination import Ledger, Seat, read_ledger
from trackhub.journal.folder import RunFolder
from trackhub.sources.base import SourceRun
from trackhub.sources.trainings import resumes


class Seats:
    """The runs that such files have held. A file that begins otherwise has another digest than its run's folder."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        self._folders = folders

    def owner_of(self, run: SourceRun, digest: str) -> str:
        """Return the digest of the run that this one resumes, or else its own."""
        seat = _seat_of(run, digest)
        if seat is None or (digest in self._folders and RunFolder(self._folders[digest]).is_run()):
            return digest
        earlier = {owner: other for owner, other in self._by_owner.items() if other.place == seat.place}
        for owner, other in earlier.items():
            if other.digest == digest:
                return owner
        latest = max(earlier, key=lambda owner: earlier[owner].time, default=None)
        return latest if latest and resumes(earlier[latest].beginning, seat.beginning) else digest

    def note(self, run: SourceRun, digest: str, owner: str, ledger: Ledger) -> None:
        """Note in the owner's ledger that it was the last in the run's file. It keeps its own beginning."""
        if seat := _seat_of(run, digest):
            if ledger.seat is not None and digest != owner:
                seat.beginning = ledger.seat.beginning
            self._by_owner[owner] = ledger.seat = seat

    @cached_property
    def _by_owner(self) -> dict[str, Seat]:
        seats = {}
        for digest, path in self._folders.items():
            with suppress(ValueError, OSError):
                seats[digest] = read_ledger(path, "", {}).seat
        return {digest: seat for digest, seat in seats.items() if seat is not None}


def _seat_of(run: SourceRun, digest: str) -> Seat | None:
    if run._place is None:
        return None
    place, beginning = run._place
    unnamed = {str(zlib.crc32(ascii(key).encode())): steps for key, steps in beginning.items()}
    return Seat(zlib.crc32(os.fsencode(place)), digest, unnamed, time.time())
