"""The two ways to keep a checkpoint: one file from one rank, or a folder to which every rank writes its shards.

A store knows how its ranks agree to save, and what they collect. It is made on the training thread, and may write on
another. `writes_here` says whether this rank has anything to write. On the rank that deletes old checkpoints, the new
one is whole when `write` returns.
"""

import uuid
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trackhub import distributed
from trackhub.checkpoints import files, shard_files, stateful
from trackhub.checkpoints.agreement import WritersVerdict
from trackhub.checkpoints.folders import BucketFolder, folder_at
from trackhub.checkpoints.orders import SHARDS_PREFIX
from trackhub.checkpoints.retention import Admission
from trackhub.checkpoints.savers import DiskSaver, SaveInfo
from trackhub.engine.events import accepts
from trackhub.support.files import explain_disk_errors, sync_folder

_own_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""For the default process group, the one on which saves exchange their plans without disturbing training's."""


class FileStore:
    """Gives the whole state to a save handler, on one rank. The others neither take part nor wait."""

    def __init__(self, save_handler: Callable[..., Any], writer_rank: int, verdict: WritersVerdict | None) -> None:
        self._save_handler = save_handler
        self._writer_rank = writer_rank
        self._verdict = verdict
        self.writes_here = distributed.get_rank() == writer_rank

    def agree(self, own: Admission | None, subject: str) -> Admission | None:
        """Return what is to be saved. Only a score can differ between the ranks, and then the writer's counts."""
        if self._verdict is None or distributed.group_size() == 1:
            return own
        return self._verdict.share(subject, own, self.writes_here)

    def collect(self, to_save: Mapping[str, Any]) -> Any:
        """Return the objects' states. Some objects need every rank to take part."""
        return stateful.collect(to_save, self._writer_rank, self.writes_here)

    def find_broken_weight(self, to_save: Mapping[str, Any]) -> str | None:
        """Return the name of a weight that is not finite, if this rank has one."""
        return stateful.find_broken_weight(to_save)

    def write(self, content: Any, filename: str, info: SaveInfo) -> None:
        """Call the save handler, with the metadata if it takes any."""
        if not self.writes_here:
            return
        if accepts(self._save_handler, content, filename, info):
            self._save_handler(content, filename, info)
        else:
            self._save_handler(content, filename)


class FolderStore:
    """Has every rank write its shards, and then one of them the rest, which makes the checkpoint whole."""

    writes_here = True

    def __init__(self, save_handler: object) -> None:
        self._saver = require_disk_saver(save_handler)
        world = torch.distributed.group.WORLD
        if world not in _own_groups:
            _own_groups[world] = torch.distributed.new_group(backend="gloo")
        self._group = _own_groups[world]

    def agree(self, own: Admission | None, subject: str) -> Admission | None:
        """Return what the writer would save."""
        return distributed.gather_objects(own)[self._saver.save_on_rank]

    def collect(self, to_save: Mapping[str, Any]) -> Any:
        """Return the objects' states, with this rank's shards."""
        writer = self._saver.save_on_rank
        states = stateful.collect(to_save, writer, distributed.get_rank() == writer, as_shards=True)
        return shard_files.with_sums_taken(states)

    def find_broken_weight(self, to_save: Mapping[str, Any]) -> str | None:
        """Return the name of a weight that is not finite on any rank."""
        return next(filter(None, distributed.gather_objects(stateful.find_broken_weight(to_save))), None)

    def write(self, content: Any, filename: str, info: SaveInfo) -> None:
        """Write the folder. Every rank must call this, and all of them raise if one fails."""
        place = folder_at(self._saver.dirname)
        if isinstance(place, BucketFolder):
            self._send(place, content, filename, info)
            return
        path = self._saver.dirname / filename
        with explain_disk_errors(path, self._saver._option):
            folder: Path = self._on_writer(lambda: _new_shards_folder(path))
            try:
                written = shard_files.write_shards(folder, content, self._group)
            except Exception:
                self._on_writer(lambda: _discard(folder, path))
                raise
            self._on_writer(lambda: self._complete(path, folder, written, content, info))

    def _send(self, folder: BucketFolder, content: Any, filename: str, info: SaveInfo) -> None:
        """Have each rank send its own shards. The writer's index stays in its outbox until the bucket has them all."""
        shards, wanted = self._on_writer(folder.plan_shards)
        with folder.writing_shards(filename, info.series, shards, wanted) as local:
            names = [file.name for file in shard_files.write_shards(local, content, self._group)]
        torch.distributed.barrier(self._group)
        rest, note, options = shard_files.without_shards(content), info.note_for_bucket(), self._saver.kwargs
        self._on_writer(lambda: folder.write(filename, rest, note, options, shards=shards, shard_files=names))

    def _complete(self, path: Path, folder: Path, written: list[Path], content: Any, info: SaveInfo) -> None:
        if not all(file.is_file() for file in written):
            _discard(folder, path)
            raise OSError("some ranks' shards are missing: all ranks must share this folder")
        sync_folder(folder)
        home = folder.parent
        files.write_index(home, shard_files.without_shards(content), folder.name, info.note(), self._saver.kwargs)
        if home != path:
            path.unlink(missing_ok=True)  # An unsharded checkpoint of this name.
            home.rename(path)
            sync_folder(path.parent)

    def _on_writer(self, action: Callable[[], Any]) -> Any:
        """Run `action` on one rank, and return its result or raise its error on all."""
        outcome: list[Any] = [None]
        if distributed.get_rank() == self._saver.save_on_rank:
            try:
                outcome = [action()]
            except Exception as error:
                outcome = [error]
        torch.distributed.broadcast_object_list(outcome, self._saver.save_on_rank, self._group)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


Store = FileStore | FolderStore


def require_disk_saver(save_handler: object) -> DiskSaver:
    """Return the save handler, or raise `ValueError` if it would want sharded state as one object."""
    if isinstance(save_handler, DiskSaver) and type(save_handler).__call__ is DiskSaver.__call__:
        return save_handler
    raise ValueError(
        f"cannot save through this {type(save_handler).__name__}: the state is sharded over the ranks, and a save "
        "handler gets only one rank's part; give a folder that all ranks share, or a DiskSaver"
    )


def _new_shards_folder(path: Path) -> Path:
    """Make room for shards: beside those of the checkpoint that has this name now, or else in a hidden draft."""
    home = path
    if not files.is_checkpoint_folder(path):
        home = files.draft_of(path)
        files.delete_draft(home)
    folder = home / f"{SHARDS_PREFIX}{uuid.uuid4().hex[:8]}"
    folder.mkdir(parents=True)
    return folder


def _discard(folder: Path, path: Path) -> None:
    with suppress(OSError):
        files.delete_draft(folder)
        files.delete_draft(files.draft_of(path))
