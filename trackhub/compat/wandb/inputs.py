"""The data of images and histograms, made fit to be stored. The real package's classes get the same."""

from typing import Any

import numpy as np
import PIL.Image

from trackhub.capture.media.images import copy_images, make_picture
from trackhub.support.notices import WarnOnce

BRIGHTEST_BYTE = 255
DARKEST_PICTURE = 50
"""If no value reaches this, they are not on the scale of bytes: a picture on that one would look black."""
_warn = WarnOnce()


def range_of(lowest: float, highest: float, *, is_integer: bool) -> tuple[float, float] | None:
    """Return the values of black and white for pixels that are not bytes. None leaves them to the logger's rule."""
    if lowest >= 0 and DARKEST_PICTURE <= highest <= BRIGHTEST_BYTE:
        return 0, BRIGHTEST_BYTE
    return (0, highest) if is_integer and lowest >= 0 and 0 < highest < DARKEST_PICTURE else None


def picture_of(given: Any) -> PIL.Image.Image:
    """Return an array, a tensor, a figure or a PIL image as a picture of its own."""
    copies = copy_images(given, None)
    arrays = [copy.read() for copy in copies]
    lowest, highest = min(array.min() for array in arrays), max(array.max() for array in arrays)
    kind = arrays[0].dtype
    value_range = None if kind == np.uint8 else range_of(lowest, float(highest), is_integer=kind.kind in "iu")
    return make_picture(copies, value_range, _warn_of_pixels)


def visible_picture(given: Any) -> Any:
    """Return an array or a tensor as a picture, and anything else as it is."""
    try:
        return picture_of(given) if hasattr(given, "shape") else given
    except (TypeError, ValueError):  # The real class takes a few more shapes.
        return given


def finite_numbers(sequence: Any) -> Any:
    """Return the finite values of a sequence, an array or a tensor."""
    if sequence is None:
        return None
    values = sequence.detach().cpu().double() if hasattr(sequence, "detach") else sequence
    numbers = np.asarray(values, np.float64).reshape(-1)
    return numbers[np.isfinite(numbers)]


def _warn_of_pixels(trouble: str) -> None:
    _warn(f"a wandb.Image {trouble.partition(';')[0]}; give it values from 0 to 1, or from 0 to 255", "pixels")
