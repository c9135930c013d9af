"""The trainer's output, metrics and learning rates, as one record for each logged iteration.

This runs right after a step has emptied the CPU's caches, when every call costs microseconds. So it names each value in
the pass that copies it, and an iteration of floats under known names skips `log_metrics`. The benchmarks show the gain.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from trackhub.bindings.base import Binding
from trackhub.capture.limits import MAX_VALUES_PER_CALL, check_key, shortened
from trackhub.capture.scalars import is_scalar, text_of
from trackhub.distributed import held_here, is_dtensor, is_split
from trackhub.engine.events import Events
from trackhub.journal.records import MAX_STEP
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.handlers.output import MetricNames, OptimizerParamsHandler, pick, read_groups
from trackhub.session.session import Session
from trackhub.support.notices import WarnOnce


class IterationLog:
    """Logs every so many iterations. It keeps the others until the next, so the last is logged however a run ends."""

    def __init__(
        self,
        logger: BaseLogger,
        session: Session | None,
        trainer: Binding,
        optimizers: Sequence[OptimizerParamsHandler],
        every: int,
        metric_names: MetricNames,
        warn: WarnOnce,
    ) -> None:
        self._logger = logger
        self._session = session
        self._trainer = trainer
        self._optimizers = optimizers
        self._every = every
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
            Events.STARTED: self._forget_last,
        }
        if self._optimizers:
            handlers[Events.ITERATION_STARTED] = self._read_rates
        elif type(trainer).optimizers is not Binding.optimizers:
            handlers[Events.ITERATION_STARTED] = self._find_rates
        for event, handler in handlers.items():
            if trainer.offers(event):
                self._logger._attachments.callback(trainer.subscribe(event, handler))
        if self._session is not None:
            self._session.trainers.before_ending = self._before_ending

    def log_last(self) -> None:
        """Log the latest iteration, unless that has been done."""
        unlogged, self._unlogged = self._unlogged, None
        if unlogged is not None:
            self._is_plain = False  # The trainer may be past that iteration by now, which `log_metrics` will note.
            self._log(*unlogged, self._trainer.state.metrics)

    def _before_ending(self) -> None:
        self.log_last()  # A failed run never completes.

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
        output = state.output
        values: dict[str, Any] = {}
        known_names = self._training_names
        for key, value in (output if type(output) is dict else _by_name(output)).items():
            if type(value) is not float:
                value = _scalars_in(value)
                if value is None:
                    continue
                self._is_plain &= type(value) is float
            values[known_names.get(key) or self._name(known_names, "training/", key, values)] = value
        if state.iteration % self._every:
            self._unlogged = state.iteration, values if self._is_plain else _copied(values), self._rates
        else:
            self._unlogged = None
            self._log(state.iteration, values, self._rates, state.metrics)

    def _log(self, step: int, values: dict[str, Any], rates: dict[str, Any], metrics: Mapping[str, Any]) -> None:
        if metrics:
            self._add_metrics(values, metrics)
        for key, rate in rates.items():
            values[self._rate_names.get(key) or self._name(self._rate_names, "", key, values)] = rate
            self._is_plain &= type(rate) is float
        if self._is_plain and type(step) is int and 0 <= step <= MAX_STEP and self._session is not None:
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
            if name in values and value is not _by_name(self._trainer.state.output).get(key):
                apart = f"metrics/{text_of(key)}"
                name = names.get(apart) or self._name(names, "training/", apart, values)
            values[name] = value
            self._is_plain &= type(value) is float

    def _name(self, known: dict[Any, str], prefix: str, key: object, values: Mapping[str, Any]) -> str:
        """Return a new key's name, and remember it unless `log_metrics` has to deal with it each time."""
        self._is_plain = False
        name = f"{prefix}{text_of(key)}"
        if name in values:
            self._warn(f"two values of a step are both named {shortened(name)}, so the second gets the suffix _2")
            name += "_2"
        with suppress(ValueError):
            if len(known) < MAX_VALUES_PER_CALL and check_key(name) == name:
                known[key] = name
        return name


def scalars_of(output: Any) -> dict[Any, Any]:
    """Return the single numbers in a step's output, by name. It often holds predictions too, which are left out."""
    scalars = {key: _scalars_in(value) for key, value in _by_name(output).items()}
    return {key: value for key, value in scalars.items() if value is not None}


def _copied(value: Any) -> Any:
    """Return scalars that stay as they are when a compiled model, or the user, writes to their memory again."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if is_dtensor(value) and is_split(value):  # Even a copy may be a collective.
        return value
    if hasattr(value, "clone"):
        return held_here(value).detach().clone()
    return value.copy() if hasattr(value, "copy") else value


def _scalars_in(value: Any) -> Any:
    if getattr(value, "is_cpu", False) and (not value.ndim or value.numel() == 1):
        return value if hasattr(value, "device_mesh") else value.item()  # A DTensor's item may be one rank's part.
    if is_scalar(value):
        return value
    return scalars_of(value) if isinstance(value, Mapping) else None


def _by_name(output: Any) -> Mapping[Any, Any]:
    is_tensor = hasattr(type(output), "is_cpu")  # Asking whether a tensor is a Mapping is slow.
    if not is_tensor and isinstance(output, Mapping):
        return output
    return {"loss": output}
