"""Tensors, arrays, PIL images and matplotlib figures, into pictures."""

import io
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from trackhub.capture.limits import MAX_IMAGE_PIXELS

Channels = Literal["first", "last"] | None
DEPTHS = (1, 3, 4)


def snapshot_image(image: Any, channels: Channels) -> tuple[Callable[[], PIL.Image.Image], int]:
    """Copy an image now. Returns what makes the picture of it later, and the copy's size in bytes."""
    if hasattr(image, "savefig"):  # matplotlib is not safe on another thread.
        image.savefig(rendered := io.BytesIO(), format="png")
        image = PIL.Image.open(rendered)
    if isinstance(image, PIL.Image.Image):
        _check_pixels(image.height, image.width)
        if image.mode.startswith(("I", "F")):
            image = np.asarray(image)
        else:
            picture = image.convert("L" if image.mode in "1L" else "RGBA" if image.has_transparency_data else "RGB")
            return lambda: picture, 4 * picture.width * picture.height
    if not hasattr(image, "shape"):
        raise TypeError(f"a {type(image).__name__} is not a tensor, an array, a PIL image or a matplotlib figure")
    first = _has_channels_first(tuple(image.shape), channels, is_tensor=hasattr(image, "is_cpu"))
    size = 4 * math.prod(image.shape)
    if not hasattr(image, "is_cpu"):
        array = np.array(image)
        return lambda: _picture(array, first), size

    from trackhub.device import HostCopy

    copy = HostCopy(image.detach().float().clone() if image.is_floating_point() else image.detach().clone())
    return lambda: _picture(copy.wait().numpy(), first), size


def _has_channels_first(shape: tuple[int, ...], channels: Channels, *, is_tensor: bool) -> bool:
    if len(shape) == 2:
        _check_pixels(*shape)
        return False
    fits = {"first": len(shape) == 3 and shape[0] in DEPTHS, "last": len(shape) == 3 and shape[2] in DEPTHS}
    # Where both would fit, each library's habit decides.
    for choice in [channels] if channels else ["first", "last"] if is_tensor else ["last", "first"]:
        if fits[choice]:
            _check_pixels(*(shape[1:] if choice == "first" else shape[:2]))
            return choice == "first"
    raise ValueError(f"its shape is {shape}, and an image is HxW, CxHxW or HxWxC with 1, 3 or 4 channels")


def _check_pixels(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_IMAGE_PIXELS:
        raise ValueError(f"it is {height}x{width}, and the limit is 1 to {MAX_IMAGE_PIXELS:,} pixels")


def _picture(array: NDArray[Any], channels_first: bool) -> PIL.Image.Image:
    array = np.moveaxis(array, 0, -1) if channels_first else array
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    return PIL.Image.fromarray(np.ascontiguousarray(_as_bytes(array)))


def _as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Floats span 0 to 1 and integers 0 to 255. An image that goes outside that is stretched to fit, not clipped."""
    low, high = 0.0, 255.0 if array.dtype.kind in "iu" else 1.0
    array = array.astype(np.float64)
    finite = array[np.isfinite(array)]
    if finite.size and (finite.min() < low - 1e-3 or finite.max() > high + 1e-3):
        low, high = finite.min(), finite.max()
    return np.asarray((np.nan_to_num((array - low) / (high - low or 1)).clip(0, 1) * 255).round(), np.uint8)
