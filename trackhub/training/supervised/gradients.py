"""Moving the gradients of an unfinished window: between ranks, to and from a checkpoint, and out of a CUDA graph."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from trackhub.checkpoints.shard_files import split_like
from trackhub.distributed import all_reduce, get_rank, group_size


def exchange_gradients(parameters: Iterable[Tensor], group: Any) -> None:
    """Average the gradients over the ranks, as DDP would have done in the window's last backward pass."""
    ranks = torch.distributed.get_world_size(group)
    for parameter in parameters:
        if all_reduce(int(parameter.grad is not None), "MAX", group):
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = all_reduce(own, group=group) / ranks


def gradients_on_host(parameters: Iterable[Tensor]) -> list[Tensor | None]:
    """Return a copy of each parameter's gradient, for a checkpoint."""
    gradients = [parameter.grad for parameter in parameters]
    return [None if gradient is None else gradient.detach().to("cpu", copy=True) for gradient in gradients]


def restore_gradients(parameters: Iterable[Tensor], state: Mapping[str, Any]) -> None:
    """Give the parameters the gradients that a step's saved state has for this rank, if it has any."""
    gradients = _own_share(state["gradients_by_rank"]) if "gradients_by_rank" in state else state.get("gradients")
    if not gradients:
        return
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is not None:
            parameter.grad = split_like(gradient, parameter).to(parameter.device, parameter.dtype, copy=True)


def _own_share(by_rank: list[list[Tensor | None]]) -> list[Any]:
    """Return this rank's saved gradients, or on another number of ranks their mean, which makes the same update."""
    if len(by_rank) == group_size():
        return by_rank[get_rank()]
    present = [[gradient for gradient in of_ranks if gradient is not None] for of_ranks in zip(*by_rank, strict=True)]
    return [sum(gradients) / len(by_rank) if gradients else None for gradients in present]


def copy_out_of_graphs(parameters: Iterable[Tensor]) -> None:
    """Move new gradients out of a CUDA graph's memory, which its next replay writes over."""
    if "torch._inductor.cudagraph_trees" not in sys.modules:  # `torch.compile` loads it for "reduce-overhead".
        return
    for parameter in parameters:
        if parameter.grad is not None and parameter.is_cuda:
            parameter.grad = parameter.grad.clone()
