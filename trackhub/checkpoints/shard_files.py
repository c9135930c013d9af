"""Writing distributed tensors through `torch.distributed.checkpoint`, and reading them in any other layout.

That package is slow to import, so each function imports it only when it is needed.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trackhub.checkpoints.shard_detection import is_distributed, is_sharded_tensor
from trackhub.distributed import is_dtensor
from trackhub.mirror.bucket import Bucket
from trackhub.support.trees import Keys, leaves, map_leaves
from trackhub.support.urls import url_of


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of a sharded checkpoint that has not been read yet, since only its owner knows which part it needs."""

    folder: Path
    name: str
    shape: torch.Size
    dtype: torch.dtype


def write_shards(folder: Path, state: Any, group: Any) -> list[Path]:
    """Write the state's distributed tensors, and return the files of all ranks. A failure on one is raised on all."""
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    tensors = {_name(keys): leaf for keys, leaf in leaves(state) if is_distributed(leaf)}
    # Copying ahead uses the thread's current GPU, which on a background thread is GPU 0.
    writer: Any = FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.storage_meta = lambda: None  # It would hold the folder's path, which is private.
    with _plain_errors():
        metadata = save(tensors, storage_writer=writer, process_group=group)
    names = {place.relative_path for place in metadata.storage_data.values()}
    return [folder / name for name in (*names, ".metadata")]


def with_sums_taken(state: Any) -> Any:
    """Return the state with each `DTensor` that is a sum still to be taken over the ranks replaced by that sum."""

    def take_sum(_: Keys, leaf: Any) -> Any:
        if not is_dtensor(leaf) or not any(placement.is_partial() for placement in leaf.placements):
            return leaf
        from torch.distributed.tensor import Replicate

        return leaf.redistribute(placements=[Replicate() if each.is_partial() else each for each in leaf.placements])

    return map_leaves(state, take_sum)


def without_shards(state: Any) -> Any:
    """Return the state with a meta tensor, which has only a shape and a dtype, for each distributed tensor."""

    def outline(_: Keys, leaf: Any) -> Any:
        return torch.empty(leaf.size(), dtype=leaf.dtype, device="meta") if is_distributed(leaf) else leaf

    return map_leaves(state, outline)


def with_stored_tensors(state: Any, folder: Path) -> Any:
    """Undo `without_shards`, with a `StoredTensor` for each tensor whose shards are in `folder`."""

    def locate(keys: Keys, leaf: Any) -> Any:
        is_outline = isinstance(leaf, torch.Tensor) and leaf.is_meta
        return StoredTensor(folder, _name(keys), leaf.shape, leaf.dtype) if is_outline else leaf

    return map_leaves(state, locate)


def has_stored_tensors(state: Any) -> bool:
    """Return whether this state comes from a sharded checkpoint, and is still to be read."""
    return any(isinstance(leaf, StoredTensor) for _, leaf in leaves(state))


def laid_out(state: Any, target_of: Callable[[Keys], Any]) -> Any:
    """Return the state with each tensor read, and split as `target_of(keys)` is. Without a target it is whole."""
    wanted: dict[Path, dict[str, Any]] = {}

    def place(keys: Keys, leaf: Any) -> Any:
        target = target_of(keys)
        if isinstance(leaf, StoredTensor):
            room = wanted.setdefault(leaf.folder, {})[leaf.name] = _room_for(leaf, target)
            return room
        if is_dtensor(leaf) or (isinstance(leaf, torch.Tensor) and is_dtensor(target)):
            return split_like(leaf, target)
        return leaf

    placed = map_leaves(state, place)
    for folder, tensors in wanted.items():
        _read_into(tensors, folder)
    return placed


def split_like(whole: Any, target: Any) -> Any:
    """Return this rank's part of a tensor that every rank has whole, if `target` is a `DTensor` of its shape."""
    if is_dtensor(whole):  # A single rank has saved it.
        whole = whole.to_local()
    if not is_dtensor(target) or whole.shape != target.shape:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole.detach(), target.device_mesh, target.placements)


def _room_for(stored: StoredTensor, target: Any) -> Any:
    if is_distributed(target) and target.size() != stored.shape:
        raise RuntimeError(
            f"{stored.name} has the shape {list(stored.shape)} in the checkpoint, and {list(target.size())} here"
        )
    if is_dtensor(target):
        return torch.empty_like(target, dtype=stored.dtype)
    if is_sharded_tensor(target):
        return copy.deepcopy(target)
    return torch.empty(stored.shape, dtype=stored.dtype, device="cpu")


def _read_into(tensors: dict[str, Any], folder: Path) -> None:
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.state_dict_loader import load_state_dict

    reader: Any = FileSystemReader(folder)
    if url := url_of(folder):  # A rank then fetches only the bytes that it needs.
        reader.fs.create_stream = lambda path, mode: Bucket(url).open(_name_inside(folder, path))
    # Each rank reads by itself, so that one of them can load a plain model alone.
    # The newer `load` cannot be told so in every version of torch that we support.
    with _plain_errors(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        load_state_dict(tensors, reader, no_dist=True)


def _name_inside(folder: Path, path: Path) -> str:
    if path.parent != folder:
        raise ValueError(f"the checkpoint {folder.parent.name} names shards outside itself")
    return path.name


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise the first rank's own error in the place of torch's collection, which `except Exception` would miss."""
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        yield
    except CheckpointException as errors:
        rank = min(errors.failures)
        error, _ = errors.failures[rank]
        error.add_note(f"This happened on rank {rank}")
        raise error from errors


def _name(keys: Keys) -> str:
    return "/".join(map(str, keys))
