"""What a checkpoint may hold: all that `weights_only=True` loads, and numpy's arrays."""

import copy
import io
import pickle
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trackhub.checkpoints.layout import by_name
from trackhub.support.trees import leaves

_NUMPY_PARTS: list[Any] = [
    np.ndarray,
    np.dtype,
    np.empty(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *(getattr(np.dtypes, name) for name in np.dtypes.__all__),
]
_allowing = threading.RLock()  # torch has one list of what is allowed for all threads.


def load(file: Any, **options: Any) -> Any:
    """Call `torch.load`, which runs no code from the file."""
    with _allowing:
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([part for part in _NUMPY_PARTS if part not in allowed]):
            return torch.load(file, weights_only=True, **options)


def require_loadable(checkpoint: Any, filename: str, save_options: Mapping[str, Any]) -> None:
    """Raise `TypeError` unless the checkpoint would load again. It is tried in memory, without its tensors."""
    tensors = [leaf for _, leaf in leaves(by_name(checkpoint)) if isinstance(leaf, torch.Tensor)]
    samples = {type(tensor): tensor for tensor in sorted(tensors, key=torch.numel, reverse=True)}
    stand_ins = {id(tensor): None for tensor in tensors}
    subclasses = [tensor for kind, tensor in samples.items() if kind not in (torch.Tensor, torch.nn.Parameter)]
    trial = io.BytesIO()
    try:
        torch.serialization.save([copy.deepcopy(checkpoint, stand_ins), subclasses], trial, **save_options)
        trial.seek(0)
        load(trial, map_location="cpu")
    except (pickle.PickleError, AttributeError, TypeError) as error:
        cause = str(error.__context__ if isinstance(error, pickle.UnpicklingError) and error.__context__ else error)
        raise TypeError(
            f"{filename} is not saved, since it could not be resumed: {cause.partition('. ')[0]}. Keep state dicts to "
            "tensors, arrays and plain values, or use torch.serialization.add_safe_globals"
        ) from None
