"""Follows one engine: each batch's scalars and times, their epoch means, and the lines on the console."""

from collections.abc import Mapping
from numbers import Real
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trackhub.device import ReadQueue, widest_float
from trackhub.distributed import get_rank, group_size
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.support.notices import printable

Totals = dict[str, tuple[Any, int]]
"""For each name, the sum over examples and their number."""


def scalars_of(output: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Only tensors with no dimension count: the predictions for a batch of one example are no scalar."""
    scalars = {}
    for name, value in output.items():
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.ndim == 0):
            scalars[f"{prefix}{name}"] = value
        elif isinstance(value, Mapping):
            scalars.update(scalars_of(value, f"{prefix}{name}/"))
    return scalars


def size_of(batch: Any) -> int:
    """The length of the batch's first tensor, or else of its first list."""
    parts = (
        list(batch.values()) if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else [batch]
    )
    for leaf in tree_leaves(parts):
        if getattr(leaf, "ndim", 0):
            return len(leaf)
        if isinstance(leaf, Mapping):
            return size_of(leaf)
    return next((len(part) for part in parts if isinstance(part, list | tuple)), len(parts))


class Meter:
    """Keeps the sums on the batches' device, and publishes the means over all ranks in `state.metrics`."""

    def __init__(self, engine: Engine) -> None:
        self.latest: dict[str, Any] = {}
        self._totals: Totals = {}
        self._marks = dict.fromkeys(["asked", "loaded"], 0.0)
        engine.add_event_observer(Events.GET_BATCH_STARTED, self._mark, "asked")
        engine.add_event_handler(Events.GET_BATCH_COMPLETED, self._mark, "loaded")
        engine.add_event_handler(Events.STARTED, self._forget_unless_resumed)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add_batch)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._publish)

    def state_dict(self) -> Totals:
        """The sums of all ranks together, so that any number of ranks can go on from them. All must call this."""
        ranks = [{name: (float(total), count) for name, (total, count) in self._totals.items()}] * group_size()
        if len(ranks) > 1:
            torch.distributed.all_gather_object(ranks, ranks[0])
        together: Totals = {}
        for totals in ranks:
            for name, (total, count) in totals.items():
                _add(together, name, total, count)
        return together

    def load_state_dict(self, state: Totals) -> None:
        self._totals = dict(state) if get_rank() == 0 else {}

    def _mark(self, engine: Engine, moment: str) -> None:
        self._marks[moment] = perf_counter()

    def _forget_unless_resumed(self, engine: Engine) -> None:
        if engine.state.iteration == 0:
            self._totals = {}

    def _add_batch(self, engine: Engine) -> None:
        asked, loaded = self._marks.values()
        times = {"time/load": loaded - asked, "time/process": perf_counter() - loaded}
        self.latest, size = scalars_of(engine.state.output) | times, size_of(engine.state.batch)
        for name, value in self.latest.items():
            wide = value.to(widest_float(value.device)) if isinstance(value, Tensor) else float(value)
            _add(self._totals, name, wide * size, size)

    def _publish(self, engine: Engine) -> None:
        engine.state.metrics.update(
            {name: total / count for name, (total, count) in self.state_dict().items() if count}
        )
        self._totals = {}


def _add(totals: Totals, name: str, total: Any, count: int) -> None:
    earlier, counted = totals.get(name, (0.0, 0))
    totals[name] = earlier + total, counted + count


class Console:
    """Prints lines of numbers on rank 0, in order. A line whose numbers are on a device comes when they arrive."""

    def __init__(self) -> None:
        self._lines: ReadQueue[tuple[str, dict[str, Any], list[str]]] = ReadQueue()

    def show(self, label: str, values: Mapping[str, Any], *, wait: bool = False) -> None:
        if get_rank() == 0:
            away = [name for name, value in values.items() if not getattr(value, "is_cpu", True)]
            self._lines.put((label, dict(values), away), [values[name] for name in away])
            self.print_arrived(wait=wait)

    def print_arrived(self, *, wait: bool = False) -> None:
        for (label, values, away), arrived in self._lines.take(wait=wait):
            values.update(zip(away, (numbers[0] for numbers in arrived), strict=True))
            line = "  ".join([label, *(f"{name} {float(value):.4g}" for name, value in values.items())])
            try:
                print(printable(line), flush=True)
            except OSError:  # A closed pipe or a full disk must not end the training.
                return
