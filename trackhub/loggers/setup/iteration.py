"""The trainer's output, metrics and learning rates, as one record for each logged iteration.

This runs right after a step has emptied the CPU's caches, when every call costs microseconds. So it names each value in
the pass that copies it, and an iteration of floats under known names skips `log_metrics`. The benchmarks show the gain.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from trackhub.bindings.base import Binding
from trackhub.capture.limits import MAX_VALUES_PER_CALL, check_key, shortened
from trackhub.capture.scalars import text_of
from trackhub.engine.events import Events
from trackhub.journal.records import MAX_STEP
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.handlers.output import MetricNames, OptimizerParamsHandler, pick, read_groups
from trackhub.loggers.setup.keys import TRAINER, KeyOwners
from trackhub.loggers.setup.outputs import by_name, copied, scalars_in
from trackhub.loggers.setup.ranks import RankMeans
from trackhub.loggers.setup.schedule import Schedule
from trackhub.session.session import Session
from trackhub.support.notices import WarnOnce


class IterationLog:
    """Logs the iterations that are due. It keeps each other one until the next, so the last is always logged."""

    def __init__(
        self,
        logger: BaseLogger,
        session: Session,
        trainer: Binding,
        optimizers: Sequence[OptimizerParamsHandler],
        schedule: Schedule,
        means: RankMeans | None,
        owners: KeyOwners,
        metric_names: MetricNames,
        warn: WarnOnce,
    ) -> None:
        self._logger = logger
        self._session = session
        self._trainer = trainer
        self._optimizers = optimizers
        self._schedule = schedule
        self._means = means
        self._owners = owners
        self._metric_names = metric_names
        self._warn = warn
        self._rates: dict[str, Any] = {}
        self._unlogged: tuple[int, dict[str, Any], dict[str, Any]] | None = None
        self._training_names: dict[Any, str] = {}
        self._rate_names: dict[Any, str] = {}
        self._may_skip_checks = type(logger).log_metrics is BaseLogger.log_metrics  # A subclass's must see every step.
        self._is_plain = self._may_skip_checks
        """Whether all that was gathered since the last record is a float under a known name."""

    def attach(self) -> None:
        """Subscribe to the trainer, for as long as the logger follows it."""
        trainer = self._trainer
        handlers = {
            Events.ITERATION_COMPLETED: self._on_iteration,
            Events.TERMINATE: self.log_last,
            Events.COMPLETED: self.log_last,
            Events.STARTED: self._on_start,
        }
        if self._optimizers:
            handlers[Events.ITERATION_STARTED] = self._read_rates
        elif type(trainer).optimizers is not Binding.optimizers:
            handlers[Events.ITERATION_STARTED] = self._find_rates
        for event, handler in handlers.items():
            if trainer.offers(event):
                self._logger._attachments.callback(trainer.subscribe(event, handler))
        self._session.trainers.before_ending = self._before_ending

    def log_last(self) -> None:
        """Log the latest iteration, unless that has been done."""
        unlogged, self._unlogged = self._unlogged, None
        if unlogged is not None:
            self._is_plain = False  # The trainer may be past that iteration by now, which `log_metrics` will note.
            self._log(*unlogged, self._trainer.state.metrics)

    def _before_ending(self) -> None:
        self.log_last()  # A failed run never completes.
        is_cut_off = self._session.trainers.was_killed or self._trainer.failure is not None
        if is_cut_off and self._means is not None and self._means.collector is not None:
            self._means.collector.hurry()

    def _on_start(self) -> None:
        self._schedule.start(self._trainer)
        # Drop what an earlier training left, if this one goes back before it.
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
        output = state.output
        values: dict[str, Any] = {}
        known_names = self._training_names
        for key, value in (output if type(output) is dict else by_name(output)).items():
            if type(value) is not float:
                value = scalars_in(value)
                if value is None:
                    continue
                self._is_plain &= type(value) is float
            values[known_names.get(key) or self._name(known_names, "training/", key, values)] = value
        if not self._schedule.is_due(state.iteration):
            self._unlogged = state.iteration, values if self._is_plain else copied(values), self._rates
        else:
            self._unlogged = None
            self._log(state.iteration, values, self._rates, state.metrics)

    def _log(self, step: int, values: dict[str, Any], rates: dict[str, Any], metrics: Mapping[str, Any]) -> None:
        collector = self._means and self._means.collector
        outputs = dict(values) if collector else {}
        if metrics:
            self._add_metrics(values, metrics)
        for key, rate in rates.items():
            values[self._rate_names.get(key) or self._name(self._rate_names, "", key, values)] = rate
            self._is_plain &= type(rate) is float
        if self._means and collector:
            self._logger.log_metrics({key: value for key, value in values.items() if key not in outputs}, step)
            self._means.log(self._logger, self._session, collector, step, outputs)
        elif self._is_plain and type(step) is int and 0 <= step <= MAX_STEP:
            self._session.record_iteration(step, values)
        else:
            self._is_plain = self._may_skip_checks
            self._logger.log_metrics(values, step)

    def _add_metrics(self, values: dict[str, Any], metrics: Mapping[str, Any]) -> None:
        wanted = self._metric_names
        if wanted != "all":
            may_come_later = self._trainer.offers(Binding.REPORTED)
            expected = [key for key in wanted if key in metrics or not (may_come_later or f"training/{key}" in values)]
            metrics = pick(metrics, expected, "training", self._warn)
        names = self._training_names
        for key, value in metrics.items():
            name = names.get(key) or self._name(names, "training/", key, {})
            # A running average may share the output's name, and must not pass for the step's own value.
            if name in values and value is not by_name(self._trainer.state.output).get(key):
                apart = f"metrics/{text_of(key)}"
                name = names.get(apart) or self._name(names, "training/", apart, values)
            values[name] = value
            self._is_plain &= type(value) is float

    def _name(self, known: dict[Any, str], prefix: str, key: object, values: Mapping[str, Any]) -> str:
        """Return a new key's name, and remember it unless `log_metrics` has to deal with it each time."""
        self._is_plain = False
        name = f"{prefix}{self._owners.name_for(TRAINER, prefix, text_of(key))}"
        if name in values:
            self._warn(f"two values of a step are both named {shortened(name)}, so the second gets the suffix _2")
            name += "_2"
        with suppress(ValueError):
            if len(known) < MAX_VALUES_PER_CALL and check_key(name) == name:
                known[key] = name
        return name
