"""Taking state from the objects of a checkpoint and giving it back, whatever wrappers they are in."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from trackhub.checkpoints import resharding
from trackhub.checkpoints.shard_detection import fsdp1_shards, uses_fsdp1
from trackhub.checkpoints.shard_files import has_stored_tensors
from trackhub.device import Snapshot
from trackhub.distributed import is_dtensor

MAX_KEYS_SHOWN = 10
_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_COMPILED = "_orig_mod"  # The attribute under which torch.compile keeps a module.


def _branches(node: Any) -> list[tuple[Any, Any]] | None:
    """Return the keyed children of a mapping or list of objects; None for an object itself."""
    if hasattr(node, "state_dict") or hasattr(node, "load_state_dict"):
        return None
    if isinstance(node, Mapping):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else None


def objects_in(tree: Any) -> Iterator[Any]:
    """Yield the objects in nested mappings and lists of them."""
    branches = _branches(tree)
    if branches is None:
        yield tree
        return
    for _, child in branches:
        yield from objects_in(child)


def require_method(tree: Any, method: str) -> None:
    """Raise `TypeError` unless every object in the tree has this method."""
    for item in objects_in(tree):
        if not hasattr(item, method):
            raise TypeError(f"every object of a checkpoint needs a {method} method, and {type(item).__name__} has none")


def require_keys(state_dict: Any, *keys: str) -> None:
    """Raise unless `state_dict` is a mapping with these keys."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"a state dict is a mapping, not {type(state_dict).__name__}")
    missing = [key for key in keys if key not in state_dict]
    if missing:
        raise ValueError(f"the state dict lacks {missing}; it has {list(state_dict)}")


def collect(tree: Any, writer_rank: int, is_writer: bool, as_shards: bool = False) -> Any:
    """Return the objects' state dicts, in the shape of `tree`. Some objects need every rank to take part.

    With `as_shards`, FSDP1 gives this rank's shards where it would gather whole tensors.
    """
    objects = list(objects_in(tree))

    def state_of(node: Any) -> Any:
        branches = _branches(node)
        if branches is not None:
            states = {key: state_of(child) for key, child in branches}
            return states if isinstance(node, Mapping) else list(states.values())
        if not (as_shards and uses_fsdp1(node)):
            return _state_of(node, writer_rank, is_writer)
        if isinstance(node, nn.Module):
            with fsdp1_shards(node):
                return _state_of(node, writer_rank, is_writer)
        return _without_numpy_scalars(resharding.fsdp1_optimizer_state(node, objects))

    return state_of(tree)


def _state_of(item: Any, writer_rank: int, is_writer: bool) -> Any:
    if isinstance(item, nn.Module):
        return _renamed(_unwrapped(item).state_dict(), _plain_name)
    distributed_optimizers = sys.modules.get("torch.distributed.optim")
    if distributed_optimizers is not None and isinstance(item, distributed_optimizers.ZeroRedundancyOptimizer):
        item.consolidate_state_dict(to=writer_rank)
        if not is_writer:
            return {}
    return _without_numpy_scalars(item.state_dict())


def restore(tree: Any, states: Any, **module_options: Any) -> None:
    """Load each object from its part of `states`. If a part is missing, or is a lone shard, nothing is loaded."""
    pairs = list(paired(tree, states))
    objects = [item for item, _ in pairs]
    for item, state in pairs:
        resharding.require_loadable(item, state, objects)
    for item, state in pairs:
        if isinstance(item, nn.Module):
            _load_module(_unwrapped(item), state, module_options)
        elif isinstance(item, torch.optim.Optimizer):
            item.load_state_dict(resharding.for_optimizer(item, state, objects))
        else:
            item.load_state_dict(resharding.for_object(item, state))


def paired(tree: Any, states: Any, path: str = "") -> Iterator[tuple[Any, Any]]:
    """Yield each object with its state. `path` is the tree's place in the checkpoint, for errors."""
    branches = _branches(tree)
    if branches is None:
        yield tree, states
        return
    stored = dict(_branches(states) or ())
    for key, child in branches:
        if key not in stored:
            others = list(stored)[:MAX_KEYS_SHOWN]
            raise ValueError(f"the checkpoint holds nothing for '{path}{key}'; beside it are {others}")
        yield from paired(child, stored[key], f"{path}{key}.")


def _unwrapped(module: nn.Module) -> nn.Module:
    while True:
        inner = module.module if isinstance(module, _WRAPPERS) else module._modules.get(_COMPILED)
        if inner is None:
            return module
        module = inner


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> Any:
    renamed: Any = OrderedDict((rename(name), value) for name, value in state.items())
    if hasattr(state, "_metadata"):  # Each layer's format version, by its path.
        renamed._metadata = OrderedDict((rename(name), value) for name, value in state._metadata.items())
    return renamed


def _load_module(module: nn.Module, state: Mapping[str, Any], options: dict[str, Any]) -> None:
    takes_shards = uses_fsdp1(module) and has_stored_tensors(state)
    with fsdp1_shards(module) if takes_shards else nullcontext():
        layers = [name for name, _ in module.named_modules(remove_duplicate=False)]
        if any(_COMPILED in name for name in (*layers, *state)):
            own_names = {_plain_name(name): name for name in (*layers, *module.state_dict())}
            state = _renamed(state, lambda name: own_names.get(_plain_name(name), name))
        module.load_state_dict(resharding.for_object(module, state), **options)


def _without_numpy_scalars(value: Any) -> Any:
    """Return the value with Python's numbers for numpy's, one of which makes `weights_only=True` refuse a file."""
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if type(value) in (dict, OrderedDict) and not hasattr(value, "_metadata"):
        return type(value)((key, _without_numpy_scalars(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy_scalars, value))
    return value


def find_broken_weight(tree: Any) -> str | None:
    """Return the name of a parameter that is not finite, or of a buffer with NaN. None if there is none.

    Of a sharded tensor, only this rank's part is seen.
    """
    modules = [item for item in objects_in(tree) if isinstance(item, nn.Module)]
    tensors = [pair for module in modules for pair in (*module.named_parameters(), *module.named_buffers())]
    checked = [(name, tensor) for name, tensor in tensors if _can_break(tensor)]
    flags = Snapshot([_is_broken(tensor) for _, tensor in checked]).wait()  # One read for each device.
    return next((name for (name, _), (flag,) in zip(checked, flags, strict=True) if flag), None)


def _can_break(tensor: torch.Tensor) -> bool:
    is_dense = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    return is_dense and (tensor.is_floating_point() or tensor.is_complex())


def _is_broken(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach()
    if is_dtensor(values):
        values = values.to_local()  # type: ignore[attr-defined]
    if values.element_size() == 1:  # The 8-bit floats lack these tests.
        values = values.float()
    if values.is_floating_point() and values.numel():  # The extremes show NaN too, and take no temporary tensor.
        values = torch.stack(torch.aminmax(values))
    if isinstance(tensor, nn.Parameter):
        return ~values.isfinite().all()
    return values.isnan().any()  # Masks and quantization observers hold infinity in a healthy model.
