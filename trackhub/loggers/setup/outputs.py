"""The single numbers in a step's output."""

from collections.abc import Mapping
from typing import Any

from trackhub.capture.scalars import is_scalar
from trackhub.distributed import held_here, is_dtensor, is_split


def scalars_of(output: Any) -> dict[Any, Any]:
    """Return the single numbers in a step's output, by name. It often holds predictions too, which are left out."""
    scalars = {key: scalars_in(value) for key, value in by_name(output).items()}
    return {key: value for key, value in scalars.items() if value is not None}


def copied(value: Any) -> Any:
    """Return scalars that stay as they are when a compiled model, or the user, writes to their memory again."""
    if isinstance(value, dict):
        return {key: copied(item) for key, item in value.items()}
    if is_dtensor(value) and is_split(value):  # Even a copy may be a collective.
        return value
    if hasattr(value, "clone"):
        return held_here(value).detach().clone()
    return value.copy() if hasattr(value, "copy") else value


def scalars_in(value: Any) -> Any:
    """Return a single number, the single numbers of a mapping, or None for anything else."""
    if getattr(value, "is_cpu", False) and (not value.ndim or value.numel() == 1):
        return value if hasattr(value, "device_mesh") else value.item()  # A DTensor's item may be one rank's part.
    if is_scalar(value):
        return value
    return scalars_of(value) if isinstance(value, Mapping) else None


def by_name(output: Any) -> Mapping[Any, Any]:
    """Return an output as a mapping. One that is none is the loss."""
    is_tensor = hasattr(type(output), "is_cpu")  # Asking whether a tensor is a Mapping is slow.
    if not is_tensor and isinstance(output, Mapping):
        return output
    return {"loss": output}
