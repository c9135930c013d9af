"""The trainer's output, metrics and learning rates, as one record for each logged iteration.

This runs right after a step has emptied the CPU's caches, when every call costs microseconds. So it names each value
in the pass that copies it, and an iteration of floats under known names goes straight to the recorder.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from trackhub.bindings.base import Binding
from trackhub.capture.limits import MAX_VALUES_PER_CALL, check_key
from trackhub.capture.scalars import is_scalar, text_of
from trackhub.engine.events import Events
from trackhub.journal.records import MAX_STEP, Scalars
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.handlers import MetricNames, OptimizerParamsHandler, pick, read_groups
from trackhub.loggers.session import Session
from trackhub.support.notices import WarnOnce


class IterationLog:
    """Keeps each iteration until the next, so that the last is logged wherever the run ends."""

    def __init__(
        self,
        logger: BaseLogger,
        session: Session,
        trainer: Binding,
        optimizers: Sequence[OptimizerParamsHandler],
        every: int,
        metric_names: MetricNames,
        warn: WarnOnce,
    ) -> None:
        self._logger, self._session, self._trainer, self._optimizers = logger, session, trainer, optimizers
        self._every, self._metric_names, self._warn = every, metric_names, warn
        self._rates: dict[str, Any] = {}
        self._unlogged: tuple[int, dict[str, Any], dict[str, Any]] | None = None
        self._names: dict[Any, str] = {}
        self._rate_names: dict[Any, str] = {}
        self._needs_checks = False

    def attach(self) -> None:
        trainer, on_close = self._trainer, self._session.on_close
        handlers = {
            Events.ITERATION_COMPLETED: self._note,
            Events.TERMINATE: self._log_last,
            Events.COMPLETED: self._log_last,
        }
        if self._optimizers:
            handlers[Events.ITERATION_STARTED] = self._read_rates
        elif type(trainer).optimizers is not Binding.optimizers:
            handlers[Events.ITERATION_STARTED] = self._find_rates
        for event, handler in handlers.items():
            if trainer.offers(event):
                on_close.callback(trainer.subscribe(event, handler))
        on_close.callback(self._log_last)  # A failed run never completes.

    def _read_rates(self) -> None:
        # Read at the start, since a scheduler has set the next step's rate by the end.
        self._rates = {}
        for handler in self._optimizers:
            self._rates |= read_groups(handler.optimizer, "lr", handler.tag)

    def _find_rates(self) -> None:
        self._rates, found = {}, self._trainer.optimizers()
        for index, optimizer in enumerate(found):
            if hasattr(optimizer, "param_groups"):
                self._rates |= read_groups(optimizer, "lr", f"optimizer_{index}" if len(found) > 1 else None)

    def _note(self) -> None:
        state, names, values = self._trainer.state, self._names, {}
        step, output = state.iteration, state.output
        for key, value in (output if type(output) is dict else _by_name(output)).items():
            if type(value) is not float and type(value := _scalars_in(value)) is not float:
                if value is None:
                    continue
                self._needs_checks = True
            values[names.get(key) or self._learn(names, "training/", key)] = value
        if step % self._every or not self._session.is_open:
            self._unlogged = (step, values, self._rates)
            return
        self._unlogged = None
        if state.metrics:
            self._add_metrics(values, state.metrics)
        for key, rate in self._rates.items():
            values[self._rate_names.get(key) or self._learn(self._rate_names, "", key)] = rate
            self._needs_checks |= type(rate) is not float
        if self._needs_checks or type(step) is not int or not 0 <= step <= MAX_STEP:
            self._needs_checks = False
            self._logger.log_metrics(values, step)
        elif values:
            self._session.recorder.put(Scalars(time.time(), step, values), 300 + 60 * len(values))

    def _log_last(self) -> None:
        if self._unlogged and self._session.is_open:
            (step, values, rates), self._unlogged = self._unlogged, None
            if metrics := self._trainer.state.metrics:
                self._add_metrics(values, metrics)
            self._logger.log_metrics(values | rates, step)

    def _add_metrics(self, values: dict[str, Any], metrics: Mapping[str, Any]) -> None:
        names, wanted = self._names, self._metric_names
        if wanted != "all":
            may_come_later = self._trainer.offers(Binding.REPORTED)
            wanted = [key for key in wanted if key in metrics or not (may_come_later or f"training/{key}" in values)]
            metrics = pick(metrics, wanted, "training", self._warn)
        for key, value in metrics.items():
            name = names.get(key) or self._learn(names, "training/", key)
            # A running average may share the output's name, and must not pass for the step's own value.
            if name in values and value is not _by_name(self._trainer.state.output).get(key):
                name = names.get(apart := f"metrics/{key}") or self._learn(names, "training/", apart)
            values[name] = value
            self._needs_checks |= type(value) is not float

    def _learn(self, names: dict[Any, str], prefix: str, key: object) -> str:
        """A name that cannot be stored as it is stays unknown, so `log_metrics` deals with it each time."""
        name, self._needs_checks = f"{prefix}{text_of(key)}", True
        with suppress(ValueError):
            if len(names) < MAX_VALUES_PER_CALL and check_key(name) == name:
                names[key] = name
        return name


def scalars_of(output: Any) -> dict[Any, Any]:
    """An output often holds predictions too; those are not ours to log, nor to keep alive."""
    return {key: found for key, value in _by_name(output).items() if (found := _scalars_in(value)) is not None}


def _scalars_in(value: Any) -> Any:
    if getattr(value, "is_cpu", False) and (not value.ndim or value.numel() == 1):
        return value.item()
    return value if is_scalar(value) else scalars_of(value) if isinstance(value, Mapping) else None


def _by_name(output: Any) -> Mapping[Any, Any]:
    # Asking whether a tensor is a Mapping is slow.
    return output if not hasattr(type(output), "is_cpu") and isinstance(output, Mapping) else {"loss": output}
