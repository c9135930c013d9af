"""What an experiment logs."""

from pathlib import Path
from typing import Any

from trackhub.engine.events import Events
from trackhub.experiment.experiment import Experiment
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.handlers.output import OptimizerParamsHandler, OutputHandler
from trackhub.loggers.hub import HubLogger
from trackhub.options.checks import CheckedOptions
from trackhub.options.trees import map_text
from trackhub.provenance.attempt import Scope
from trackhub.support.paths import without_machine


def open_logger(options: CheckedOptions, run_dir: Path, code_folder: Path) -> HubLogger:
    """Return the logger that the section `tracking` describes, with the options as its params."""
    tracking, masker = options.known.tracking, options.masker()
    try:
        return HubLogger(
            tracking.backends,
            run_dir=run_dir,
            name=tracking.name,
            project=tracking.project,
            group=tracking.group,
            tags=",".join(map(str, tracking.tags or ())),  # A flag gives one text, and YAML may give numbers.
            notes=tracking.notes,
            params=_params(options),
            delivery=tracking.delivery,
            close_timeout=tracking.close_timeout,
            provenance=Scope(diff=tracking.git_diff, folder=str(code_folder), secrets=options.values),
        )
    except (ValueError, TypeError, ImportError) as error:
        raise options.mistake("tracking.backends", masker.text(str(error))) from None


def _params(options: CheckedOptions) -> dict[str, Any]:
    """Return the options without their secrets, and without the paths that say where the run and its code are."""
    params: dict[str, Any] = options.masker().value(options.values)
    for section in ("exp", "tracking"):
        params[section] = map_text(lambda text, _: without_machine(text), params.get(section, {}))
    return params


def attach_logging(experiment: Experiment, logger: BaseLogger) -> None:
    """Log each batch, each epoch's means and the learning rate.

    Every curve is on the trainer's iteration, but for the evaluator's batches, which count on across epochs.
    """
    trainer, evaluator = experiment.engines.get("train"), experiment.engines.get("eval")
    every = experiment.options.known.tracking.log_every_iters
    evaluated = {"batches": 0}

    def iteration(*_: Any) -> int:
        return trainer.state.iteration if trainer else 0

    def batches(tag: str, mode: str, step: Any) -> OutputHandler:
        return OutputHandler(tag, output_transform=lambda _: experiment.meters[mode].latest, global_step_transform=step)

    def means(tag: str) -> OutputHandler:
        return OutputHandler(tag, metric_names="all", global_step_transform=iteration)

    def count_batch() -> None:
        evaluated["batches"] += 1

    if trainer:
        # The rate is read before the step, since a scheduler has set the next one by its end.
        logger.attach(trainer, OptimizerParamsHandler(experiment.optimizer), Events.ITERATION_STARTED(every=every))
        logger.attach(trainer, batches("training", "train", iteration), Events.ITERATION_COMPLETED(every=every))
        logger.attach(trainer, means("training/epoch"), Events.EPOCH_COMPLETED)
        trainer.add_state_part("evaluated", evaluated.copy, evaluated.update)
    if evaluator:
        tag = "validation" if trainer else "evaluation"
        when_due = Events.ITERATION_COMPLETED(event_filter=lambda *_: evaluated["batches"] % every == 0)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, count_batch)
        logger.attach(evaluator, batches(f"{tag}/batch", "eval", lambda *_: evaluated["batches"]), when_due)
        logger.attach(evaluator, means(tag), Events.COMPLETED)
