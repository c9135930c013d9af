"""Refusing state that is split over the ranks. One rank writes a checkpoint, so it would hold that rank's part only."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from trackhub.distributed import group_size


def refuse_sharded_object(item: Any, action: str) -> None:
    """Raise `ValueError` for a module or optimizer with sharded parameters. `action` is "save" or "load"."""
    subject = f"this {type(item).__name__}"
    if isinstance(item, nn.Module):
        # The older FSDP is not refused here: by default its module gathers a whole state dict.
        refuse_sharded_state(list(item.parameters()), action, subject)
    elif isinstance(item, torch.optim.Optimizer):
        parameters = [parameter for group in item.param_groups for parameter in group["params"]]
        refuse_sharded_state(parameters, action, subject)
        if any(map(_is_fsdp_shard, parameters)):
            raise _refusal(action, subject, "FSDP's local shards")


def refuse_sharded_state(state: Any, action: str, subject: str) -> None:
    """Raise `ValueError` if a nested state dict holds a tensor of which this rank has only a part."""
    if isinstance(state, Mapping):
        state = list(state.values())
    if isinstance(state, list | tuple):
        for part in state:
            refuse_sharded_state(part, action, subject)
    elif isinstance(state, torch.Tensor) and _is_sharded(state):
        raise _refusal(action, subject, type(state).__name__)


def _is_sharded(tensor: Any) -> bool:
    if _is_instance(tensor, "torch.distributed.tensor", "DTensor"):
        ranks_by_dimension = tensor.device_mesh.shape
        placements = zip(tensor.placements, ranks_by_dimension, strict=True)
        return any(ranks > 1 and not placement.is_replicate() for placement, ranks in placements)
    if _is_instance(tensor, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
        return len(tensor.local_shards()) < len(tensor.metadata().shards_metadata)
    return False


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Like `isinstance`, without the slow import: if the module is not loaded, nothing is an instance."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_fsdp_shard(parameter: torch.Tensor) -> bool:
    """Return whether `FullyShardedDataParallel` has flattened this parameter and split it over the ranks."""
    whole_size = getattr(parameter, "_unpadded_unsharded_size", None)
    if whole_size is not None:
        return bool(parameter.numel() < whole_size.numel())
    return getattr(parameter, "_fsdp_flattened", False) and group_size() > 1  # With `use_orig_params=True`.


def _refusal(action: str, subject: str, kind: str) -> ValueError:
    return ValueError(
        f"cannot {action} {subject}: it holds tensors that are sharded over the ranks ({kind}), and a checkpoint file "
        "holds only one rank's part of them; use torch.distributed.checkpoint for sharded state"
    )
