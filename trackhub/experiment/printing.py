"""The lines that an experiment prints."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from trackhub.device import ReadQueue
from trackhub.distributed import get_rank
from trackhub.engine import Engine, Events
from trackhub.experiment.experiment import Experiment
from trackhub.experiment.meter import named_scalars
from trackhub.support.notices import printable


class _Line(NamedTuple):
    """A line to print, and the names of those of its values that are being read from a device."""

    label: str
    values: dict[str, Any]
    on_device: list[str]


class Printer:
    """Prints a line every `engine.print_freq` batches, and the means after each epoch. Only rank 0 prints.

    A line whose numbers are on a device comes when they arrive.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._trainer = experiment.engines.get("train")
        self._lines: ReadQueue[_Line] = ReadQueue()

    def attach(self) -> None:
        """Start to follow the experiment's engines."""
        engines = self._experiment.engines
        for mode, engine in engines.items():
            engine.add_event_observer(Events.ITERATION_COMPLETED, self._print_batch, mode)
        outermost = self._trainer or engines["eval"]
        outermost.add_event_observer(Events.EPOCH_COMPLETED, self._print_means)

    def _print_batch(self, engine: Engine, mode: str) -> None:
        every = self._experiment.options.known.engine.print_freq
        length, done = engine.state.epoch_length, engine.state.iteration
        if length:
            done = (done - 1) % length + 1
        if every and done % every == 0:
            self._queue(f"{mode} batch {done}/{length or '?'}", self._experiment.meters[mode].latest)
        self._print_arrived(wait=False)

    def _print_means(self) -> None:
        for mode, engine in reversed(self._experiment.engines.items()):
            means = named_scalars(engine.state.metrics)
            self._queue(f"{mode:5}", {name: means[name] for name in means if not name.startswith("time/")})
        self._print_arrived(wait=True)

    def _queue(self, label: str, values: Mapping[str, Any]) -> None:
        if get_rank() != 0:
            return
        if self._trainer is not None:
            label = f"epoch {self._trainer.state.epoch}/{self._trainer.state.max_epochs}  {label}"
        on_device = [name for name, value in values.items() if not getattr(value, "is_cpu", True)]
        self._lines.put(_Line(label, dict(values), on_device), [values[name] for name in on_device])

    def _print_arrived(self, *, wait: bool) -> None:
        for line, arrived in self._lines.take(wait=wait):
            values = line.values | {name: numbers[0] for name, numbers in zip(line.on_device, arrived, strict=True)}
            columns = [f"{name} {float(value):.4g}" for name, value in values.items()]
            with suppress(OSError):  # A closed pipe or a full disk must not end the training.
                print(printable("  ".join([line.label, *columns])), flush=True)
