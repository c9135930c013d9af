"""The example that a `DistributedSampler` repeats to even out the ranks, and which must not count twice."""

import copy
from collections.abc import Mapping, MutableMapping
from numbers import Number
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler

from trackhub.engine.state import State


class Padding(NamedTuple):
    """The last example of this rank's last batch: how many batches there are, and the size of that one."""

    batches: int
    batch_size: int

    def is_in(self, state: State) -> bool:
        """Return whether the engine's current batch is that one, and still has that example."""
        return state.iteration % self.batches == 0 and state.batch is not getattr(state, "_unpadded_batch", self)

    def remove_from_batch(self, state: State) -> None:
        """Take the example out before the step, unless it is the only one: a sharded model needs every rank's call."""
        if self.is_in(state) and self.batch_size > 1:
            batch = self.removed_from(state.batch)
            if batch is not state.batch:
                state.batch = state._unpadded_batch = batch

    def removed_from(self, output: Any) -> Any:
        """Return a batch or an output without its last example, or as it is unless each part has a row for each."""
        try:
            if isinstance(output, list | tuple):  # Even if it is as long as the batch, these are its parts.
                return _rebuilt(output, [self._trimmed(part) for part in output])
            return self._trimmed(output)
        except ValueError:
            return output

    def _trimmed(self, part: Any) -> Any:
        if isinstance(part, Mapping):
            trimmed = copy.copy(part) if isinstance(part, MutableMapping) else {}
            trimmed.update({key: self._trimmed(item) for key, item in part.items()})
            return trimmed
        if part is None or isinstance(part, Number | str) or getattr(part, "ndim", None) == 0:
            return part
        if hasattr(part, "ndim") and len(part) == self.batch_size:
            return part[:-1]
        if not isinstance(part, list | tuple):
            raise ValueError("this part has no row for each example")
        are_batches = all(getattr(item, "ndim", 0) and len(item) == self.batch_size for item in part)
        if len(part) == self.batch_size and not are_batches and not hasattr(part, "_make"):
            return part[:-1]
        return _rebuilt(part, [self._trimmed(item) for item in part])


def padding_of(state: State) -> Padding | None:
    """Return where this rank's share of the engine's data is padded, if it is."""
    loader = state.dataloader
    batcher: Any = getattr(loader, "batch_sampler", None)
    sampler: Any = getattr(batcher or loader, "sampler", None)
    if getattr(type(sampler), "__iter__", None) is not DistributedSampler.__iter__:
        return None
    examples = len(sampler)
    if (examples - 1) * sampler.num_replicas + sampler.rank < len(sampler.dataset):
        return None
    if batcher is None:
        return Padding(examples, 1)
    if type(batcher) is not BatchSampler or (batcher.drop_last and examples % batcher.batch_size):
        return None
    return Padding(len(batcher), examples % batcher.batch_size or batcher.batch_size)


def _rebuilt(original: Any, parts: list[Any]) -> Any:
    return getattr(original, "_make", type(original))(parts)
