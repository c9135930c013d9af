"""An experiment's checkpoints, and going on from one."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from trackhub.checkpoints.checkpoint import Checkpoint
from trackhub.checkpoints.savers import DiskSaver
from trackhub.distributed import get_rank
from trackhub.engine.events import Events
from trackhub.experiment.checks import criteria_at
from trackhub.experiment.experiment import Experiment
from trackhub.experiment.files import leaves
from trackhub.experiment.folder import CHECKPOINTS, LAST, ExperimentFolder
from trackhub.experiment.hiding import Hider
from trackhub.support.notices import tell
from trackhub.training.common import setup_common_training_handlers

FIXED_NAME = "{filename_prefix}.{ext}"
_KINDS = ("name", "import", "lr_scheduler.name", "lr_scheduler.import", "lr_scheduler.interval")


def load_weights(experiment: Experiment, folder: ExperimentFolder) -> None:
    """Also checks that the rest of the checkpoint fits, while a mistake still leaves the run untouched."""
    options, saved = experiment.options, folder.read_checkpoint()
    if saved is None:
        return
    try:
        Checkpoint.load_objects({"model": experiment.model}, saved)
    except RuntimeError as error:
        raise options._mistake(
            "model", f"it does not fit {folder.checkpoint}: {' '.join(str(error).split())}"
        ) from None
    if "train" not in experiment.engines:
        return
    length, now = saved["trainer"]["epoch_length"], experiment.epoch_length("train")
    if length and now and length != now:
        reason = "the data, the batch size or the number of ranks has changed"
        raise options._mistake("dataset", f"an epoch had {length} batches and now has {now}: {reason}")
    if length and saved["trainer"]["iteration"] > length * options.engine.nb_epochs:
        reached = -(-saved["trainer"]["iteration"] // length)
        raise options._mistake("engine.nb_epochs", f"the checkpoint has reached epoch {reached} already")
    before, settings = saved["trainer"]["experiment"]["settings"], _settings(experiment)
    for key in _KINDS:
        if before.get(key) != settings.get(key):
            raise options._mistake(
                f"optimizer.{key}", f"the checkpoint has {before.get(key)!r}, and this cannot change"
            )


def keep_checkpoints(experiment: Experiment, folder: ExperimentFolder, extra: Mapping[str, Any]) -> None:
    """Save `last` and the best for each criterion, and load the one to resume from. `extra` is the user's state."""
    options, trainer = experiment.options, experiment.engines["train"]
    # These travel inside the trainer's state, where a checkpoint that lacks one still loads.
    ours = {"meter": experiment.meters["train"], "scheduler": experiment.scheduler, "stopper": experiment.stopper}
    carried = {key: item for key, item in ours.items() if hasattr(item, "state_dict")}
    trainer.add_state_part("experiment", partial(_save, experiment, carried), partial(_load, experiment, carried))
    to_save = {**extra, "model": experiment.model, "optimizer": experiment.optimizer, "trainer": trainer}
    saver = DiskSaver(folder.path / CHECKPOINTS, require_empty=False)
    criteria = criteria_at(options, "engine.saving_criteria")
    if criteria and "eval" not in experiment.engines:
        criteria = []
        if get_rank() == 0:
            tell("there is no eval_split, so engine.saving_criteria keeps no best checkpoint")
    for criterion in criteria:  # Before `last`: a kill between the two then costs an epoch, and not the best model.
        best = Checkpoint(
            to_save, saver, criterion.checkpoint, experiment.score(criterion), filename_pattern=FIXED_NAME
        )
        trainer.add_event_observer(Events.EPOCH_COMPLETED, best)
    event: Any = Events.EPOCH_COMPLETED
    if every := options.get("engine.save_every_iters"):
        event |= Events.ITERATION_COMPLETED(every=every)
    setup_common_training_handlers(
        trainer,
        to_save=to_save,
        save_handler=saver,
        save_event=event,
        end_event=Events.EPOCH_COMPLETED,
        resume_from=folder.checkpoint,
        save_on_sigterm=True,
        stop_on_nan=False,
        with_pbars=False,
        filename_prefix=LAST,
        filename_pattern=FIXED_NAME,
    )


def _settings(experiment: Experiment) -> dict[str, Any]:
    values = experiment.options.to_dict()
    return dict(leaves(Hider(values).masked(values["optimizer"])))


def _save(experiment: Experiment, carried: Mapping[str, Any]) -> dict[str, Any]:
    return {"settings": _settings(experiment), **{key: item.state_dict() for key, item in carried.items()}}


def _load(experiment: Experiment, carried: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for key in carried.keys() & saved.keys():
        carried[key].load_state_dict(saved[key])
    for key, value in _settings(experiment).items():
        if (before := saved.get("settings", {}).get(key)) != value and value is not None:
            _change(experiment, key, before, value)


def _change(experiment: Experiment, key: str, before: Any, value: Any) -> None:
    """The checkpoint has just put back the earlier settings, where the options ask for another."""
    scheduler, groups = experiment.scheduler, experiment.optimizer.param_groups
    name = key.removeprefix("lr_scheduler.")
    if key == "lr" and before:  # In proportion, which keeps a schedule's progress and the groups' own rates.
        for group in groups:
            group.update({rate: group[rate] * value / before for rate in ("lr", "initial_lr") if rate in group})
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [rate * value / before for rate in scheduler.base_lrs]
    elif key in groups[0]:
        for group in groups:
            group[key] = value
    elif name != key and type(getattr(scheduler, name, None)) in (int, float):
        setattr(scheduler, name, value)
    elif not key.startswith("grad_clip") and get_rank() == 0:
        tell(f"optimizer.{key} has changed, but the optimizer and scheduler go on as the checkpoint has them")
