"""What the set-up helpers attach: the trainer's output, metrics and learning rates, and the evaluators' results."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from trackhub.bindings.discovery import bind
from trackhub.engine.events import Events
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.handlers import (
    HasParamGroups,
    MetricNames,
    OptimizerParamsHandler,
    OutputHandler,
    check_metric_names,
    global_step_from_engine,
    pick,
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
        axes = {"iteration": Events.ITERATION_COMPLETED, "epoch": Events.EPOCH_COMPLETED}
        if evaluator_axis not in axes:
            raise ValueError(f"evaluator_axis must be 'iteration' or 'epoch', not {evaluator_axis!r}")
        check_metric_names(trainer_metric_names)
        self._trainer, self._metric_names = bind(trainer), trainer_metric_names
        self._optimizers = [OptimizerParamsHandler(item, tag=tag) for tag, item in _tagged(optimizers, "").items()]
        step = global_step_from_engine(trainer, axes[evaluator_axis])
        self._evaluators = [
            (bind(evaluator), OutputHandler(tag, evaluator_metric_names, global_step_transform=step))
            for tag, evaluator in _tagged(evaluators, "validation").items()
        ]
        self._rates: dict[str, Any] = {}
        self._unlogged: tuple[int, Any, dict[str, Any]] | None = None
        self._warn = WarnOnce()

    def attach(self, logger: Logger) -> Logger:
        if self._optimizers:
            logger.attach(self._trainer, self._read_rates, Events.ITERATION_STARTED)
        logger.attach(self._trainer, self._note_iteration, Events.ITERATION_COMPLETED)
        logger.attach(self._trainer, self._log_iteration, Events.TERMINATE | Events.COMPLETED)
        for evaluator, handler in self._evaluators:
            logger.attach(evaluator, handler, Events.COMPLETED)
        if session := logger._session:
            session.engines = {self._trainer}  # An evaluation that failed and was caught does not fail the run.
            session.on_close.callback(self._log_iteration, self._trainer, logger, None)  # A failed run never completes.
        return logger

    def _read_rates(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        # Read at the start, since a scheduler has set the next step's rate by the end.
        self._rates = {}
        for handler in self._optimizers:
            self._rates.update(handler.read())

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
            wanted = self._metric_names
            wanted = wanted if wanted == "all" else [name for name in wanted if name in metrics or name not in values]
            for name, value in pick(metrics, wanted, "training", self._warn).items():
                # A running average may share the output's name, and must not pass for the step's own value.
                values[f"metrics/{name}" if name in values and value is not values[name] else name] = value
        logger.log_metrics({"training": values, **rates}, step)


def _tagged(given: Any, default_tag: str) -> Mapping[str, Any]:
    return {} if given is None else given if isinstance(given, Mapping) else {default_tag: given}


def _scalars_of(output: Any) -> dict[str, Any]:
    """An output often holds predictions too; those are not ours to log, nor to keep alive."""
    if type(output) is not dict and not isinstance(output, Mapping):
        return {"loss": output} if is_scalar(output) else {}
    scalars = {}
    for name, value in output.items():
        if type(value) is float or is_scalar(value):
            scalars[name] = value
        elif isinstance(value, Mapping):
            scalars[name] = _scalars_of(value)
    return scalars
