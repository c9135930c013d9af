"""Batches of images and videos, laid out as TensorBoard and W&B lay them out. Nothing waits for a device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(values: Any) -> Tensor:
    """Return a tensor, array or nested list as a tensor without a gradient."""
    if isinstance(values, Tensor):
        return values.detach()
    return torch.from_numpy(np.array(values))


def tiled(batch: Tensor, rows: int, columns: int) -> Tensor:
    """Join N x ... x H x W into one picture, row by row, with black in the cells that are left over."""
    blanks = batch.new_zeros(rows * columns - len(batch), *batch.shape[1:])
    cells = torch.cat([batch, blanks])
    return torch.cat([torch.cat(list(row), dim=-1) for row in cells.split(columns)], dim=-2)  # type: ignore[no-untyped-call]


def tiled_videos(videos: Tensor) -> Tensor:
    """Join N x T x C x H x W into T x C x H x W, in a grid whose sides are powers of two."""
    count = len(videos)
    rows = 2 ** ((count.bit_length() - 1) // 2)
    cells = 2 ** (count - 1).bit_length()
    return tiled(videos, rows, cells // rows)
