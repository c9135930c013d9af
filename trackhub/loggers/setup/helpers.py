"""The one-line set-up, for any backends and for each tracker.

Each helper logs the trainer's scalar output, metrics and learning rates every `log_every_iters` iterations and at the
last one, and each evaluator's metrics when it completes. Optimizers and evaluators are one object, or a mapping of tag
to object. With `mean_over_ranks` the output is averaged over the ranks, all of which must then make the call. Other
keyword arguments go to the logger.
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
from trackhub.loggers.setup.standard import Axis, Optimizers, Selection, StandardHandlers
from trackhub.support.paths import StrPath


def setup_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: int | None = 100,
    *,
    backends: Choices = None,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool = False,
    **options: Unpack[RunOptions],
) -> HubLogger:
    """Log to any backends, chosen as `HubLogger` chooses them."""
    selection = Selection(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    return StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection).attach(
        HubLogger(backends, **options)
    )


def setup_tb_logging(
    output_path: StrPath | None,
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: int | None = 100,
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool = False,
    **options: Any,
) -> TensorboardLogger:
    """Log to TensorBoard event files in `output_path`; with None, inside the run folder."""
    selection = Selection(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    return StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection).attach(
        TensorboardLogger(output_path, **options)
    )


def setup_mlflow_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: int | None = 100,
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool = False,
    **options: Any,
) -> MLflowLogger:
    """Log to MLflow."""
    selection = Selection(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    return StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection).attach(MLflowLogger(**options))


def setup_wandb_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: int | None = 100,
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool = False,
    **options: Any,
) -> WandBLogger:
    """Log to Weights & Biases."""
    selection = Selection(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    return StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection).attach(WandBLogger(**options))


def setup_clearml_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: int | None = 100,
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool = False,
    **options: Any,
) -> ClearMLLogger:
    """Log to ClearML."""
    selection = Selection(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    return StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection).attach(
        ClearMLLogger(**options)
    )


def setup_neptune_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: int | None = 100,
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool = False,
    **options: Any,
) -> NeptuneLogger:
    """Log to Neptune."""
    selection = Selection(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    return StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection).attach(
        NeptuneLogger(**options)
    )


def setup_visdom_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: int | None = 100,
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool = False,
    **options: Any,
) -> VisdomLogger:
    """Log to Visdom."""
    selection = Selection(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    return StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection).attach(VisdomLogger(**options))


def setup_plx_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: int | None = 100,
    *,
    trainer_metric_names: MetricNames = "all",
    evaluator_metric_names: MetricNames = "all",
    evaluator_axis: Axis = "iteration",
    mean_over_ranks: bool = False,
    **options: Any,
) -> PolyaxonLogger:
    """Log to Polyaxon."""
    selection = Selection(trainer_metric_names, evaluator_metric_names, evaluator_axis, mean_over_ranks)
    return StandardHandlers(trainer, optimizers, evaluators, log_every_iters, selection).attach(
        PolyaxonLogger(**options)
    )


def setup_trains_logging(
    trainer: Any,
    optimizers: Optimizers = None,
    evaluators: Any = None,
    log_every_iters: int | None = 100,
    **options: Any,
) -> ClearMLLogger:
    """The former name of `setup_clearml_logging`."""
    warnings.warn("setup_trains_logging was renamed setup_clearml_logging", DeprecationWarning, stacklevel=2)
    return setup_clearml_logging(trainer, optimizers, evaluators, log_every_iters, **options)
