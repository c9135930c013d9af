"""Each batch's scalars and times, and their means over an epoch."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from time import perf_counter
from typing import Any

from torch.utils._pytree import tree_leaves

from trackhub.distributed import all_reduce, gather_objects, get_rank, whole
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.experiment.model import COUNTS
from trackhub.loggers.setup.outputs import scalars_of
from trackhub.support.trees import flattened
from trackhub.training.metrics.base import NotComputableError
from trackhub.training.metrics.padding import padding_of
from trackhub.training.metrics.weighted import WeightedMean

Totals = dict[str, tuple[float, int]]
"""For each name, the sum over examples and their number."""


def named_scalars(output: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the scalars of a model's output, with nested names joined by `/`."""
    # The predictions for a batch of one example have one element too, so whatever has a dimension is left out.
    dimensionless = {
        name: whole(value) for name, value in flattened(output, separator="/") if not getattr(value, "ndim", 0)
    }
    return {name: value for name, value in scalars_of(dimensionless).items() if not isinstance(value, Mapping)}


def size_of(batch: Any) -> int:
    """Return the length of the batch's first tensor, or else of its first list."""
    if isinstance(batch, Mapping):
        parts = list(batch.values())
    elif isinstance(batch, list | tuple):
        parts = list(batch)
    else:
        parts = [batch]
    for leaf in tree_leaves(parts):
        if getattr(leaf, "ndim", 0):
            return len(leaf)
        if isinstance(leaf, Mapping):
            return size_of(leaf)
    lists = [part for part in parts if isinstance(part, list | tuple)]
    return len(lists[0] if lists else parts)


class Meter:
    """Keeps a mean for each scalar that an engine outputs, and puts them in `state.metrics` after each epoch."""

    def __init__(self, engine: Engine) -> None:
        self.latest: dict[str, Any] = {}
        """The scalars and times of the latest batch."""
        self._means: defaultdict[str, WeightedMean] = defaultdict(WeightedMean)
        self._asked_at = 0.0
        self._loaded_at = 0.0
        engine.add_event_observer(Events.GET_BATCH_STARTED, self._note_asked)
        engine.add_event_handler(Events.GET_BATCH_COMPLETED, self._note_loaded)
        engine.add_event_handler(Events.STARTED, self._reset_unless_resumed)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add_batch)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._publish)

    def state_dict(self) -> Totals:
        """Return the totals of all ranks together, so that any number of ranks can go on. All must call this."""
        totals = {}
        for name in self._names_on_any_rank():
            total, count = self._means[name].totals()
            totals[name] = all_reduce(total), int(all_reduce(count))
        return totals

    def load_state_dict(self, state: Totals) -> None:
        """Go on from the totals, which only rank 0 takes, or they would count once for each rank."""
        self._means.clear()
        if get_rank() == 0:
            for name, (total, count) in state.items():
                self._means[name].add_totals(total, count)

    def _note_asked(self) -> None:
        self._asked_at = perf_counter()

    def _note_loaded(self) -> None:
        self._loaded_at = perf_counter()

    def _reset_unless_resumed(self, engine: Engine) -> None:
        if engine.state.iteration == 0:
            self._means.clear()

    def _add_batch(self, engine: Engine) -> None:
        times = {"time/load": self._loaded_at - self._asked_at, "time/process": perf_counter() - self._loaded_at}
        output = dict(engine.state.output)
        counts = output.pop(COUNTS, {})
        self.latest = named_scalars(output) | times
        size, padding = size_of(engine.state.batch), padding_of(engine.state)
        is_only_padding = padding is not None and padding.batch_size == 1 and padding.is_in(engine.state)
        if size and not is_only_padding:
            for name, value in self.latest.items():
                self._means[name].update((value, counts.get(name, size)))

    def _publish(self, engine: Engine) -> None:
        for name in self._names_on_any_rank():
            with suppress(NotComputableError):  # Every target was padding.
                engine.state.metrics[name] = self._means[name].compute()
        self._means.clear()

    def _names_on_any_rank(self) -> list[str]:
        """Return the same names in the same order on every rank: a model need not give each name in each batch."""
        return list(dict.fromkeys(name for names in gather_objects(list(self._means)) for name in names))
