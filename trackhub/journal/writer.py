"""The owner's side of the journal."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from trackhub.journal import moving
from trackhub.journal.encoding import encode
from trackhub.journal.folder import (
    FORMAT,
    PLACE_NOTE,
    PRIVATE_FOLDER,
    Manifest,
    OwnersPlace,
    RunFolder,
    StoredTarget,
    attempt_key,
    segment_name,
    write_json,
)
from trackhub.journal.labels import LabelChange, change_labels, read_labels
from trackhub.journal.lock import Lock, is_same_file
from trackhub.journal.log import LogWriter, put_back
from trackhub.journal.private import PrivateFiles
from trackhub.journal.reader import Position
from trackhub.journal.records import Start
from trackhub.journal.whereabouts import place_of
from trackhub.support.files import atomic_write
from trackhub.support.urls import named

LOCK_WAIT = 2.0  # Readers hold the lock for an instant, to see whether a writer does.
SEGMENTS_KEPT_OPEN = 32
"""An open file outlives its deletion, so this many of the latest segments can be put back."""


class FolderInUseError(RuntimeError):
    """Another logger has the run folder open."""


def in_use_error(place: str) -> FolderInUseError:
    """Return what a second owner is told."""
    return FolderInUseError(
        f"another logger is writing to {place}: close it, choose another run_dir, "
        "or pass if_exists='join' to log into that run"
    )


class JournalWriter(LogWriter):
    """Creates or continues a run folder, holds its lock, and appends to a new segment of its journal."""

    manifest: Manifest
    _number: int

    def __init__(self, folder: RunFolder, start: Start, name: str | None, targets: Sequence[StoredTarget]) -> None:
        """A new run gets `name`, and the id and the time of `start`."""
        super().__init__(folder)
        self.start = start
        self.private = PrivateFiles(folder, start.id)
        self._name = name or folder.path.name
        self._targets = targets
        self._segments: dict[int, BinaryIO] = {}
        self._folder_descriptor: int | None = None
        self._went_back_at = 1
        self._labels_changed_at = 0.0
        if folder.is_run():
            folder.read_manifest()  # Refuse a folder that we cannot read before touching it.
        self._lock_folder()
        try:
            moving.end_interrupted_move(folder)
            self._take_up_run()
            self._start_segment(max(folder.segments(), default=0) + 1)
            self.tell_guests(self._went_back_at)
        except BaseException:
            self.close()
            raise

    @property
    def position(self) -> Position:
        """The position after the last whole record that was written."""
        return Position(self._number, self._size)

    @property
    def attempt_key(self) -> str:
        return attempt_key(self.start.id, self._number)

    def label(self, change: LabelChange) -> None:
        self.labels = change_labels(self.folder, change)

    def tell_guests(self, seq: int) -> None:
        """Let guests know that what they log from now on follows this number."""
        self._went_back_at = seq
        with atomic_write(self.folder.inside(PLACE_NOTE), durable=False, only_writer=True) as file:
            file.write(msgspec.json.encode(OwnersPlace(self.attempt_key, seq)))
        if (mirror := self.folder.mirror) is not None:
            mirror.hurry()

    def name_targets(self) -> None:
        """Add this writer's targets to those that the run names."""
        own = {target.backend for target in self._targets}
        others = [old for old in self.manifest.backends if old.backend not in own]
        self._change_manifest(backends=[*others, *self._targets])

    def note_place(self) -> None:
        """Note that the run belongs where its folder is now."""
        self._change_manifest(place=place_of(self.folder))

    def become_another_run(self) -> None:
        """Give a copied run an id, a name and trackers' runs of its own."""
        moving.forget_trackers(self.folder, self.manifest.id)
        self.manifest = replace(self._new_manifest(), old_segments=self.manifest.old_segments)
        self.folder.create(self.manifest)
        self.label(LabelChange(name=self._name, by_logger=True))

    def _new_manifest(self) -> Manifest:
        start = self.start
        return Manifest(FORMAT, start.id, self._name, start.time, list(self._targets), place=place_of(self.folder))

    def _change_manifest(self, **changes: object) -> None:
        self.manifest = replace(self.manifest, **changes)
        write_json(self.folder.inside("run.json"), self.manifest)

    def replace_run(self, returning: RunFolder | None) -> RunFolder | None:
        """Set the folder's run aside, and make this attempt the first of a new one, or the next of `returning`.

        Returns where the run went, unless it held nothing but this attempt. After an OSError, call it again.
        """
        own_segment = segment_name(self._number)
        staying = (
            own_segment,
            PLACE_NOTE,
            f"journal/{self.attempt_key}",
            f"blobs/{self.attempt_key}",
            self.private.name,
        )
        moving.end_interrupted_move(self.folder, staying)
        aside = moving.set_aside(self.folder, staying) if self.folder.is_run() else None
        if aside is not None and not (aside.segments() or aside.guest_logs()):
            shutil.rmtree(aside.path)
            aside = None
        if aside is not None:  # A cursor may have entered this segment, so that run must not use its number again.
            aside.segment(self._number).touch()
        number = max(returning.segments(), default=0) + 1 if returning else 1
        self.folder.inside(own_segment).rename(self.folder.segment(number))
        file = self._segments.pop(self._number)
        self._close_segments()
        self._segments, self._number = {number: file}, number
        if returning is not None:
            moving.bring_back(self.folder, returning)
        self._take_up_run()
        return aside

    def check_folder(self) -> bool:
        """The folder no longer holds this run once it is deleted or moved."""
        is_in_place = is_same_file(self._file, self.folder.path / segment_name(self._number)) and self.folder.is_run()
        if is_in_place:
            self._refresh_labels()
        return is_in_place

    def _refresh_labels(self) -> None:
        """Learn of changes that were made from outside, so that `rebuild` can bring them back."""
        with suppress(OSError, ValueError):
            changed_at = (self.folder.path / "labels").stat().st_mtime
            if changed_at != self._labels_changed_at:
                self._labels_changed_at = changed_at
                self.labels = read_labels(self.folder, self.manifest)

    def rebuild(self) -> int:
        """If another run has the folder's place, this one is made beside it."""
        self._lock.release()
        if self._is_taken():
            self.folder.path = self.folder.path.with_name(f"{self.folder.path.name}-{self.manifest.id[:8]}")
        moved_folder = self._folder_descriptor
        self._lock_folder()
        if moved_folder is not None:
            self._link_moved_parts(moved_folder)
        for number, file in list(self._segments.items()):
            self._put_back(number, file)
        write_json(self.folder.inside("run.json"), self.manifest)
        if not self.folder.inside("labels").exists():
            old = self.labels
            self.label(LabelChange(old.name, old.project, old.group, old.notes, old.tags))
        if self._number not in self._segments:
            self.unwritten, self.begun = self.begun + self.unwritten, b""
            self._start_segment(self._number + 1)
        self._file = self._segments[self._number]
        self.tell_guests(self._went_back_at)
        self.private.store(anew=True)
        return self._forget_lost_blobs()

    def close(self) -> None:
        self._close_segments()
        if self._folder_descriptor is not None:
            os.close(self._folder_descriptor)
            self._folder_descriptor = None
        self._lock.release()

    def _close_segments(self) -> None:
        for file in self._segments.values():
            with suppress(OSError):
                file.close()

    def _lock_folder(self) -> None:
        self.folder.inside("journal").mkdir(parents=True, exist_ok=True)
        self._lock = Lock(self.folder.inside("writer.lock"))
        if not self._lock.acquire(LOCK_WAIT):
            raise in_use_error(named(self.folder.path))
        with suppress(OSError):  # Windows opens no folder.
            self._folder_descriptor = os.open(self.folder.path, os.O_RDONLY)

    def _take_up_run(self) -> None:
        """Make the run in the folder the one that is written, or a new one if there is none."""
        folder = self.folder
        earlier = [number for number in folder.segments() if number not in self._segments]
        if folder.is_run():
            self.manifest = folder.read_manifest()
        else:
            self.manifest = self._new_manifest()
            folder.create(self.manifest)
        if self.manifest.format < FORMAT:
            self._change_manifest(format=FORMAT, old_segments=max(earlier, default=0))
        self.labels = read_labels(folder, self.manifest)
        for number in earlier[-SEGMENTS_KEPT_OPEN:]:
            self._segments[number] = folder.segment(number).open("rb", buffering=0)

    def _start_segment(self, number: int) -> None:
        self._file = self._segments[number] = self.folder.segment(number).open("x+b", buffering=0)
        self._number, self._size = number, 0
        self.unwritten = encode([self.start]) + self.unwritten
        self.append([])

    def _is_taken(self) -> bool:
        if self.folder.has_writer():
            return True
        try:
            return self.folder.is_run() and self.folder.read_manifest().id != self.manifest.id
        except ValueError:
            return True

    def _link_moved_parts(self, descriptor: int) -> None:
        """On Linux a moved folder can still be reached, and hard links bring its files back at no cost."""
        for part in ("blobs", "labels", f"journal/{self.attempt_key}", PRIVATE_FOLDER):
            with suppress(OSError):
                source = f"/proc/self/fd/{descriptor}/{part}"
                shutil.copytree(source, self.folder.inside(part), copy_function=os.link, dirs_exist_ok=True)
        if descriptor != self._folder_descriptor:
            os.close(descriptor)

    def _put_back(self, number: int, file: BinaryIO) -> None:
        path = self.folder.segment(number)
        if is_same_file(file, path):
            return
        try:
            file.seek(0)
            file.read(1)
        except OSError:  # NFS keeps nothing of a file that another machine has deleted.
            del self._segments[number]
            return
        self._segments[number] = put_back(file, path)
