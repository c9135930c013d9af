"""Passes over data that can be entered at any batch, because each batch's randomness depends on its number alone."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from trackhub.training.deterministic.randomness import derive_seed, manual_seed

T = TypeVar("T")


@dataclass(frozen=True)
class Pass:
    """One pass over the data: it began after iteration `start`, and its first `skip` batches are done with."""

    seed: int
    start: int
    skip: int

    def draw(self, items: Iterable[T]) -> Iterator[T]:
        """Draw each item under its own seed. Skipped ones are drawn too, since later ones may depend on them."""
        manual_seed(derive_seed(self.seed, "pass", self.start))
        iterator = iter(items)
        for index in count():
            manual_seed(derive_seed(self.seed, "draw", self.start + index))
            try:
                drawn = [next(iterator)]
            except StopIteration:
                return
            if index >= self.skip:
                yield drawn.pop()  # Popped, so that a batch is not kept alive while the next one loads.


def _seed_worker(seed: int, indices: T) -> T:
    manual_seed(seed)
    return indices


@dataclass
class _ForWorker:
    """A batch's indices, which seed the worker that unpickles them: it does so just before it loads the batch.

    Unlike a wrapper around the dataset, this leaves `get_worker_info().dataset` as the user knows it.
    """

    seed: int
    indices: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self.seed, self.indices)


class _PassSampler:
    """Stands in for a loader's sampler, and yields the indices that are left of the `current` pass."""

    current: Pass

    def __init__(self, sampler: Any, for_workers: bool) -> None:
        self._sampler = sampler
        self._for_workers = for_workers

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        current = self.current
        for number, indices in enumerate(current.draw(self._sampler), current.start + current.skip):
            if self._for_workers:
                yield _ForWorker(derive_seed(current.seed, "load", number), indices)
            else:
                yield indices


def samplers_of(data: Any) -> list[Any]:
    """Return everything in a loader that may decide its order."""
    batch_sampler = getattr(data, "batch_sampler", None)
    found = (getattr(data, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
    return [sampler for sampler in found if sampler is not None]


class SeededPasses:
    """Makes the passes over one source of data. A map-style DataLoader skips indices, and loads no skipped batch."""

    def __init__(self, data: Iterable[Any]) -> None:
        self.data = data
        self._indexed: tuple[DataLoader[Any], _PassSampler] | None = None
        if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
            name = "sampler" if data.batch_sampler is None else "batch_sampler"
            sampler = _PassSampler(getattr(data, name), for_workers=data.num_workers > 0)
            # A copy leaves the user's loader as it was; DataLoader refuses a new sampler through setattr.
            loader = copy.copy(data)
            vars(loader).update({name: sampler, "_iterator": None})
            self._indexed = loader, sampler

    def batches(self, current: Pass) -> Iterator[Any]:
        """Return the batches that are left of a pass."""
        if self._indexed is None:
            self._seed_generators(current, [self.data, *samplers_of(self.data)])
            return current.draw(self.data)
        loader, sampler = self._indexed
        self._seed_generators(current, samplers_of(self.data))
        # Persistent workers draw from the loader's generator in the first pass only, which would shift a shared one.
        loader.generator = torch.Generator().manual_seed(derive_seed(current.seed, "workers"))
        sampler.current = current
        return iter(loader)

    @staticmethod
    def _seed_generators(current: Pass, owners: list[Any]) -> None:
        for owner in owners:
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(derive_seed(current.seed, "generator", current.start))
