"""What an experiment logs and prints."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.experiment.experiment import Experiment
from trackhub.experiment.hiding import Hider
from trackhub.experiment.meter import Console, scalars_of
from trackhub.experiment.mistakes import SURELY_A_SLIP, nearest
from trackhub.experiment.options import Options
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.handlers import OptimizerParamsHandler
from trackhub.loggers.hub import HubLogger
from trackhub.provenance import env_info
from trackhub.support.notices import warn

TAGS = {
    "train_batch": "training",
    "train_epoch": "training/epoch",
    "eval_batch": "validation/batch",
    "eval_epoch": "validation",
}
"""By the names that bootstrap gives them."""


def view_panels(options: Options, outputs: Iterable[str]) -> list[list[str]]:
    """The keys of `views.items`. An unknown one may be a handler's own, so a likely slip only warns."""
    if not options.get("dataset.train_split"):
        return []
    panels = [[_our_key(key.strip()) for key in str(item).split("+")] for item in options.get("views.items") or ()]
    known = [f"{tag}/{name}" for name in outputs for tag in TAGS.values()]
    for key in (key for panel in panels for key in panel if key not in known):
        if match := nearest(key, known, SURELY_A_SLIP + 0.1):
            warn(str(options._mistake("views.items", f"the model gives no {key!r}; did you mean {match!r}?")))
    return [keys for panel in panels if (keys := list(filter(None, panel)))]


def _our_key(key: str) -> str:
    """Bootstrap's `logs:eval_epoch.loss` is our `validation/loss`. Any other key is left as it is."""
    match = re.fullmatch(rf"(?:\w+:)?({'|'.join(TAGS)})\.(.+)", key)
    if match is None:
        return key
    return "lr/group_0" if match[2] == "lr" else f"{TAGS[match[1]]}/{match[2].replace('timer.', 'time/')}"


def open_logger(options: Options, run_dir: Path) -> HubLogger:
    values = options.to_dict()
    tracking = values["tracking"]
    try:
        return HubLogger(
            tracking.get("backends"),
            run_dir=run_dir,
            name=tracking.get("name"),
            params=Hider(values).masked(values),
            delivery=tracking["delivery"],
            close_timeout=tracking["close_timeout"],
        )
    except (ValueError, TypeError, ImportError) as error:
        raise options._mistake("tracking.backends", Hider(values).masked(str(error))) from None


def log_environment(options: Options, logger: BaseLogger, step: int) -> None:
    """As text: among the params, the host and the command would tell every run from every other."""
    code = (options.get("exp.import_path") or ["."])[0]
    facts = Hider(options.to_dict()).masked(env_info(code, diff=options.tracking.git_diff))
    diff = (facts["git"] or {}).pop("diff", None)
    logger.log_text("environment", json.dumps(facts, indent=2, ensure_ascii=False), step)
    if diff:
        logger.log_text("environment/git_diff", diff, step)


class Recording:
    """Every curve is on the trainer's iteration, but for the evaluator's batches, which count on across epochs."""

    def __init__(self, experiment: Experiment, logger: BaseLogger) -> None:
        self._experiment, self._logger, self._console = experiment, logger, Console()
        options, self._trainer = experiment.options, experiment.engines.get("train")
        self._log_every, self._print_every = options.tracking.log_every_iters, options.engine.print_freq
        self._evaluated = {"batches": 0}
        if trainer := self._trainer:
            # Read before the step, since a scheduler has set the next rate by its end.
            rates = OptimizerParamsHandler(experiment.optimizer)
            logger.attach(trainer, rates, Events.ITERATION_STARTED(every=self._log_every))
            trainer.add_event_observer(Events.ITERATION_COMPLETED, self._batch, "train", "training")
            trainer.add_event_observer(Events.EPOCH_COMPLETED, self._log_means, "training/epoch")
            trainer.add_state_part("evaluated", self._evaluated.copy, self._evaluated.update)
        if evaluator := experiment.engines.get("eval"):
            tag = "validation" if trainer else "evaluation"
            evaluator.add_event_observer(Events.ITERATION_COMPLETED, self._batch, "eval", f"{tag}/batch")
            evaluator.add_event_observer(Events.COMPLETED, self._log_means, tag)
        (trainer or experiment.engines["eval"]).add_event_observer(Events.EPOCH_COMPLETED, self._print_means)

    def _batch(self, engine: Engine, mode: str, tag: str) -> None:
        state, values = engine.state, self._experiment.meters[mode].latest
        step, length = state.iteration, state.epoch_length
        if mode == "eval":
            step = self._evaluated["batches"] = self._evaluated["batches"] + 1
        if step % self._log_every == 0:
            self._logger.log_metrics({tag: values}, step)
        done = (state.iteration - 1) % length + 1 if length else state.iteration
        if self._print_every and done % self._print_every == 0:
            self._console.show(f"{self._position()}{mode} batch {done}/{length or '?'}", values)
        self._console.print_arrived()

    def _log_means(self, engine: Engine, tag: str) -> None:
        self._logger.log_metrics({tag: engine.state.metrics}, self._trainer.state.iteration if self._trainer else 0)

    def _print_means(self) -> None:
        for mode, engine in reversed(self._experiment.engines.items()):
            means = scalars_of(engine.state.metrics).items()
            shown = {name: value for name, value in means if not name.startswith("time/")}
            self._console.show(f"{self._position()}{mode:5}", shown, wait=True)

    def _position(self) -> str:
        return f"epoch {self._trainer.state.epoch}/{self._trainer.state.max_epochs}  " if self._trainer else ""
