"""Ranks and reductions over `torch.distributed`; in a single process each is the obvious no-op."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from trackhub.support.notices import warn

__all__ = ["all_reduce", "barrier", "get_rank", "get_world_size", "one_rank_only"]

_OPERATIONS = {"SUM": "SUM", "PRODUCT": "PRODUCT", "MIN": "MIN", "MAX": "MAX", "AND": "BAND", "OR": "BOR"}
"""Our names for the reductions, and torch's."""

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _in_group() -> bool:
    # A process that has not imported torch has no group, and should not pay for the import.
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """Return this process's rank: the process group's, or before there is one, the launcher's."""
    if _in_group():
        return int(sys.modules["torch.distributed"].get_rank())
    if os.environ.get("RANK"):
        return int(os.environ["RANK"])
    if _is_taken_for_lightnings_rank():
        return _count("SLURM_PROCID")
    # Lightning's launcher sets no RANK and no node size, so past the first node this is right only in not being 0.
    return _count("NODE_RANK") + _count("LOCAL_RANK")


def warn_if_rank_is_assumed() -> None:
    """Say that this process logs nothing, if the only reason is a guess that it is one of a job's ranks."""
    if not _in_group() and not os.environ.get("RANK") and _is_taken_for_lightnings_rank():
        warn(
            f"this logger records nothing: Lightning is imported, so SLURM's task {_count('SLURM_PROCID')} is taken "
            "for a rank of one training; set RANK=0 in tasks that train separately, or RANK=$SLURM_PROCID to confirm"
        )


def _is_taken_for_lightnings_rank() -> bool:
    """SLURM's tasks may be separate runs, but Lightning makes them the ranks of one."""
    under_lightning = "lightning" in sys.modules or "lightning_fabric" in sys.modules
    return under_lightning and _count("SLURM_PROCID") > 0


def _count(variable: str) -> int:
    return max(int(os.environ.get(variable) or 0), 0)


def get_world_size() -> int:
    """Return the number of ranks: the process group's, or before there is one, the launcher's `WORLD_SIZE`."""
    return group_size() if _in_group() else int(os.environ.get("WORLD_SIZE") or 1)


def group_size() -> int:
    """Return the number of ranks that a reduction reaches now: 1 without a process group."""
    return int(sys.modules["torch.distributed"].get_world_size()) if _in_group() else 1


def group_device(group: Any = None) -> str:
    """Return the type of device on which the process group exchanges numbers that start on the host."""
    pairs = sys.modules["torch.distributed"].get_backend_config(group).split(",")
    types = [str(pair.partition(":")[0]) for pair in pairs]
    return "cpu" if "cpu" in types else types[0]


def is_dtensor(value: Any) -> bool:
    """Return whether this is a `DTensor`, without the slow import: if that has not happened, nothing is one."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def barrier() -> None:
    """Wait until every rank has come here."""
    if _in_group():
        sys.modules["torch.distributed"].barrier()


def gather_objects(value: _T) -> list[_T]:
    """Return every rank's `value`, in the order of the ranks. Every one of them must call this."""
    values = [value] * group_size()
    if len(values) > 1:
        sys.modules["torch.distributed"].all_gather_object(values, value)
    return values


def all_reduce(tensor: _T, op: str = "SUM", group: Any = None) -> _T:
    """Combine a number or a tensor over the ranks of `group`, all by default. Every one of them must call this.

    `op` is SUM, PRODUCT, MIN, MAX, AND or OR. The argument is left as it was, and the result is on its device.
    """
    if not isinstance(op, str) or op not in _OPERATIONS:
        raise ValueError(f"op must be one of {', '.join(_OPERATIONS)}, not {op!r}")
    if not (isinstance(tensor, int | float) or hasattr(tensor, "detach")):
        raise TypeError(f"all_reduce takes a Python number or a tensor, not {type(tensor).__name__}")
    if not _in_group():
        return tensor
    torch = importlib.import_module("torch")
    given: Any = tensor
    is_number = isinstance(tensor, int | float)
    if is_number:
        dtype = torch.float64 if isinstance(tensor, float) else torch.int64
        given = torch.tensor(tensor, dtype=dtype)
    device = group_device(group) if given.is_cpu else given.device
    shared = given.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    operation = getattr(torch.distributed.ReduceOp, _OPERATIONS[op])
    torch.distributed.all_reduce(shared, operation, group)
    result: _T = shared.item() if is_number else shared.to(given.device)
    return result


def one_rank_only(rank: int = 0, with_barrier: bool = False) -> Callable[[Callable[_P, _T]], Callable[_P, _T | None]]:
    """Make a function run on one rank and return None on the others, which wait for it if `with_barrier`."""
    if not isinstance(rank, int):
        raise TypeError(f"rank must be an integer, not {rank!r}; as a decorator, write @one_rank_only()")

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T | None]:
        @functools.wraps(function)
        def on_one_rank(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
            result = function(*args, **kwargs) if get_rank() == rank else None
            if with_barrier:
                barrier()
            return result

        return on_one_rank

    return decorate
