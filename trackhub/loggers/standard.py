"""What the set-up helpers attach: the trainer's output, metrics and learning rates, and the evaluators' results."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from trackhub.bindings.base import Binding
from trackhub.bindings.discovery import bind
from trackhub.engine.events import Events
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.handlers import (
    HasParamGroups,
    MetricNames,
    OptimizerParamsHandler,
    check_metric_names,
    pick,
    read_groups,
)
from trackhub.loggers.scalars import is_scalar
from trackhub.notices import WarnOnce

Optimizers = HasParamGroups | Mapping[str, HasParamGroups] | None
Axis = Literal["iteration", "epoch"]
Logger = TypeVar("Logger", bound=BaseLogger)


class Selection(NamedTuple):
    trainer_metric_names: MetricNames
    evaluator_metric_names: MetricNames
    evaluator_axis: Axis


class StandardHandlers:
    """Checks its arguments when it is made, so that a mistake raises before any run exists."""

    def __init__(
        self, trainer: Any, optimizers: Optimizers, evaluators: Any, log_every_iters: int | None, selection: Selection
    ) -> None:
        trainer_metric_names, evaluator_metric_names, evaluator_axis = selection
        self._every = 1 if log_every_iters is None else log_every_iters
        if not isinstance(self._every, int) or self._every < 1:
            raise ValueError(f"log_every_iters must be a positive integer or None, not {log_every_iters!r}")
        if evaluator_axis not in ("iteration", "epoch"):
            raise ValueError(f"evaluator_axis must be 'iteration' or 'epoch', not {evaluator_axis!r}")
        check_metric_names(trainer_metric_names)
        check_metric_names(evaluator_metric_names)
        self._selection = selection
        self._optimizers = [OptimizerParamsHandler(item, tag=tag) for tag, item in _tagged(optimizers, "").items()]
        self._trainer = bind(trainer)
        self._evaluators = [(bind(item), tag) for tag, item in _tagged(evaluators, "validation").items()]
        self._trainer_reports = self._trainer.offers(Binding.REPORTED)
        if self._trainer.offers(Binding.EVALUATED) and self._trainer not in dict(self._evaluators):
            self._evaluators.append((self._trainer, "validation"))
        self._rates: dict[str, Any] = {}
        self._unlogged: tuple[int, Any, dict[str, Any]] | None = None
        self._step_names: set[str] = set()
        self._reported_names: set[str] = set()
        self._warn = WarnOnce()

    def attach(self, logger: Logger) -> Logger:
        def on(binding: Binding, event: Any, handler: Callable[..., None], *args: Any) -> None:
            if binding.offers(event):
                logger.attach(binding, handler, event, *args)

        trainer = self._trainer
        on(trainer, Events.STARTED, self._log_params)
        if self._optimizers:
            on(trainer, Events.ITERATION_STARTED, self._read_rates)
        elif type(trainer).optimizers is not Binding.optimizers:
            on(trainer, Events.ITERATION_STARTED, self._find_rates)
        on(trainer, Events.ITERATION_COMPLETED, self._note_iteration)
        on(trainer, Events.TERMINATE, self._log_iteration)
        on(trainer, Events.COMPLETED, self._log_iteration)
        if self._trainer_reports:
            on(trainer, Events.ITERATION_COMPLETED, self._note_names)
            on(trainer, Binding.REPORTED, self._log_report)
            on(trainer, Events.COMPLETED, self._warn_of_unseen_names)
        for evaluator, tag in self._evaluators:
            on(evaluator, Binding.EVALUATED, self._log_own_evaluation, evaluator, tag)
            if not (evaluator is trainer and trainer.offers(Binding.EVALUATED)):
                on(evaluator, Events.COMPLETED, self._log_evaluation, evaluator, tag)
        if session := logger._session:
            session.engines = {self: trainer}  # An evaluation that failed and was caught does not fail the run.
            session.on_close.callback(self._log_iteration, trainer, logger, None)  # A failed run never completes.
        return logger

    def _log_params(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        try:
            logger.log_params(self._trainer.params() or {})
        except Exception as error:
            self._warn(f"the engine's settings cannot be logged: {error}")

    def _read_rates(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        # Read at the start, since a scheduler has set the next step's rate by the end.
        self._rates = {}
        for handler in self._optimizers:
            self._rates.update(read_groups(handler.optimizer, "lr", handler.tag))

    def _find_rates(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        self._rates, found = {}, self._trainer.optimizers()
        for index, optimizer in enumerate(found):
            if hasattr(optimizer, "param_groups"):
                self._rates.update(read_groups(optimizer, "lr", f"optimizer_{index}" if len(found) > 1 else None))

    def _note_iteration(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        state = self._trainer.state
        self._unlogged = (state.iteration, _scalars_of(state.output), self._rates)
        if state.iteration % self._every == 0:
            self._log_iteration(engine, logger, event)

    def _log_iteration(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        if self._unlogged is None:
            return
        (step, values, rates), self._unlogged = self._unlogged, None
        if metrics := self._trainer.state.metrics:
            wanted = self._selection.trainer_metric_names
            if wanted != "all":
                wanted = [name for name in wanted if name in metrics or not (name in values or self._trainer_reports)]
            for name, value in pick(metrics, wanted, "training", self._warn).items():
                # A running average may share the output's name, and must not pass for the step's own value.
                values[f"metrics/{name}" if name in values and not self._is_output(name, value) else name] = value
        logger.log_metrics({"training": values, **rates}, step)

    def _is_output(self, name: str, value: object) -> bool:
        output = self._trainer.state.output
        return value is (output.get(name) if isinstance(output, Mapping) else output)

    def _log_report(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        state, wanted = self._trainer.state, self._selection.trainer_metric_names
        values = {
            f"metrics/{name}" if name in self._step_names else name: value
            for name, value in state.metrics.items()
            if wanted == "all" or name in wanted
        }
        self._reported_names.update(state.metrics)
        logger.log_metrics({"training": values}, state.iteration)

    def _note_names(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        state = self._trainer.state
        self._step_names.update(state.metrics, _scalars_of(state.output))

    def _warn_of_unseen_names(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        seen = dict.fromkeys(sorted(self._step_names | self._reported_names))
        pick(seen, self._selection.trainer_metric_names, "training", self._warn)

    def _log_own_evaluation(self, engine: Any, logger: BaseLogger, event: Any, evaluator: Binding, tag: str) -> None:
        kind, slash, dataset = evaluator.state.tag.partition("/")
        kind = tag if kind == "validation" or evaluator is not self._trainer else kind
        self._log_evaluation(engine, logger, event, evaluator, kind + slash + dataset)

    def _log_evaluation(self, engine: Any, logger: BaseLogger, event: Any, evaluator: Binding, tag: str) -> None:
        values = pick(evaluator.state.metrics, self._selection.evaluator_metric_names, tag, self._warn)
        logger.log_metrics(
            {tag: values} if tag else values, getattr(self._trainer.state, self._selection.evaluator_axis)
        )


def _tagged(given: Any, default_tag: str) -> Mapping[str, Any]:
    return {} if given is None else given if isinstance(given, Mapping) else {default_tag: given}


def _scalars_of(output: Any) -> dict[str, Any]:
    """An output often holds predictions too; those are not ours to log, nor to keep alive."""
    if type(output) is not dict and not isinstance(output, Mapping):
        output = {"loss": output}
    scalars: dict[str, Any] = {}
    for name, value in output.items():
        if type(value) is float:
            scalars[name] = value
        elif getattr(value, "is_cpu", False) and value.numel() == 1:
            scalars[name] = value.item()
        elif is_scalar(value):
            scalars[name] = value
        elif isinstance(value, Mapping):
            scalars[name] = _scalars_of(value)
    return scalars
