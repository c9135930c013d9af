"""Tensors, arrays, PIL images and matplotlib figures, into PNG files. A batch becomes a grid."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from trackhub.capture.limits import MAX_IMAGE_PIXELS
from trackhub.distributed import held_here

Channels = Literal["first", "last"] | None
ValueRange = tuple[float, float]
Warn = Callable[[str], None]

DEPTHS = (1, 3, 4)
GRID_GAP = 2
OVERSHOOT = 0.05
"""Floats this far outside 0 to 1, as resampling or a model's output leaves them, are clipped and not stretched."""
BLOCK_ELEMENTS = 1 << 20
"""How many numbers are converted at a time, which bounds the working memory."""


class Pixels(NamedTuple):
    """A copy of one image, which the user can no longer change."""

    read: Callable[[], NDArray[Any]]
    """Waits for the device, and returns the array as H x W x C."""
    height: int
    width: int
    size: int


def copy_images(given: Any, channels: Channels, max_pixels: int = MAX_IMAGE_PIXELS) -> list[Pixels]:
    """Copy an image, or each image of a batch or a list. Nothing waits for a device."""
    if isinstance(given, list | tuple) and not given:
        raise ValueError("it is empty")
    if isinstance(given, list | tuple) and not isinstance(given[0], list | tuple | int | float):
        images: list[Pixels] = []
        height = width = 0
        for item in given:
            images += copy_images(item, channels, max_pixels)
            height, width = max(height, images[-1].height), max(width, images[-1].width)
            _check_size(len(images), height, width, max_pixels)
        return images
    if hasattr(given, "savefig"):  # matplotlib is not safe on another thread.
        width, height = given.get_size_inches() * given.dpi if hasattr(given, "dpi") else (1, 1)
        _check_size(1, int(height), int(width), max_pixels)
        rendered = io.BytesIO()
        given.savefig(rendered, format="png")
        given = PIL.Image.open(rendered)
    if isinstance(given, PIL.Image.Image):
        _check_size(1, given.height, given.width, max_pixels)
        return copy_images(np.asarray(_in_plain_mode(given)), "last", max_pixels)
    if not hasattr(given, "shape"):
        raise TypeError(f"a {type(given).__name__} is not a tensor, an array, a PIL image or a matplotlib figure")
    return _copy_array(given, channels, max_pixels)


def make_picture(images: Sequence[Pixels], value_range: ValueRange | None, warn: Warn) -> PIL.Image.Image:
    """Turn copies into one picture. A batch shares one scale, so that its images can be compared."""
    arrays = [image.read() for image in images]
    scaled = to_bytes(arrays, value_range, warn)
    tiles = [PIL.Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array) for array in scaled]
    return tiles[0] if len(tiles) == 1 else _grid(tiles)


def encode_png(picture: PIL.Image.Image, *, hurry: bool) -> bytes:
    file = io.BytesIO()
    picture.save(file, format="png", compress_level=0 if hurry else 3)
    return file.getvalue()


def grid_columns(count: int) -> int:
    return math.ceil(math.sqrt(count))


def to_bytes(arrays: Sequence[NDArray[Any]], value_range: ValueRange | None, warn: Warn) -> list[NDArray[np.uint8]]:
    """Scale arrays to 0 to 255. Without `value_range`, floats span 0 to 1 and integers 0 to 255, if they fit that."""
    if value_range is None and all(array.dtype == np.uint8 for array in arrays):
        return list(arrays)
    low, high, has_gaps = _extent([array for array in arrays if value_range or array.dtype != np.uint8])
    if has_gaps:
        warn("has masked, NaN or infinite values, which are shown as black or white")
    is_integer = all(array.dtype.kind in "iu" for array in arrays)
    scale = value_range or _guess_range(low, high, 255.0 if is_integer else 1.0, warn)
    return [array if array.dtype == np.uint8 and not value_range else _scaled(array, *scale) for array in arrays]


def _in_plain_mode(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode in ("L", "RGB", "RGBA") and "transparency" not in image.info:
        return image
    if image.mode.startswith(("I", "F")):
        return image
    if image.has_transparency_data:
        return image.convert("RGBA")
    return image.convert("L" if image.mode == "1" else "RGB")


def _copy_array(array: Any, channels: Channels, max_pixels: int) -> list[Pixels]:
    shape = tuple(array.shape)
    is_tensor = hasattr(array, "is_cpu")
    is_batch = len(shape) == 4
    count, image_shape = (shape[0], shape[1:]) if is_batch else (1, shape)
    is_first = _has_channels_first(image_shape, channels, is_tensor=is_tensor, given_shape=shape)
    height, width = image_shape[1:] if is_first else image_shape[:2]
    _check_size(count, height, width, max_pixels)
    read_all, size = copy_elements(array)

    def read(index: int) -> NDArray[Any]:
        image = read_all()[index] if is_batch else read_all()
        return np.moveaxis(image, 0, -1) if is_first else image.reshape(height, width, -1)

    return [Pixels(partial(read, index), height, width, size // count) for index in range(count)]


def copy_elements(array: Any) -> tuple[Callable[[], NDArray[Any]], int]:
    """Copy a tensor or array of real numbers now. Returns what waits for the copy, and its size in bytes."""
    if not hasattr(array, "is_cpu"):
        if np.dtype(array.dtype).kind not in "biuf":
            raise TypeError(f"it holds {array.dtype}, and not real numbers")
        copy = array.astype(np.float32).filled(np.nan) if np.ma.is_masked(array) else np.array(array)
        return lambda: copy, copy.nbytes

    from trackhub.device import HostCopy

    if array.is_complex():
        raise TypeError("it is complex")
    tensor = held_here(array).detach()
    is_narrow_float = tensor.is_floating_point() and tensor.element_size() < 4  # numpy has no bfloat16.
    tensor = tensor.float() if is_narrow_float else tensor.clone()
    host_copy = HostCopy(tensor)
    return cache(lambda: host_copy.wait().numpy()), tensor.numel() * tensor.element_size()


def _has_channels_first(
    shape: tuple[int, ...], channels: Channels, *, is_tensor: bool, given_shape: tuple[int, ...]
) -> bool:
    if len(shape) == 2:
        return False
    if len(shape) == 3:
        fits_first = shape[0] in DEPTHS and channels != "last"
        fits_last = shape[2] in DEPTHS and channels != "first"
        if fits_first and fits_last:
            return is_tensor  # Each library's habit decides.
        if fits_first or fits_last:
            return fits_first
    raise ValueError(
        f"its shape is {given_shape}, and an image is HxW, CxHxW or HxWxC with 1, 3 or 4 channels; "
        "a batch has one more dimension before those three"
    )


def _check_size(count: int, height: int, width: int, max_pixels: int) -> None:
    if not 0 < count * height * width <= max_pixels:
        size = f"{height}x{width}" if count == 1 else f"{count} images of {height}x{width}"
        raise ValueError(f"it is {size}, and the limit is 1 to {max_pixels:,} pixels")


def _blocks(array: NDArray[Any]) -> Iterator[slice]:
    rows = max(1, BLOCK_ELEMENTS // array[0].size)
    return (slice(start, start + rows) for start in range(0, len(array), rows))


def _extent(arrays: Sequence[NDArray[Any]]) -> tuple[float, float, bool]:
    """Return the lowest and the highest finite value, and whether there is any other."""
    low, high, has_gaps = math.inf, -math.inf, False
    for array in arrays:
        for rows in _blocks(array):
            block = array[rows]
            is_finite = np.isfinite(block)
            if not is_finite.all():
                block, has_gaps = block[is_finite], True
            if block.size:
                low, high = min(low, float(block.min())), max(high, float(block.max()))
    return low, high, has_gaps


def _guess_range(low: float, high: float, full: float, warn: Warn) -> ValueRange:
    margin = OVERSHOOT if full == 1 else 0
    if low >= -margin and high <= full + margin:
        return 0.0, full
    if low == high:
        warn(f"is {low:g} all over, outside 0 to {full:g}, and is clipped; pass value_range to set its scale")
        return 0.0, full
    warn(
        f"spans {low:.3g} to {high:.3g}, outside 0 to {full:g}, so each one is stretched from its own lowest to its "
        "highest value; pass value_range for a fixed scale"
    )
    return low, high


def _scaled(array: NDArray[Any], low: float, high: float) -> NDArray[np.uint8]:
    result = np.empty(array.shape, np.uint8)
    for rows in _blocks(array):
        with np.errstate(all="ignore"):
            fractions = (array[rows].astype(np.float64) - low) / (high - low)
        result[rows] = (np.nan_to_num(fractions, copy=False).clip(0, 1) * 255).round()
    return result


def _grid(tiles: list[PIL.Image.Image]) -> PIL.Image.Image:
    columns = grid_columns(len(tiles))
    rows = math.ceil(len(tiles) / columns)
    cell_width = max(tile.width for tile in tiles) + GRID_GAP
    cell_height = max(tile.height for tile in tiles) + GRID_GAP
    mode = max((tile.mode for tile in tiles), key=len)  # L, RGB or RGBA: the longest can hold the others.
    grid = PIL.Image.new(mode, (columns * cell_width - GRID_GAP, rows * cell_height - GRID_GAP))
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        grid.paste(tile.convert(mode), (column * cell_width, row * cell_height))
    return grid
