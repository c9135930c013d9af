"""How far a run goes and where it stands: the arithmetic on `State`, and its checks."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from trackhub.engine.state import State
from trackhub.support.notices import warn


def length_of(data: Any) -> int | None:
    """Return `len(data)`, or None if it has no length."""
    try:
        return len(data)
    except TypeError:  # A DataLoader has `__len__` even when its dataset does not.
        return None


def is_finished(state: State) -> bool:
    """Return whether the counters have reached the run's limit."""
    if state.max_iters is not None and state.iteration >= state.max_iters:
        return True
    if state.max_epochs is None:
        return False
    if state.epoch >= state.max_epochs:
        return True
    return state.epoch_length is not None and state.iteration >= state.epoch_length * state.max_epochs


def done_in_next_epoch(state: State) -> int:
    """Return how many iterations of epoch `state.epoch + 1` lie behind: more than 0 only on a mid-epoch resume."""
    if not state.epoch_length:
        return 0 if state.epoch else state.iteration
    if state.iteration <= state.epoch * state.epoch_length:
        return 0
    return state.iteration % state.epoch_length


def set_limit(state: State, max_epochs: int | None, max_iters: int | None) -> None:
    """Give a new run its limit, which is one epoch if `run` was given none."""
    state.max_iters = max_iters
    if max_iters is None:
        state.max_epochs = max_epochs or 1
    else:
        state.max_epochs = None


def move_limit(state: State, max_epochs: int | None, max_iters: int | None) -> None:
    """Check the limits given to `run`, and give them to a run that has been planned before."""
    if max_epochs is not None and max_iters is not None:
        raise ValueError("give max_epochs or max_iters, not both")
    if max_epochs is not None:
        _move_limit(state, "max_epochs", max_epochs, reached=state.epoch, other="max_iters")
    if max_iters is not None:
        _move_limit(state, "max_iters", max_iters, reached=state.iteration, other="max_epochs")


def _move_limit(state: State, name: str, limit: int, reached: int, other: str) -> None:
    if getattr(state, other) is not None:
        raise ValueError(f"this run is limited by {other}; to use {name}, first set engine.state.{other} = None")
    if getattr(state, name) is None:
        _check_limit(name, limit, reached=0)
    else:
        _check_limit(name, limit, reached)
        setattr(state, name, limit)


def _check_limit(name: str, limit: int | None, reached: int) -> None:
    if limit is None:
        return
    if limit < 1:
        raise ValueError(f"{name} must be at least 1, not {limit}")
    if limit < reached:
        raise ValueError(
            f"{name} is {limit}, but the run has reached {reached}; to start over, set engine.state.{name} = None"
        )


def whole_epoch_length(given: int | None) -> int | None:
    """Round up a length such as `len(data) / 2`, which no count of iterations would ever equal."""
    if given is None or not given % 1 > 0:
        return given
    warn(f"epoch_length is {given}, and is taken as {math.ceil(given)}; give a whole number, as // does")
    return math.ceil(given)


def choose_epoch_length(data: Iterable[Any] | None, given: int | None, known: int | None) -> int | None:
    """Return the length given to `run`, or else the data's, or else the last run's. None: the first pass will tell."""
    candidates = (given, length_of(data), known)
    length = next((each for each in candidates if each is not None), None)
    if length is None and data is None:
        raise ValueError("a run without data needs epoch_length")
    if length is not None and length < 1:
        raise ValueError(f"an epoch needs at least one iteration, but the data or epoch_length gives {length}")
    return length


def restore(state: State, saved: Mapping[str, Any], user_keys: Iterable[str]) -> None:
    """Set the counters and user keys from a state dict, all or nothing."""
    _check_keys(saved, user_keys)
    length = saved["epoch_length"]
    is_missing = length is None and saved.get("epoch")
    if is_missing or (length is not None and length < 1):
        raise ValueError(f"the state dict's epoch_length must be at least 1, not {length}")
    iteration = saved["iteration"] if "iteration" in saved else saved["epoch"] * (length or 0)
    epoch = iteration // length if length else 0
    _check_limit("max_epochs", saved.get("max_epochs"), epoch)
    _check_limit("max_iters", saved.get("max_iters"), iteration)

    state.iteration = iteration
    state.epoch = epoch
    state.epoch_length = length
    state.max_epochs = saved.get("max_epochs")
    state.max_iters = saved.get("max_iters")
    for key in user_keys:
        setattr(state, key, saved[key])


def _check_keys(saved: Mapping[str, Any], user_keys: Iterable[str]) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"an engine's state dict is a mapping, not {type(saved).__name__}")
    for key in ("epoch_length", *user_keys):
        if key not in saved:
            raise ValueError(f"the state dict lacks {key!r}; it has {list(saved)}")
    for first, second in (("iteration", "epoch"), ("max_epochs", "max_iters")):
        if (first in saved) == (second in saved):
            raise ValueError(f"the state dict needs exactly one of {first!r} and {second!r}; it has {list(saved)}")
