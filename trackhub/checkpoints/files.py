"""A checkpoint on disk: writing it with its note, reading it, finding it and deleting it.

A checkpoint is one file, or a folder with an index file and the subfolder of shards that the index names. Replacing
the index is the one step that makes new shards count.
"""

import json
import os
import re
import shutil
import struct
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from trackhub import distributed
from trackhub.checkpoints import loadable
from trackhub.checkpoints.orders import INDEX, SHARDS_PREFIX
from trackhub.checkpoints.shard_files import with_stored_tensors
from trackhub.mirror.bucket import is_plain_name
from trackhub.support.files import PARTIAL_SUFFIX, atomic_write, sync_folder
from trackhub.support.paths import StrPath, user_path

_PICKLE_START = b"\x80"  # torch's older format.
_ZIP_START = b"PK\x03\x04"
_ZIP_END = b"PK\x05\x06"
_ZIP_END_SIZE = 22  # Without a comment. Its last field is the comment's length.
_ZIP_COMMENT_LENGTH = struct.Struct("<H")


def write_checkpoint(
    path: Path, checkpoint: Any, note: Mapping[str, Any] | None, *, atomic: bool, save_options: Mapping[str, Any]
) -> None:
    """Write and sync a checkpoint, with a note for `read_note`. A disk's failure is raised as an `OSError`."""
    if is_checkpoint_folder(path):  # It cannot be swapped for a file in one step.
        write_index(path, checkpoint, None, note, save_options)
        return
    loadable.require_loadable(checkpoint, str(path), save_options)
    path.parent.mkdir(parents=True, exist_ok=True)
    opened = atomic_write(path, only_writer=True) if atomic else _write_in_place(path)
    with opened as file:
        save_to_file(checkpoint, file, save_options)
        if note is not None:
            _append_note(file, note)


def write_index(
    folder: Path, state: Any, shards: str | None, note: Mapping[str, Any] | None, save_options: Mapping[str, Any]
) -> None:
    """Make `folder` the checkpoint of this state and its subfolder `shards`, then delete any earlier shards."""
    write_checkpoint(folder / INDEX, {"state": state, "shards": shards}, note, atomic=True, save_options=save_options)
    for subfolder in folder.glob(f"{SHARDS_PREFIX}*"):
        if subfolder.name != shards:
            shutil.rmtree(subfolder, ignore_errors=True)


def state_of_index(index: Mapping[str, Any], folder: Path) -> Any:
    """Return the state in a folder's index, with a `StoredTensor` for each sharded tensor."""
    if index["shards"] is None:
        return index["state"]
    if not is_plain_name(index["shards"]):
        raise ValueError(f"the checkpoint {folder.name} names shards outside itself: {index['shards']!r}")
    return with_stored_tensors(index["state"], folder / index["shards"])


def is_checkpoint_folder(path: Path) -> bool:
    """Return whether this is a whole checkpoint in the form of a folder."""
    return (path / INDEX).is_file()


def main_file(path: Path) -> Path:
    """Return the file that holds a checkpoint's note, and all its state that is not sharded."""
    return path / INDEX if is_checkpoint_folder(path) else path


def delete_checkpoint(path: Path) -> None:
    """Delete a checkpoint, if it is there. A folder loses its name first, so that no part of one is left under it."""
    if is_checkpoint_folder(path):
        delete_draft(draft_of(path))
        path = path.rename(draft_of(path))
        delete_draft(path)
    else:
        path.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    """Return the hidden name that a checkpoint has while it is not whole."""
    return path.with_name(f".{path.name}{PARTIAL_SUFFIX}")


def delete_draft(path: Path) -> None:
    """Delete an unfinished file or folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _write_in_place(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        with suppress(OSError):
            path.unlink()
        raise
    sync_folder(path.parent)


def save_to_file(checkpoint: Any, file: BinaryIO, options: Mapping[str, Any]) -> None:
    """Call `torch.save`, and raise a disk's failure as an `OSError`."""
    handled_by_caller = sys.exception()
    try:
        torch.save(checkpoint, file, **options)
    except RuntimeError as error:
        # After a failed write, torch fails again in closing the archive, with "unexpected pos" in place of the cause.
        cause = error.__context__
        if isinstance(cause, OSError) and cause is not handled_by_caller:
            raise cause from None
        raise


def _append_note(file: BinaryIO, note: Mapping[str, Any]) -> None:
    """Keep the note as the archive's comment: it cannot get out of step with the file, and `torch.load` ignores it."""
    file.seek(-_ZIP_END_SIZE, os.SEEK_END)
    if file.read().startswith(_ZIP_END):
        comment = json.dumps({"trackhub": note}).encode()
        file.seek(-_ZIP_COMMENT_LENGTH.size, os.SEEK_END)
        file.write(_ZIP_COMMENT_LENGTH.pack(len(comment)) + comment)


def read_note(path: Path) -> dict[str, Any] | None:
    """Return the note in a checkpoint: empty for another writer's file, and None for a missing or partial one."""
    try:
        with main_file(path).open("rb") as file:
            start = file.read(len(_ZIP_START))
            if start.startswith(_PICKLE_START):
                return {}
            if start != _ZIP_START:
                return None
            comment = zipfile.ZipFile(file).comment
    except (FileNotFoundError, IsADirectoryError, zipfile.BadZipFile):
        return None
    return _note_of(comment)


def note_in(tail: bytes) -> dict[str, Any]:
    """Return the note in the last bytes of a whole checkpoint."""
    return _note_of(tail[tail.rfind(_ZIP_END) + _ZIP_END_SIZE :])


def _note_of(comment: bytes) -> dict[str, Any]:
    with suppress(ValueError, KeyError, TypeError):
        return dict(json.loads(comment)["trackhub"])
    return {}


def read_checkpoint(path: StrPath, *, lazy: bool = False) -> Any:
    """Load a checkpoint with `weights_only=True`, onto devices that this process has.

    With `lazy` its tensors are mapped on the host, and read only if they are used. A folder's sharded tensors come
    as `StoredTensor`s, which `Checkpoint.load_objects` reads.
    """
    path = user_path(path, "checkpoint")
    content = read_file(main_file(path), str(main_file(path)), on_host=lazy)
    return state_of_index(content, path) if is_checkpoint_folder(path) else content


def read_file(file: Path | BinaryIO, name: str, *, on_host: bool) -> Any:
    """Load one file, which errors call `name`. With `on_host` its tensors stay there, and a path's are only mapped."""
    try:
        if on_host:
            return loadable.load(file, map_location="cpu", mmap=isinstance(file, Path))
        return _torch_load(file)
    except Exception as error:
        error.add_note(f"The checkpoint is {name}")  # torch's errors about a damaged file do not name it.
        raise


def _torch_load(file: Path | BinaryIO) -> Any:
    location: Any = _on_this_machine
    try:
        return loadable.load(file, map_location=location)
    except RuntimeError as error:
        if "Callable map_location" not in str(error):  # torch refuses one for tensor subclasses, such as DTensor.
            raise
    if not isinstance(file, Path):
        file.seek(0)
    return loadable.load(file, map_location="cpu")


def _on_this_machine(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    """Keep the ranks off the writer's GPU, and let a machine that lacks that GPU load all the same."""
    if not location.startswith("cuda") or not torch.cuda.is_available():
        return storage
    has_that_gpu = (torch.device(location).index or 0) < torch.cuda.device_count()
    if distributed.get_world_size() == 1 and has_that_gpu:
        return None  # Where it was.
    return storage.cuda()  # type: ignore[return-value]


def find_files(folder: Path, names: re.Pattern[str]) -> Iterator[re.Match[str]]:
    """Yield a match for each of the folder's files whose name, relative to the folder, fits `names`."""
    for path in _candidates(folder, names):
        match = names.fullmatch(path.as_posix())
        if match:
            yield match


def discard_partial_files(folder: Path, names: re.Pattern[str]) -> None:
    """Delete the drafts that killed writers of these names left. Other names may belong to a live process."""
    for path in _candidates(folder, names):
        if path.name.startswith(".") and path.suffix == PARTIAL_SUFFIX:
            final = path.parent / path.stem.removeprefix(".")
            if names.fullmatch(final.as_posix()):
                delete_draft(folder / path)


def _candidates(folder: Path, names: re.Pattern[str]) -> list[Path]:
    """Return the folder's entries at the depth of the names, which may hold subfolders."""
    depth = names.pattern.count("/")
    return [path.relative_to(folder) for path in sorted(folder.glob("*/" * depth + "*"))]
