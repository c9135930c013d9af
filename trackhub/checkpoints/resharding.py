"""Fitting saved state to the way in which an object is split over the ranks now."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trackhub.checkpoints import shard_detection
from trackhub.checkpoints.shard_files import has_stored_tensors, laid_out
from trackhub.distributed import is_dtensor
from trackhub.support.trees import Keys, leaves


def fsdp1_optimizer_state(optimizer: Optimizer, objects: list[Any]) -> Any:
    """Return this rank's shards of an FSDP1 optimizer's state, by the names of the parameters before flattening."""
    model = shard_detection.fsdp1_model_of(optimizer, objects)
    with shard_detection.fsdp1_shards(model) as fsdp:
        return fsdp.optim_state_dict(model, optimizer)


def require_loadable(item: Any, state: Any, objects: list[Any]) -> None:
    """Raise `ValueError` for state that would load without an error and be wrong."""
    if shard_detection.holds_shards(state):
        raise ValueError(
            f"cannot load this {type(item).__name__}: its state was sharded over the ranks, and this checkpoint holds "
            "only one rank's part of it; the rest was never saved"
        )
    if not isinstance(item, Optimizer):
        return
    is_named = _is_by_name(state)
    if shard_detection.uses_fsdp1(item) and is_named:
        shard_detection.fsdp1_model_of(item, objects)
    elif shard_detection.uses_fsdp1(item) and shard_detection.is_sharded_object(item):
        raise ValueError(
            f"cannot load this {type(item).__name__}: it is sharded over the ranks by FullyShardedDataParallel, and "
            "this checkpoint holds only one rank's part of it, or was saved without such sharding; load the model alone"
        )
    elif is_named and has_stored_tensors(state):
        raise ValueError(
            f"cannot load this {type(item).__name__}: it was saved under FullyShardedDataParallel, which orders the "
            "parameters in its own way; wrap the model likewise, or load the model alone"
        )


def for_object(item: Any, state: Any) -> Any:
    """Return the state with each tensor split as the one that the object now has in its place."""
    has_dtensors = isinstance(item, nn.Module) and any(map(is_dtensor, [*item.parameters(), *state.values()]))
    if not (has_dtensors or has_stored_tensors(state)):
        return state
    present = dict(leaves(item.state_dict())) if hasattr(item, "state_dict") else {}
    return laid_out(state, present.get)


def for_optimizer(optimizer: Optimizer, state: Any, objects: list[Any]) -> Any:
    """Return an optimizer's state with each tensor split as its parameter is. A new optimizer has none to go by."""
    if shard_detection.uses_fsdp1(optimizer) and _is_by_name(state):
        return _for_fsdp1_optimizer(optimizer, state, shard_detection.fsdp1_model_of(optimizer, objects))
    parameters = shard_detection.parameters_of(optimizer)
    if not (any(map(is_dtensor, parameters)) or has_stored_tensors(state)):
        return state
    return _like_parameters(state, dict(zip(_parameter_keys(state), parameters, strict=False)))


def _for_fsdp1_optimizer(optimizer: Optimizer, state: Any, model: nn.Module) -> Any:
    with shard_detection.fsdp1_shards(model) as fsdp:
        return fsdp.optim_state_dict_to_load(model, optimizer, _like_parameters(state, model.state_dict()))


def _like_parameters(state: Any, parameters: Mapping[Any, Any]) -> Any:
    saved = dict(leaves(state))

    def target_of(keys: Keys) -> Any:
        if keys[0] != "state" or keys[-1] == "step" or not hasattr(saved[keys], "shape"):
            return None
        parameter = parameters.get(keys[1])
        shape = saved[keys].shape
        if parameter is None or parameter.size() == shape:
            return parameter
        return _reduced_like(parameter, shape)

    return laid_out(state, target_of)


def _reduced_like(parameter: Any, shape: tuple[int, ...]) -> Any:
    """Return a target for a statistic over some of a parameter's dimensions; else None."""
    if not is_dtensor(parameter) or len(shape) != parameter.ndim:
        return None
    from torch.distributed.tensor import Replicate, empty

    placements = [
        placement if placement.is_shard() and shape[placement.dim] == parameter.shape[placement.dim] else Replicate()
        for placement in parameter.placements
    ]
    return empty(torch.Size(shape), device_mesh=parameter.device_mesh, placements=placements)


def _parameter_keys(state: Any) -> list[Any]:
    groups = state.get("param_groups", ()) if isinstance(state, Mapping) else ()
    return [key for group in groups for key in group.get("params", ())]


def _is_by_name(state: Any) -> bool:
    return any(isinstance(key, str) for key in _parameter_keys(state))
