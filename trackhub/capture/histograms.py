"""Histograms, counted on the device that holds the values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackhub.capture.media.jobs import Stamp
from trackhub.capture.recorder import RECORD_BYTES, Deferred
from trackhub.device import Snapshot, widest_float
from trackhub.distributed import held_here
from trackhub.journal.records import Histogram

MAX_BINS = 512
PIECE = 1 << 22  # Bounds the working memory, whatever the tensor's size.


def count_values(values: Any, bins: int) -> Tensor:
    """Return the lowest and highest finite value, their sum and sum of squares, the counts, and the count of others.

    `torch.histc`, `bincount` and boolean indexing would each wait for the device.
    """
    tensor = _as_tensor(held_here(values))
    if tensor.is_complex() or not tensor.numel():
        raise ValueError("a histogram needs at least one value, and real ones")
    wide = widest_float(tensor.device)
    pieces = tensor.reshape(-1).split(PIECE)  # type: ignore[no-untyped-call]
    exact = tensor.dtype if tensor.is_floating_point() and tensor.element_size() > 1 else wide  # float64 is slow.
    low = torch.stack([piece.to(exact).nan_to_num(np.inf, np.inf, np.inf).min() for piece in pieces]).min().to(wide)
    high = torch.stack([piece.to(exact).nan_to_num(-np.inf, -np.inf, -np.inf).max() for piece in pieces]).max().to(wide)
    half_low, half_range = low / 2, high / 2 - low / 2  # Halving first keeps the width of the range finite.
    counts, sums = low.new_zeros(bins + 1, dtype=torch.int64), low.new_zeros(2)
    for piece in pieces:
        numbers = piece.to(wide)
        places = ((numbers / 2 - half_low) / half_range).nan_to_num(0.5) * bins  # One lone value lands in the middle.
        indices = places.clamp(0, bins - 1).long().masked_fill(~numbers.isfinite(), bins)
        counts = counts.scatter_add(0, indices, torch.ones_like(indices))
        finite = numbers.nan_to_num(0, 0, 0)
        sums = sums + torch.stack([finite.sum(), finite.square().sum()])
    return torch.cat([torch.stack([low, high]), sums, counts.to(wide)])


def read_later(summaries: Mapping[str, Tensor], stamp: Stamp) -> Deferred:
    """Start one device read for all the results of `count_values`, and return what makes their records."""
    keys, snapshot = list(summaries), Snapshot(list(summaries.values()))

    def resolve() -> list[Histogram]:
        return [_record(stamp._replace(key=key), numbers) for key, numbers in zip(keys, snapshot.wait(), strict=True)]

    size = sum(RECORD_BYTES + summary.numel() * summary.element_size() for summary in summaries.values())
    return Deferred(resolve, len(keys), size, snapshot.is_ready)


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to_dense() if values.is_sparse else values.detach()
    if np.ma.is_masked(values):
        values = values.compressed()
    if np.iscomplexobj(values):
        raise ValueError("a histogram needs real values")
    return torch.from_numpy(np.array(values, dtype=np.float64))


def _record(stamp: Stamp, summary: list[float]) -> Histogram:
    low, high, total, squares, *counts, non_finite = summary
    if low > high:  # No value was finite.
        low = high = 0.0
    if low == high:
        margin = max(0.5, abs(low) * 1e-6)
        low, high = low - margin, high + margin
    fractions = [index / len(counts) for index in range(len(counts) + 1)]
    edges = [low * (1 - fraction) + high * fraction for fraction in fractions]
    whole_counts = [int(count) for count in counts]
    return stamp.record(Histogram, edges, whole_counts, total, squares, int(non_finite))
