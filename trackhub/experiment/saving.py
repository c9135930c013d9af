"""Which checkpoints an experiment keeps, and what it adds to them. `checkpoints/` does the saving and resuming."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trackhub.checkpoints.checkpoint import Checkpoint
from trackhub.checkpoints.folders import read_checkpoint
from trackhub.checkpoints.savers import DiskSaver
from trackhub.distributed import get_rank
from trackhub.engine.events import Events
from trackhub.experiment.experiment import Experiment
from trackhub.experiment.folder import AUTO, CHECKPOINTS, LAST, ExperimentFolder
from trackhub.options.arguments import like
from trackhub.options.criteria import SAVING, criteria_at
from trackhub.support.notices import tell
from trackhub.support.trees import flattened
from trackhub.support.urls import named
from trackhub.training.common import setup_common_training_handlers

FIXED_NAME = "{filename_prefix}.{ext}"
STATE_KEY = "experiment"
"""Where the experiment's own state is, inside the trainer's."""

_UNCHANGEABLE_SETTINGS = ("name", "import", "lr_scheduler.name", "lr_scheduler.import", "lr_scheduler.interval")


def load_weights(experiment: Experiment, path: Path) -> None:
    """Load a checkpoint's model, and check that the rest fits, while a mistake still leaves the run untouched."""
    saved = read_checkpoint(path, lazy=True)
    try:
        Checkpoint.load_objects({"model": experiment.model}, saved)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise experiment.options.mistake("model", f"it does not fit {named(path)}: {reason}") from None
    if "train" in experiment.engines:
        _check_position(experiment, saved["trainer"])
        _check_optimizer(experiment, saved["trainer"][STATE_KEY]["settings"])


def attach_checkpoints(experiment: Experiment, folder: ExperimentFolder, extra: Mapping[str, Any]) -> None:
    """Save `last` and the best for each criterion, and load the one to resume from. `extra` is the user's state."""
    trainer = experiment.engines["train"]
    own_state = _OwnState(experiment)
    trainer.add_state_part(STATE_KEY, own_state.save, own_state.load)
    to_save = {**extra, "model": experiment.model, "optimizer": experiment.optimizer, "trainer": trainer}
    saver = DiskSaver(folder.path / CHECKPOINTS, require_empty=False)
    # Before `last`: a kill between the two saves then costs an epoch, and not the best model.
    _attach_best(experiment, to_save, saver)
    save_event: Any = Events.EPOCH_COMPLETED
    every = experiment.options.known.engine.save_every_iters
    if every:
        save_event |= Events.ITERATION_COMPLETED(every=every)
    setup_common_training_handlers(
        trainer,
        to_save=to_save,
        save_handler=saver,
        save_event=save_event,
        end_event=Events.EPOCH_COMPLETED,
        resume_from=_resume_from(folder),
        save_on_sigterm=True,
        stop_on_nan=False,
        with_pbars=False,
        filename_prefix=LAST,
        filename_pattern=FIXED_NAME,
    )


def _attach_best(experiment: Experiment, to_save: Mapping[str, Any], saver: DiskSaver) -> None:
    criteria = criteria_at(experiment.options, SAVING)
    if experiment.validates:
        for criterion in criteria:
            score = experiment.score_function(criterion)
            best = Checkpoint(to_save, saver, criterion.checkpoint, score, filename_pattern=FIXED_NAME)
            experiment.engines["train"].add_event_observer(Events.EPOCH_COMPLETED, best)
    elif criteria and get_rank() == 0:
        tell(f"there is no eval_split, so {SAVING} keeps no best checkpoint")


def _resume_from(folder: ExperimentFolder) -> str | Path | None:
    """Return "auto", which leaves a run that stopped early as it is, or a file, from which it trains on."""
    has_new_stopping_rule = any(key.startswith("engine.early_stopping") for key in folder.changed_keys)
    if folder.checkpoint is not None and folder.checkpoint.stem == LAST and not has_new_stopping_rule:
        return AUTO
    return folder.checkpoint


def _check_position(experiment: Experiment, saved: Mapping[str, Any]) -> None:
    options = experiment.options
    before, now = saved["epoch_length"], experiment.epoch_length("train")
    if not before:
        return
    if now and now != before:
        reason = "the data, the batch size or the number of ranks has changed"
        raise options.mistake("dataset", f"an epoch had {before} batches and now has {now}: {reason}")
    reached = math.ceil(saved["iteration"] / before)
    if reached > options.known.engine.nb_epochs:
        raise options.mistake("engine.nb_epochs", f"the checkpoint has reached epoch {reached} already")


def _check_optimizer(experiment: Experiment, saved_settings: Mapping[str, Any]) -> None:
    settings = _optimizer_settings(experiment)
    for key in _UNCHANGEABLE_SETTINGS:
        if saved_settings.get(key) != settings.get(key):
            problem = f"the checkpoint has {saved_settings.get(key)!r}, and this cannot change"
            raise experiment.options.mistake(f"optimizer.{key}", problem)


def _optimizer_settings(experiment: Experiment) -> dict[str, Any]:
    """Return the section `optimizer` by dotted keys, with its secrets masked."""
    options = experiment.options
    return dict(flattened(options.masker().value(options.get("optimizer"))))


class _OwnState:
    """What an experiment adds to its trainer's state: the meter, scheduler, early stopping and optimizer settings.

    They are inside the trainer's state, so that a checkpoint which lacks one of them still loads.
    """

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        self._settings = _optimizer_settings(experiment)
        parts = {"meter": experiment.meters["train"], "scheduler": experiment.scheduler, "stopper": experiment.stopper}
        self._parts: dict[str, Any] = {key: part for key, part in parts.items() if hasattr(part, "state_dict")}

    def save(self) -> dict[str, Any]:
        return {"settings": self._settings, **{key: part.state_dict() for key, part in self._parts.items()}}

    def load(self, saved: Mapping[str, Any]) -> None:
        for key, part in self._parts.items():
            if key in saved:
                part.load_state_dict(saved[key])
        # Loading has put back the earlier settings, also where the options now ask for others.
        for key, value in self._settings.items():
            before = saved.get("settings", {}).get(key)
            if value is not None and value != before:
                self._apply_change(key, before, value)

    def _apply_change(self, key: str, before: Any, value: Any) -> None:
        scheduler, groups = self._experiment.scheduler, self._experiment.optimizer.param_groups
        attribute = key.removeprefix("lr_scheduler.")
        if key == "lr" and before:
            self._rescale_rates(before, value)
        elif key in groups[0]:
            for group in groups:
                group[key] = like(group[key], value)
        elif attribute != key and type(getattr(scheduler, attribute, None)) in (int, float):
            setattr(scheduler, attribute, like(getattr(scheduler, attribute), value))
        elif not key.startswith("grad_clip") and get_rank() == 0:
            tell(f"optimizer.{key} has changed, but the optimizer and scheduler go on as the checkpoint has them")

    def _rescale_rates(self, before: float, now: float) -> None:
        """Change the rates in proportion, which keeps a schedule's progress and the groups' own rates."""
        for group in self._experiment.optimizer.param_groups:
            for name in ("lr", "initial_lr"):
                if name in group:
                    group[name] = group[name] * now / before
        scheduler = self._experiment.scheduler
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [rate * now / before for rate in scheduler.base_lrs]
