"""The trainer's output, metrics and learning rates, as one record for each logged iteration."""

from collections.abc import Mapping, Sequence
from typing import Any

from trackhub.bindings.base import Binding
from trackhub.capture.scalars import is_scalar, text_of
from trackhub.engine.events import Events
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.handlers import MetricNames, OptimizerParamsHandler, pick, read_groups
from trackhub.loggers.trainers import TrainerWatch
from trackhub.support.notices import WarnOnce


class IterationLog:
    """Logs every so many iterations. It keeps the others until the next, so the last is logged however a run ends."""

    def __init__(
        self,
        logger: BaseLogger,
        trainer: Binding,
        optimizers: Sequence[OptimizerParamsHandler],
        every: int,
        metric_names: MetricNames,
        warn: WarnOnce,
    ) -> None:
        self._logger = logger
        self._trainer = trainer
        self._optimizers = optimizers
        self._every = every
        self._metric_names = metric_names
        self._warn = warn
        self._rates: dict[str, Any] = {}
        self._unlogged: tuple[int, dict[Any, Any], dict[str, Any]] | None = None

    def attach(self, trainers: TrainerWatch) -> None:
        """Subscribe to the trainer, for as long as the logger follows it."""
        trainer = self._trainer
        handlers = {
            Events.ITERATION_COMPLETED: self._on_iteration,
            Events.TERMINATE: self.log_last,
            Events.COMPLETED: self.log_last,
            Events.STARTED: self._forget_last,
        }
        if self._optimizers:
            handlers[Events.ITERATION_STARTED] = self._read_rates
        elif type(trainer).optimizers is not Binding.optimizers:
            handlers[Events.ITERATION_STARTED] = self._find_rates
        for event, handler in handlers.items():
            if trainer.offers(event):
                trainers.attachments.callback(trainer.subscribe(event, handler))
        trainers.before_ending = self.log_last  # A failed run never completes.

    def log_last(self) -> None:
        """Log the latest iteration, unless that has been done."""
        unlogged, self._unlogged = self._unlogged, None
        if unlogged is not None:
            self._log(*unlogged)

    def _forget_last(self) -> None:
        """Drop what an earlier training left, if this one goes back before it."""
        if self._unlogged is not None and self._unlogged[0] > self._trainer.state.iteration:
            self._unlogged = None

    def _read_rates(self) -> None:
        # Read at the start, since a scheduler has set the next step's rate by the end.
        self._rates = {}
        for handler in self._optimizers:
            self._rates |= read_groups(handler.optimizer, "lr", handler.tag)

    def _find_rates(self) -> None:
        self._rates = {}
        optimizers = self._trainer.optimizers()
        for index, optimizer in enumerate(optimizers):
            if hasattr(optimizer, "param_groups"):
                tag = f"optimizer_{index}" if len(optimizers) > 1 else None
                self._rates |= read_groups(optimizer, "lr", tag)

    def _on_iteration(self) -> None:
        state = self._trainer.state
        values = scalars_of(state.output)
        if state.iteration % self._every:
            self._unlogged = state.iteration, values, self._rates
        else:
            self._unlogged = None
            self._log(state.iteration, values, self._rates)

    def _log(self, step: int, values: dict[Any, Any], rates: dict[str, Any]) -> None:
        metrics = self._trainer.state.metrics
        if metrics:
            self._add_metrics(values, metrics)
        self._logger.log_metrics({"training": values, **rates}, step)

    def _add_metrics(self, values: dict[Any, Any], metrics: Mapping[str, Any]) -> None:
        wanted = self._metric_names
        if wanted != "all":
            may_come_later = self._trainer.offers(Binding.REPORTED)
            expected = [key for key in wanted if key in metrics or not (may_come_later or key in values)]
            metrics = pick(metrics, expected, "training", self._warn)
        for key, value in metrics.items():
            # A running average may share the output's name, and must not pass for the step's own value.
            if key in values and value is not _by_name(self._trainer.state.output).get(key):
                values[f"metrics/{text_of(key)}"] = value
            else:
                values[key] = value


def scalars_of(output: Any) -> dict[Any, Any]:
    """Return the single numbers in a step's output, by name. It often holds predictions too, which are left out."""
    scalars: dict[Any, Any] = {}
    for key, value in (output if type(output) is dict else _by_name(output)).items():
        if type(value) is float:
            scalars[key] = value
        elif getattr(value, "is_cpu", False) and (not value.ndim or value.numel() == 1):
            scalars[key] = value.item()
        elif is_scalar(value):
            scalars[key] = value
        elif isinstance(value, Mapping):
            scalars[key] = scalars_of(value)
    return scalars


def _by_name(output: Any) -> Mapping[Any, Any]:
    is_tensor = hasattr(type(output), "is_cpu")  # Asking whether a tensor is a Mapping is slow.
    if not is_tensor and isinstance(output, Mapping):
        return output
    return {"loss": output}
