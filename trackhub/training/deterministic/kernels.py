"""torch's switches for deterministic GPU kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_is_wanted = ContextVar("deterministic_kernels", default=True)


def use_deterministic_kernels() -> None:
    """Turn them on if there is a GPU, unless `kernel_choice` says not to. A stricter setting of the user's stays."""
    if _is_wanted.get() and torch.cuda.is_available():
        torch.backends.cudnn.benchmark = False
        if not torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(True, warn_only=True)


@contextmanager
def kernel_choice(deterministic: bool | None) -> Iterator[None]:
    """Choose the kernels inside the block, and then put torch's flags back.

    None leaves it to `use_deterministic_kernels`, and False turns that off. True also makes attention deterministic,
    which torch does only where an operation with no such kernel is an error.
    """
    benchmark = torch.backends.cudnn.benchmark
    before = _flags()
    token = _is_wanted.set(deterministic is not False)
    try:
        if deterministic:
            torch.use_deterministic_algorithms(True)
        yield
    finally:
        _is_wanted.reset(token)
        torch.backends.cudnn.benchmark = benchmark
        if _flags() != before:  # Setting them imports torch's compiler.
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def _flags() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
