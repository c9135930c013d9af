"""Recognising state that is split over the ranks: by FSDP2, tensor parallelism, or the older FSDP1."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from trackhub.distributed import group_size, is_dtensor, is_fsdp1, is_instance, is_split
from trackhub.support.trees import leaves


def is_sharded_object(item: Any) -> bool:
    """Return whether a module's or an optimizer's state dict would hold only this rank's part."""
    if isinstance(item, nn.Module):
        # An FSDP1 module does not count: by default it gathers a whole state dict.
        return any(map(is_shard, item.parameters()))
    if isinstance(item, torch.optim.Optimizer):
        return any(is_shard(parameter) or _is_fsdp1_shard(parameter) for parameter in parameters_of(item))
    return False


def holds_shards(state: Any) -> bool:
    """Return whether a nested state dict holds a tensor of which this rank has only a part."""
    return any(is_shard(leaf) for _, leaf in leaves(state))


def is_shard(value: Any) -> bool:
    """Return whether this is a tensor of which this rank has only a part."""
    if is_dtensor(value):
        return is_split(value)
    if is_sharded_tensor(value):
        return len(value.local_shards()) < len(value.metadata().shards_metadata)
    return False


def is_distributed(value: Any) -> bool:
    """Return whether this is a tensor that belongs to a process group, sharded or not."""
    return is_dtensor(value) or is_sharded_tensor(value)


def is_sharded_tensor(value: Any) -> bool:
    """Return whether this is a `ShardedTensor`, which FSDP1 has in the place of a `DTensor`."""
    return is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Return an optimizer's parameters, in the order by which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def uses_fsdp1(item: Any) -> bool:
    """Return whether this is a module or an optimizer with parameters that FSDP1 has flattened."""
    if isinstance(item, nn.Module):
        return any(is_fsdp1(part) for part in item.modules())
    if isinstance(item, torch.optim.Optimizer):
        return any(getattr(parameter, "_fsdp_flattened", False) for parameter in parameters_of(item))
    return False


def fsdp1_model_of(optimizer: torch.optim.Optimizer, objects: Iterable[Any]) -> nn.Module:
    """Return the module that an FSDP1 optimizer trains. Only it knows what the flattened parameters stand for."""
    trained = set(parameters_of(optimizer))
    for item in objects:
        if isinstance(item, nn.Module) and uses_fsdp1(item) and trained <= set(item.parameters()):
            return item
    raise ValueError(
        f"this {type(optimizer).__name__} is sharded over the ranks by FullyShardedDataParallel, "
        "so it can be saved and loaded only together with its model"
    )


@contextmanager
def fsdp1_shards(module: nn.Module) -> Iterator[Any]:
    """Make FSDP1 give and take this rank's shards inside the block, and yield its class."""
    fsdp = sys.modules["torch.distributed.fsdp"]
    # torch warns that these calls are old. Their successors make an optimizer take a step if it has no state yet.
    with (
        warnings.catch_warnings(action="ignore", category=FutureWarning),
        fsdp.FullyShardedDataParallel.state_dict_type(module, fsdp.StateDictType.SHARDED_STATE_DICT),
    ):
        yield fsdp.FullyShardedDataParallel


def _is_fsdp1_shard(parameter: torch.Tensor) -> bool:
    whole_size = getattr(parameter, "_unpadded_unsharded_size", None)
    if whole_size is not None:
        return bool(parameter.numel() < whole_size.numel())
    return getattr(parameter, "_fsdp_flattened", False) and group_size() > 1  # With `use_orig_params=True`.
