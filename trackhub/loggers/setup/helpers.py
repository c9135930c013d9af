"""The one-line set-up, for any backends and for each tracker.

Each helper spells out the same arguments, so that editors and `help` show them, in the order that ignite has.
"""

import warnings
from typing import Any, Unpack

from trackhub.loggers.handlers.output import MetricNames
from trackhub.loggers.hub import Choices, HubLogger, RunOptions
from trackhub.loggers.named import (
    ClearMLLogger,
    MLflowLogger,
    NeptuneLogger,
    PolyaxonLogger,
    TensorboardLogger,
    VisdomLogger,
    WandBLogger,
)
from trackhub.loggers.setup.schedule import Interval
from trackhub.loggers.setup.standard import Axis, Optimizers, StandardHandlers, WhatToLog
from trackhub.support.paths import StrPath


def setup_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: Interval = "auto",
    *,
    backends: Choices = None,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool | None = None,
    **options: Unpack[RunOptions],
) -> HubLogger:
    """Make a `HubLogger` for `backends`, attach the usual handlers to a trainer, and return it. Close it at the end.

    It logs the trainer's scalar output, its metrics and the learning rates every `log_every_iters` iterations and at
    the last one; None means every iteration. "auto" means each of the first 100, then every 100th or at the trainer's
    own shorter interval, and at least every 5 s. It logs an evaluator's metrics when that completes, at the trainer's
    iteration, or at its epoch with `evaluator_axis="epoch"`.

    `optimizers` and `evaluators` are each one object, or a mapping of tag to object. `trainer_metric_names` and
    `evaluator_metric_names` list the metrics to log. If every rank makes this call, the output is averaged over the
    ranks, unless `mean_over_ranks` is False. Other keyword arguments go to the logger.
    """
    selection = WhatToLog(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    handlers = StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection)
    return handlers.attach(HubLogger(backends, **options))


def setup_tb_logging(
    output_path: StrPath | None,
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: Interval = "auto",
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool | None = None,
    **options: Any,
) -> TensorboardLogger:
    """Do what `setup_logging` does, with a `TensorboardLogger` that gets the other keyword arguments.

    The event files go to `output_path`; with None, into the run folder.
    """
    selection = WhatToLog(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    handlers = StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection)
    return handlers.attach(TensorboardLogger(output_path, **options))


def setup_mlflow_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: Interval = "auto",
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool | None = None,
    **options: Any,
) -> MLflowLogger:
    """Do what `setup_logging` does, with an `MLflowLogger` that gets the other keyword arguments."""
    selection = WhatToLog(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    handlers = StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection)
    return handlers.attach(MLflowLogger(**options))


def setup_wandb_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: Interval = "auto",
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool | None = None,
    **options: Any,
) -> WandBLogger:
    """Do what `setup_logging` does, with a `WandBLogger` that gets the other keyword arguments."""
    selection = WhatToLog(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    handlers = StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection)
    return handlers.attach(WandBLogger(**options))


def setup_clearml_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: Interval = "auto",
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool | None = None,
    **options: Any,
) -> ClearMLLogger:
    """Do what `setup_logging` does, with a `ClearMLLogger` that gets the other keyword arguments."""
    selection = WhatToLog(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    handlers = StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection)
    return handlers.attach(ClearMLLogger(**options))


def setup_neptune_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: Interval = "auto",
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool | None = None,
    **options: Any,
) -> NeptuneLogger:
    """Do what `setup_logging` does, with a `NeptuneLogger` that gets the other keyword arguments."""
    selection = WhatToLog(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    handlers = StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection)
    return handlers.attach(NeptuneLogger(**options))


def setup_visdom_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: Interval = "auto",
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool | None = None,
    **options: Any,
) -> VisdomLogger:
    """Do what `setup_logging` does, with a `VisdomLogger` that gets the other keyword arguments."""
    selection = WhatToLog(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    handlers = StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection)
    return handlers.attach(VisdomLogger(**options))


def setup_plx_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: Interval = "auto",
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool | None = None,
    **options: Any,
) -> PolyaxonLogger:
    """Do what `setup_logging` does, with a `PolyaxonLogger` that gets the other keyword arguments."""
    selection = WhatToLog(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    handlers = StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection)
    return handlers.attach(PolyaxonLogger(**options))


def setup_trains_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: Interval = "auto",
    **options: Any,
) -> ClearMLLogger:
    """The former name of `setup_clearml_logging`."""
    warnings.warn("setup_trains_logging was renamed setup_clearml_logging", DeprecationWarning, stacklevel=2)
    return setup_clearml_logging(trainer, optimizers, evaluators, log_every_iters, **options)
