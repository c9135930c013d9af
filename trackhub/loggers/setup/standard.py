"""What the set-up helpers attach: the trainer's output, metrics and learning rates, and the evaluators' results."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from trackhub.bindings.base import Binding
from trackhub.bindings.discovery import bind
from trackhub.distributed import learn_from_engine
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.engine.extensions import StatePart
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.handlers.output import (
    HasParamGroups,
    MetricNames,
    OptimizerParamsHandler,
    check_metric_names,
    pick,
)
from trackhub.loggers.setup.iteration import IterationLog
from trackhub.loggers.setup.keys import TRAINER, DataSets, KeyOwners
from trackhub.loggers.setup.outputs import scalars_of
from trackhub.loggers.setup.ranks import RankMeans
from trackhub.loggers.setup.schedule import Interval, Schedule
from trackhub.session.labels import label_change
from trackhub.session.session import Session
from trackhub.support.notices import WarnOnce

Optimizers = HasParamGroups | Mapping[str, HasParamGroups] | None
Axis = Literal["iteration", "epoch"]
Logger = TypeVar("Logger", bound=BaseLogger)


class WhatToLog(NamedTuple):
    """Which metrics to log, which counter is the step of an evaluation, and whether outputs are averaged."""

    trainer_metric_names: MetricNames
    evaluator_metric_names: MetricNames
    evaluator_axis: Axis
    mean_over_ranks: bool | None = None


class StandardHandlers:
    """The handlers of one set-up. Its arguments are checked at once, so a mistake raises before any run exists."""

    def __init__(
        self, trainer: Any, optimizers: Optimizers, evaluators: Any, log_every_iters: Interval, selection: WhatToLog
    ) -> None:
        evaluator_axis = selection.evaluator_axis
        self._schedule = Schedule(log_every_iters)
        if evaluator_axis not in ("iteration", "epoch"):
            raise ValueError(f"evaluator_axis must be 'iteration' or 'epoch', not {evaluator_axis!r}")
        check_metric_names(selection.trainer_metric_names)
        check_metric_names(selection.evaluator_metric_names)
        self._selection = selection
        self._optimizers = [OptimizerParamsHandler(item, tag=tag) for tag, item in _tagged(optimizers, "").items()]
        self._trainer = bind(trainer)
        learn_from_engine(self._trainer.engine)
        self._run_name = label_change(self._trainer.run_name() or None).name
        self._evaluators: dict[Binding, list[str]] = {}  # With their tags.
        for tag, item in _tagged(evaluators, "validation").items():
            self._evaluators.setdefault(bind(item), []).append(tag)
        if self._trainer.offers(Binding.EVALUATED):
            self._evaluators.setdefault(self._trainer, ["validation"])
        self._owners = KeyOwners()
        self._step_names: set[str] = set()
        self._reported_names: set[str] = set()
        self._warn = WarnOnce()

    def attach(self, logger: Logger) -> Logger:
        """Attach every handler to the logger, and return that."""

        def on(binding: Binding, event: Any, handler: Callable[..., None], *args: Any) -> None:
            if binding.offers(event):
                logger.attach(binding, handler, event, *args)

        trainer = self._trainer
        session = logger._session
        if session is not None:
            session.trainers.watch(trainer, is_named=True)
            if self._run_name:
                session.offer_name(self._run_name)
            if session.if_exists is None and trainer.offers(Binding._NEW_MODEL):
                next_run = partial(self._start_next_run, logger, session)
                session.trainers.attachments.callback(trainer.subscribe(Binding._NEW_MODEL, next_run))
        self._attach_iteration_log(logger)
        on(trainer, Events.STARTED, self._log_params)
        if trainer.offers(Binding.REPORTED):
            on(trainer, Events.ITERATION_COMPLETED, self._note_names)
            on(trainer, Binding.REPORTED, self._log_report)
            on(trainer, Events.COMPLETED, self._warn_of_unseen_names)
        for evaluator, tags in self._evaluators.items():
            data_sets = DataSets(tags)
            if isinstance(trainer.engine, Engine):
                key = f"data_sets/{tags[0]}"
                trainer.engine.add_state_part(key, data_sets.count, data_sets.load_count)
                trainer.engine._evaluation_parts[key] = StatePart(data_sets.turns, data_sets.load_turns)
            on(trainer, Events.STARTED, self._tell_iteration, data_sets.note_start)
            on(evaluator, Binding.EVALUATED, self._log_own_evaluation, evaluator, data_sets)
            if not (evaluator is trainer and trainer.offers(Binding.EVALUATED)):
                on(evaluator, Events.COMPLETED, self._log_result, evaluator, data_sets)
            on(trainer, Events.TERMINATE, self._tell_iteration, data_sets.note_end)
            on(trainer, Events.COMPLETED, self._tell_iteration, data_sets.note_end)
        if session is not None:  # An evaluation that failed and was caught does not fail the run.
            session.trainers.engines = {self: trainer}
        return logger

    def _start_next_run(self, logger: BaseLogger, session: Session) -> None:
        """One training is one run, so the logger ends this one and begins another."""
        if session.trainers.trainer is None or session.trainers.has_successor:
            return
        if len(session.trainers.engines) > 1:
            self._warn("the trainer's new model gets a run of its own, without the handlers that you attached")
        session.close()
        logger._start_session()
        self.attach(logger)

    def _attach_iteration_log(self, logger: BaseLogger) -> None:
        wanted, means = self._selection.mean_over_ranks, None
        if wanted is None or wanted:
            means = RankMeans(self._trainer, self._schedule, insists=bool(wanted))
            means.attach(logger._attachments)
        if logger._session is not None:
            what = self._optimizers, self._schedule, means, self._owners, self._selection.trainer_metric_names
            IterationLog(logger, logger._session, self._trainer, *what, self._warn).attach()

    def _tell_iteration(self, engine: Any, logger: BaseLogger, event: Any, listener: Callable[[int], None]) -> None:
        listener(self._trainer.state.iteration)

    def _log_params(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        try:
            logger.log_params(self._trainer.params() or {})
        except Exception as error:
            self._warn(f"the engine's settings cannot be logged: {error}")

    def _log_report(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        state, wanted = self._trainer.state, self._selection.trainer_metric_names
        values = {
            f"metrics/{name}" if name in self._step_names else name: value
            for name, value in state.metrics.items()
            if wanted == "all" or name in wanted
        }
        self._reported_names.update(state.metrics)
        values = {self._owners.name_for(TRAINER, "training/", name): value for name, value in values.items()}
        logger.log_metrics({"training": values}, state.iteration)

    def _note_names(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        state = self._trainer.state
        self._step_names.update(state.metrics, scalars_of(state.output))

    def _warn_of_unseen_names(self, engine: Any, logger: BaseLogger, event: Any) -> None:
        seen = dict.fromkeys(sorted(self._step_names | self._reported_names))
        pick(seen, self._selection.trainer_metric_names, "training", self._warn)

    def _log_own_evaluation(
        self, engine: Any, logger: BaseLogger, event: Any, evaluator: Binding, data_sets: DataSets
    ) -> None:
        if evaluator.state.tag == "validation" and evaluator.state.dataloader is not None:
            self._log_result(engine, logger, event, evaluator, data_sets)
            return
        kind, slash, dataset = evaluator.state.tag.partition("/")
        if kind == "validation" or evaluator is not self._trainer:
            kind = self._evaluators[evaluator][0]
        self._log_evaluation(logger, evaluator, kind + slash + dataset)

    def _log_result(self, engine: Any, logger: BaseLogger, event: Any, evaluator: Binding, data_sets: DataSets) -> None:
        tag = data_sets.tag_for(evaluator.state.dataloader, self._trainer.state.iteration)
        self._log_evaluation(logger, evaluator, tag)

    def _log_evaluation(self, logger: BaseLogger, evaluator: Binding, tag: str) -> None:
        if tag == "training":  # A resumed trainer may have names that it has not logged yet.
            for name in (*scalars_of(self._trainer.state.output), *self._trainer.state.metrics):
                self._owners.name_for(TRAINER, "training/", name)
        picked = pick(evaluator.state.metrics, self._selection.evaluator_metric_names, tag, self._warn)
        prefix = f"{tag}/" if tag else ""
        values = {self._owners.name_for(evaluator, prefix, name): value for name, value in picked.items()}
        step = getattr(self._trainer.state, self._selection.evaluator_axis)
        logger.log_metrics({tag: values} if tag else values, step)


def _tagged(given: Any, default_tag: str) -> Mapping[str, Any]:
    if given is None:
        return {}
    return given if isinstance(given, Mapping) else {default_tag: given}
