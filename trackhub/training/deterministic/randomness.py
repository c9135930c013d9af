"""The global random generators of Python, numpy and torch, handled as one."""

import functools
import hashlib
import random
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

P = ParamSpec("P")
R = TypeVar("R")


def manual_seed(seed: int) -> None:
    """Seed Python, numpy and torch, on every device."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    accelerator = _accelerator()
    if accelerator not in (None, "cuda"):
        torch.manual_seed(seed)
        return
    # Far cheaper than torch.manual_seed, which notes a stack trace for each kind of device that it cannot seed yet.
    torch.default_generator.manual_seed(seed)
    if accelerator:
        torch.cuda.manual_seed_all(seed)


@functools.cache
def _accelerator() -> str | None:
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return device.type if device else None


def derive_seed(*parts: int | str) -> int:
    """Return a seed that depends on its parts alone. Stored runs resume through it, so it must never change."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "big")


def get_random_state() -> list[Any]:
    """Return the states of Python, torch, numpy and the GPUs, in types that `weights_only` loads."""
    name, keys, *rest = np.random.get_state()
    states = [random.getstate(), torch.get_rng_state(), (name, np.asarray(keys).tolist(), *rest)]
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        if torch.cuda.device_count() > 1:  # The current one's comes last, as it may have another number on a resume.
            states.append({"cuda": torch.cuda.get_rng_state_all()})
        states.append(torch.cuda.get_rng_state())
    elif _accelerator() == "mps":
        states.append({"mps": torch.mps.get_rng_state()})
    return states


def set_random_state(states: Sequence[Any]) -> None:
    """Restore what `get_random_state` returned."""
    python_state, torch_state, numpy_state, *device_states = states
    random.setstate(python_state)
    torch.set_rng_state(torch_state.cpu())
    np.random.set_state(numpy_state)
    for state in device_states:
        if isinstance(state, torch.Tensor):
            if torch.cuda.is_available():
                torch.cuda.set_rng_state(state.cpu())
        elif "cuda" in state:
            for index, of_device in enumerate(state["cuda"][: torch.cuda.device_count()]):
                torch.cuda.set_rng_state(of_device.cpu(), index)
        elif _accelerator() == "mps":
            torch.mps.set_rng_state(state["mps"].cpu())


def keep_random_state(func: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function so that its random draws and seeding leave no trace, even if it raises."""

    @functools.wraps(func)
    def keeping(*args: P.args, **kwargs: P.kwargs) -> R:
        states = get_random_state()
        try:
            return func(*args, **kwargs)
        finally:
            set_random_state(states)

    return keeping
