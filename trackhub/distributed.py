"""Ranks and reductions over `torch.distributed`; in a single process each is the obvious no-op."""

import functools
import importlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from trackhub.support.launchers import Task, current_task
from trackhub.support.notices import warn

__all__ = ["all_reduce", "barrier", "get_rank", "get_world_size", "one_rank_only"]

_OPERATIONS = {"SUM": "SUM", "PRODUCT": "PRODUCT", "MIN": "MIN", "MAX": "MAX", "AND": "BAND", "OR": "BOR"}
"""Our names for the reductions, and torch's."""

ROLL_CALL_SECONDS = 60.0

on_one_rank_alone: ContextVar[bool] = ContextVar("on_one_rank_alone", default=False)
"""Set while code runs that the other ranks do not, in which an exchange with them could only hang."""
_tasks_are_ranks = False
_keys_made: Counter[str] = Counter()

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
    task = current_task() if _tasks_are_ranks else None
    # Lightning's launcher sets no RANK and no node size, so past the first node this is right only in not being 0.
    return _count("NODE_RANK") + _count("LOCAL_RANK") or (task.index if task else 0)


def undecided_task() -> Task | None:
    """Return this process's place among a launcher's tasks, if nothing says yet whether they are one training."""
    is_decided = _in_group() or _tasks_are_ranks or os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
    return None if is_decided else current_task()


def learn_from_engine(engine: object) -> None:
    """Take the launcher's tasks for ranks if this engine does, as Lightning's knows before it has made a group."""
    global _tasks_are_ranks
    world_size = getattr(engine, "world_size", None)
    if isinstance(world_size, int) and world_size > 1:
        _tasks_are_ranks = True


def _count(variable: str) -> int:
    return max(int(os.environ.get(variable) or 0), 0)


def get_world_size() -> int:
    """Return the number of ranks: the process group's, or before there is one, the launcher's `WORLD_SIZE`."""
    return group_size() if _in_group() else int(os.environ.get("WORLD_SIZE") or 1)


def group_size() -> int:
    """Return the number of ranks that a reduction reaches now: 1 without a process group."""
    return int(sys.modules["torch.distributed"].get_world_size()) if _in_group() else 1


def group_device(group: Any = None) -> str:
    """Return the type of device on which the process group exchanges numbers, whatever device they start on.

    Ranks that chose by their own values could end up in different backends, and wait for each other.
    """
    config = sys.modules["torch.distributed"].get_backend_config(group)
    backends: dict[str, str] = dict(pair.split(":") for pair in config.split(","))
    # An accelerator with a backend of its own comes first: bringing its values to the host would wait for it.
    return next((device for device, backend in backends.items() if backend != backends.get("cpu")), "cpu")


def is_instance(value: Any, module: str, name: str) -> bool:
    """Like `isinstance`, without the slow import: if the module is not loaded, nothing is an instance."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: Any) -> bool:
    """Return whether this is a `DTensor`."""
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def is_fsdp1(module: Any) -> bool:
    """Return whether this is the older FSDP's wrapper."""
    return is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def is_fsdp2(module: Any) -> bool:
    """Return whether `fully_shard` was called on this module."""
    return is_instance(module, "torch.distributed.fsdp", "FSDPModule")


def held_here(value: Any) -> Any:
    """Return a replicated `DTensor` as a plain tensor, and any other value as it is. It involves no other rank.

    Raises `ValueError` for a `DTensor` of which this rank has only a part.
    """
    if not is_dtensor(value):
        return value
    if is_split(value):
        raise ValueError(
            f"it is a DTensor with the placements {list(value.placements)}, so this rank has only a part of it; "
            "call full_tensor() on every rank, or log it by an OutputHandler with every_rank=True"
        )
    return _arrived(value.detach().to_local())


def whole(value: Any) -> Any:
    """Return a `DTensor`'s global value as a plain tensor, and any other value as it is. Every rank must call this."""
    return _arrived(value.detach().full_tensor()) if is_dtensor(value) else value


def is_split(dtensor: Any) -> bool:
    """Return whether this rank has only a part of a `DTensor`: some of its elements, or one term of a sum."""
    placements = zip(dtensor.placements, dtensor.device_mesh.shape, strict=True)
    return any(ranks > 1 and not placement.is_replicate() for placement, ranks in placements)


def _arrived(tensor: Any) -> Any:
    """Return the plain tensor in the wrapper that torch puts around a collective's result."""
    return tensor.wait() if hasattr(tensor, "wait") else tensor


def key_value_store() -> Any:
    """Return the store through which the ranks met. Using it is no collective."""
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


def next_key(subject: str) -> str:
    """Return a new key in that store. The ranks' calls are matched by their subject, and then in order."""
    _keys_made[subject] += 1
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)  # torchrun's store outlives its workers.
    return f"trackhub/{restarts}/{subject}/{_keys_made[subject]}"


def all_meet(key: str, seconds: float) -> bool:
    """Wait until every rank is in this call with this key, and return whether that came about. It is no collective.

    A rank that gives up withdraws, and may try again. So either all ranks get True, or none does.
    """
    store, deadline = key_value_store(), time.monotonic() + seconds
    everyone, own = (1 << group_size()) - 1, 1 << get_rank()  # A bit for each rank.
    present = int(store.compare_set(key, "", "0"))
    while present != everyone:
        is_late = time.monotonic() >= deadline
        if is_late and not present & own:
            return False
        wanted = present & ~own if is_late else present | own
        if wanted == present:
            time.sleep(0.01)
        present = int(store.compare_set(key, str(present), str(wanted)))
    return True


class RollCall:
    """Finds out whether every rank runs some code that needs them all, without a collective that could hang.

    Each rank makes one with the same `name`. Those of one name are matched in the order in which they are first asked.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._answer: bool | None = None

    def all_came(self) -> bool:
        """Return the answer, which is the same on all ranks. Only the first call waits, and warns if it is no."""
        if group_size() == 1:
            return True
        if self._answer is None:
            self._answer = all_meet(next_key(self._name), ROLL_CALL_SECONDS)
            if not self._answer:
                warn(
                    f"{self._name} needs every rank, and some did not come within {ROLL_CALL_SECONDS:g} s, so it is "
                    "left out; make the logger and attach it on every rank"
                )
        return self._answer


def _require_other_ranks(operation: str, group: Any = None) -> None:
    if on_one_rank_alone.get() and sys.modules["torch.distributed"].get_world_size(group) > 1:
        raise RuntimeError(
            f"{operation} needs every rank, and this code runs on rank {get_rank()} alone, so it would hang; "
            "give an OutputHandler every_rank=True, or call it in the step or in an ordinary handler"
        )


def barrier() -> None:
    """Wait until every rank has come here."""
    if _in_group():
        _require_other_ranks("barrier")
        sys.modules["torch.distributed"].barrier()


def gather_objects(value: _T) -> list[_T]:
    """Return every rank's `value`, in the order of the ranks. Every one of them must call this."""
    values = [value] * group_size()
    if len(values) > 1:
        _require_other_ranks("gathering state")
        sys.modules["torch.distributed"].all_gather_object(values, value)
    return values


def all_reduce(tensor: _T, op: str = "SUM", group: Any = None) -> _T:
    """Combine a number or a tensor over the ranks of `group`, all by default. Every one of them must call this.

    `op` is SUM, PRODUCT, MIN, MAX, AND or OR. The argument is left as it was, and the result is on its device.
    A `DTensor` counts with its global value, and gives a plain tensor.
    """
    if not isinstance(op, str) or op not in _OPERATIONS:
        raise ValueError(f"op must be one of {', '.join(_OPERATIONS)}, not {op!r}")
    if not (isinstance(tensor, int | float) or hasattr(tensor, "detach")):
        raise TypeError(f"all_reduce takes a Python number or a tensor, not {type(tensor).__name__}")
    if not _in_group():
        return tensor
    torch = importlib.import_module("torch")
    _require_other_ranks("all_reduce", group)
    given: Any = whole(tensor)
    is_number = isinstance(tensor, int | float)
    if is_number:
        dtype = torch.float64 if isinstance(tensor, float) else torch.int64
        given = torch.tensor(tensor, dtype=dtype)
    kind = group_device(group)
    device = given.device if given.device.type == kind else kind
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
            # Without the barrier, the other ranks may be making the matching call in code of their own.
            token = on_one_rank_alone.set(with_barrier or on_one_rank_alone.get())
            try:
                result = function(*args, **kwargs) if get_rank() == rank else None
            finally:
                on_one_rank_alone.reset(token)
            if with_barrier:
                barrier()
            return result

        return on_one_rank

    return decorate
