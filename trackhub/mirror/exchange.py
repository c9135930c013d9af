"""Making a copy and its bucket alike: one piece up, one listing, and the new heads down."""

import os
import shutil
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from trackhub.journal.folder import CACHE_FOLDER, FORMAT, OVERVIEW, RunFolder
from trackhub.journal.moving import end_interrupted_move
from trackhub.journal.writer import in_use_error
from trackhub.mirror import copy as timing
from trackhub.mirror import pulling
from trackhub.mirror.copy import Copy
from trackhub.mirror.files import Files, LocalLog, folder_of, read_files
from trackhub.mirror.pieces import (
    OWNER,
    SCRATCH,
    WRITER_LOCK,
    Extent,
    Head,
    Index,
    inflated,
    is_segment,
    piece_name,
)
from trackhub.mirror.pushing import Draft, needless_objects, stored_overviews
from trackhub.mirror.remote import Remote, Tails, look
from trackhub.support.notices import tell, warn

DELETED_AT_ONCE = 32


class TakenOverError(OSError):
    """Another job has become the run's owner."""


class Exchange:
    """One turn at a copy. Call one of the public methods, once.

    `as_owner` says that the caller has made the attempt that is in the folder, and `is_open` that it still writes it.
    With `is_last` the run is left as few objects.
    """

    def __init__(self, copy: Copy, *, as_owner: bool = False, is_open: bool = False, is_last: bool = False) -> None:
        self._copy = copy
        self._bucket = copy.bucket
        self._as_owner, self._is_open, self._is_last = as_owner, is_open, is_last
        self._tails: Tails = {}
        self._has_news = False

    def pull(self) -> None:
        """Catch up with the bucket, and write nothing to it."""
        with self._copy.turn(), suppress(TakenOverError):
            self._look()
            is_as_it_was = self._copy.state.is_applied and RunFolder(self._copy.home).is_run()
            if not (is_as_it_was or self._is_ahead()):
                self._apply()

    def claim(self) -> None:
        """Become the run's owner, once the last one has closed it or is silent. Raises `FolderInUseError` if not."""
        with self._copy.turn():
            self._look()
            self._wait_for_silence()
            if not self._is_ahead():
                self._apply()
            self._is_open = True
            piece = self._push(OWNER)
            if piece and self._bucket.create(*piece):
                warn(f"{self._bucket.url} ignores create-if-absent, so two jobs that start at once could both own it")
            self._look()
            if not self._copy.state.owns:
                raise in_use_error(self._bucket.url)

    def make(self, *, if_due: bool = False) -> None:
        """Send the lines and the small files that the bucket lacks, and catch up with it."""
        copy = self._copy
        with copy.turn():
            if if_due and not copy.is_due:
                return
            is_routine = if_due and not copy.is_hurried
            copy.note_try()
            chain = self._chain()
            self._push(chain)
            # A guest's look takes two requests, so it makes one at every other piece.
            is_visiting = is_routine and self._has_other_owner
            if is_visiting and time.time() < copy.state.remote.seen_at + 1.5 * timing.INTERVAL:
                return
            self._look(only_owner=is_visiting and not read_files(copy.home).locks)
            if self._is_ahead():
                raise ConnectionError(f"another job has opened {self._bucket.url} at the same time")
            self._apply()
            if copy.state.owns and copy.state.remote.has_lost_pieces:
                self._push(OWNER)
            self._delete_needless(chain)

    @property
    def _has_other_owner(self) -> bool:
        return self._copy.is_held_elsewhere(RunFolder(self._copy.home), "writer.lock")

    def _chain(self) -> str:
        """Return the chain to write to. An attempt that began in an outage has yet to take over the owner's."""
        state = self._copy.state
        if not state.owns and (self._has_attempt(read_files(self._copy.home)) or not state.remote.seen_at):
            self._look()
            if self._is_ahead():
                if self._has_other_owner:
                    raise ConnectionError(f"another logger is writing to {self._bucket.url}")
                return OWNER
            self._apply()
        return OWNER if self._copy.state.owns else state.id

    def _push(self, chain: str) -> tuple[str, bytes] | None:
        """Write pieces until the chain lacks nothing, or has another writer. Returns the last one that was written."""
        copy = self._copy
        while True:
            state = copy.state
            head = state.remote.owner if chain == OWNER else state.own or Head(0, Index(FORMAT))
            draft, checksums = self._draft(chain, head)
            if not draft.is_worth_sending:
                return None
            content = draft.encode()
            if not self._bucket.create(draft.name, content):
                self._look()
                if chain == OWNER and not copy.state.owns:
                    return None
                remote = copy.state.remote
                if draft.name not in remote.objects and remote.heads.get(chain, head).number < draft.number:
                    raise ConnectionError(f"{self._bucket.url} has a piece that it does not list")
                continue  # It is our own, whose answer or whose content was lost.
            head, remote = Head(draft.number, draft.index), state.remote
            remote = Remote(remote.heads | {chain: head}, remote.objects | {draft.name: len(content)}, remote.seen_at)
            progress = {"base": (state.id, head.number)} if chain == OWNER else {"own": head}
            copy.store(remote=remote, notes=state.notes | checksums, **progress)
            if not draft.is_partial:
                return draft.name, content

    def _draft(self, chain: str, head: Head) -> tuple[Draft, dict[tuple[str, str], int]]:
        copy, state = self._copy, self._copy.state
        overviews = stored_overviews(copy.home) if chain == OWNER else {}  # First, or they could be ahead of the logs.
        files = read_files(copy.home, with_pruned=self._is_last)
        if self._is_open and WRITER_LOCK not in files.locks:
            files.locks.append(WRITER_LOCK)
        checksums = {key: _checksum(text) for key, text in files.notes.items()}
        draft = Draft(chain, head, state.remote, files, state.id)
        draft.add_logs(self._read, is_last=self._is_last)
        draft.add_notes([key for key, checksum in checksums.items() if checksum != state.notes.get(key)])
        draft.add_overviews(overviews, is_last=self._is_last)
        copy.blobs.account(draft.index, head.index, draft.new_blobs)
        return draft, checksums

    def _read(self, log: LocalLog, start: int, end: int) -> bytes:
        with self._copy.open_log(log.path, log.name) as file:
            file.seek(start)
            return file.read(end - start)

    def _look(self, *, only_owner: bool = False) -> None:
        copy, state = self._copy, self._copy.state
        if not copy.has_local_owner:
            end_interrupted_move(RunFolder(copy.home))
        remote, tails = look(self._bucket, state.remote, only_owner=only_owner)
        self._tails |= tails
        known = state.remote.owner.index.logs.keys()
        if known and known.isdisjoint(remote.owner.index.logs):  # Somebody has deleted the run.
            if copy.has_local_owner or self._as_owner:
                remote.heads.setdefault(OWNER, state.remote.owner)
            else:
                self._begin_anew()
        own = filter(None, (copy.state.own, remote.heads.get(state.id)))
        latest = max(own, key=lambda head: head.number, default=None)
        has_news = bool(tails) or remote.owner != state.remote.owner  # A folder that was uploaded has no pieces.
        self._has_news |= has_news
        copy.store(remote=remote, own=latest, is_applied=state.is_applied and not has_news)

    def _wait_for_silence(self) -> None:
        copy, head = self._copy, self._copy.state.remote.owner
        if copy.state.owns or not head.index.locks:
            return
        age = 0.0
        with suppress(FileNotFoundError):
            age = max(self._bucket.age(piece_name(OWNER, head.number)) - 1, 0)
        deadline = time.monotonic() + timing.LEASE - age
        if age < timing.LEASE - timing.INTERVAL / 2:
            tell(f"waiting to see whether the job that has {self._bucket.url} open is still alive")
        while copy.state.remote.owner.index.locks and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(timing.INTERVAL / 4, left))
            self._look()
            latest = copy.state.remote.owner
            if latest.number != head.number and WRITER_LOCK in latest.index.locks:
                raise in_use_error(self._bucket.url)

    def _has_attempt(self, files: Files) -> bool:
        """Return whether the folders have an attempt that is open, or that the bucket lacks lines of."""
        keys = files.logs if WRITER_LOCK in files.locks else self._copy.unsent_bytes(files)
        return any(is_segment(files.logs[key].name) for key in keys)

    def _is_ahead(self) -> bool:
        """Return whether the folders have an attempt that has yet to follow another machine's in the bucket.

        Where both have gone on from one place, the bucket is right. The attempt's own job gets `TakenOverError`.
        """
        state, files = self._copy.state, read_files(self._copy.home)
        if state.owns or not self._has_attempt(files):
            return False
        owner = state.remote.owner
        if state.base == (owner.index.writer, owner.number):
            return True
        if not state.base[0] and files.runs.get("") not in owner.index.runs.values():
            return True
        if self._as_owner or WRITER_LOCK in files.locks:
            raise TakenOverError(f"another job has taken over {self._bucket.url}")
        self._begin_anew()
        return False

    def _begin_anew(self) -> None:
        """Empty the copy. If it has what the bucket never got, it is kept as an ordinary run elsewhere."""
        copy, files = self._copy, read_files(self._copy.home)
        if copy.unsent_bytes(files):
            for log in files.logs.values():
                with suppress(FileNotFoundError):
                    for start in range(0, log.size, 1 << 22):
                        self._read(log, start, start + (1 << 22))
            place = platformdirs.user_state_path("trackhub") / "unsent" / f"{copy.home.name}-{uuid.uuid4().hex[:8]}"
            for suffix in files.runs:
                Path(f"{place}{suffix}").mkdir(0o700, parents=True)
                for part in ("journal", "blobs", "labels", "run.json"):
                    with suppress(FileNotFoundError):
                        shutil.move(folder_of(copy.home, suffix).inside(part), f"{place}{suffix}")
            tell(f"{self._bucket.url} has gone on without what was last logged here, which is kept in {place}")
        for suffix in files.runs:
            pulling.remove_run(folder_of(copy.home, suffix))
        copy.store(base=("", 0), notes={}, overviews={})

    def _apply(self) -> None:
        copy, state = self._copy, self._copy.state
        remote, files = state.remote, read_files(copy.home)
        runs = remote.runs
        if state.owns:  # The folders here are ahead, and only get what others have added.
            runs = {suffix: run for suffix, run in runs.items() if run not in files.runs.values()} | files.runs
        elif files.runs != runs:
            pulling.move_runs(copy.home, files.runs, runs)
            files = read_files(copy.home)
        folders = {run: folder_of(copy.home, suffix) for suffix, run in runs.items()} | {"": RunFolder(copy.home)}
        pulling.size_logs(folders, remote.logs(), files, self._tails, moves=not state.owns)
        overviews = {run: extents[-1] for run, extents in remote.owner.index.overviews.items() if extents}
        for run in overviews.keys() & runs.values():
            path = folders[run].inside(CACHE_FOLDER, OVERVIEW)
            if not path.exists() or (not state.owns and overviews[run] != state.overviews.get(run)):
                with suppress(FileNotFoundError):
                    pulling.write_file(path, inflated(self._get(overviews[run])))
        notes = remote.notes()
        checksums = {key: _checksum(note.text) for key, note in notes.items()}
        pulling.write_notes(folders, notes, {key for key in notes if checksums[key] != state.notes.get(key)})
        base = remote.owner.index.writer, remote.owner.number
        copy.store(base=base, is_applied=True, notes=state.notes | checksums, overviews=overviews)
        for folder in folders.values() if self._has_news else ():
            with suppress(FileNotFoundError):
                os.utime(folder.path)  # Those who follow many runs go by this.

    def _get(self, extent: Extent) -> bytes:
        start, tail = self._tails.get(extent.piece, (extent.start + 1, b""))
        if start <= extent.start:
            return tail[extent.start - start :][: extent.size]
        return self._bucket.get(extent.piece, extent.start, extent.start + extent.size)

    def _delete_needless(self, chain: str) -> None:
        remote = self._copy.state.remote
        if chain not in remote.heads or remote.heads[chain].index.writer != self._copy.state.id:
            return
        needless = needless_objects(remote, chain)
        if self._is_last and chain == OWNER:
            needless += [name for name in remote.objects if name.startswith(SCRATCH)]
        if len(needless) >= (1 if self._is_last else DELETED_AT_ONCE):
            with suppress(PermissionError):  # They only take room.
                self._bucket.delete(needless)


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))
