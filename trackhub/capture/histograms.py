"""Histograms, counted on the device that holds the values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trackhub.capture.recorder import Later
from trackhub.device import Snapshot, widest_float
from trackhub.journal.records import Histogram, Record

MAX_BINS = 512
PIECE = 1 << 22  # Bounds the working memory, whatever the tensor's size.


def summarize(values: Any, bins: int) -> Tensor:
    """The lowest and highest finite value, their sum and sum of squares, the counts, and the count of the rest.

    `torch.histc`, `bincount` and boolean indexing would each wait for the device.
    """
    tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=np.float64))
    if tensor.is_complex() or not tensor.numel():
        raise ValueError("a histogram needs at least one value, and real ones")
    wide = widest_float(tensor.device)
    pieces = (tensor.to_dense() if tensor.is_sparse else tensor).reshape(-1).split(PIECE)  # type: ignore[no-untyped-call]
    low = torch.stack([piece.to(wide).nan_to_num(np.inf, np.inf, np.inf).min() for piece in pieces]).min()
    high = torch.stack([piece.to(wide).nan_to_num(-np.inf, -np.inf, -np.inf).max() for piece in pieces]).max()
    counts, sums = low.new_zeros(bins + 1, dtype=torch.int64), low.new_zeros(2)
    for piece in pieces:
        numbers = piece.to(wide)
        # Halving first keeps the width of the range finite; one lone value lands in the middle.
        places = ((numbers / 2 - low / 2) / (high / 2 - low / 2)).nan_to_num(0.5) * bins
        indices = places.clamp(0, bins - 1).long().masked_fill(~numbers.isfinite(), bins)
        counts = counts.scatter_add(0, indices, torch.ones_like(indices))
        finite = numbers.nan_to_num(0, 0, 0)
        sums = sums + torch.stack([finite.sum(), finite.square().sum()])
    return torch.cat([torch.stack([low, high]), sums, counts.to(wide)])


def read_later(summaries: Mapping[str, Tensor], step: int, now: float) -> Later:
    """One device read, however many histograms."""
    keys, snapshot = list(summaries), Snapshot(list(summaries.values()))

    def resolve() -> list[Record]:
        return [_record(key, step, now, numbers) for key, numbers in zip(keys, snapshot.wait(), strict=True)]

    return Later(resolve, len(keys), snapshot.is_ready)


def _record(key: str, step: int, now: float, summary: list[float]) -> Histogram:
    low, high, total, squares, *counts, non_finite = summary
    if low > high:  # No value was finite.
        low = high = 0.0
    if low == high:
        margin = max(0.5, abs(low) * 1e-6)
        low, high = low - margin, high + margin
    fractions = [index / len(counts) for index in range(len(counts) + 1)]
    edges = [low * (1 - fraction) + high * fraction for fraction in fractions]
    return Histogram(now, key, step, edges, [int(count) for count in counts], total, squares, int(non_finite))
