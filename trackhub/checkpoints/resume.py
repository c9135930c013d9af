"""A trainer's own checkpoints: when they are written, and going on from one."""

import os
import sys
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from trackhub.checkpoints.checkpoint import Checkpoint
from trackhub.checkpoints.files import main_file, read_checkpoint
from trackhub.checkpoints.savers import OptionDiskSaver, folder_of
from trackhub.checkpoints.sigterm import SaveOnSignal
from trackhub.distributed import all_reduce, get_rank
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events, members_of
from trackhub.support.notices import tell, warn
from trackhub.support.paths import StrPath, user_path


def keep_checkpoints(
    trainer: Engine,
    to_save: Mapping[str, Any],
    place: Any,
    *,
    lr_scheduler: Any,
    save_event: Any,
    end_event: Any,
    resume_from: str | os.PathLike[str] | None,
    signals: Collection[int],
    options: Mapping[str, Any],
) -> None:
    """Save `to_save` on `save_event`, and load it now from `resume_from`: a path, or "auto" for the latest, if any.

    `place` is a folder or a save handler, and `options` go to `Checkpoint`. With `resume_from` or `signals` to save
    on, the trainer and the scheduler are saved too, and once more on `end_event`. Call this on every rank.
    """
    if isinstance(place, str | os.PathLike):
        place = OptionDiskSaver(place, "output_path", require_empty=False, save_on_rank=options.get("save_on_rank", 0))
    is_resumable = resume_from is not None or bool(signals)
    # Without these, a resumed run would take trained weights back to iteration 0.
    implied = _not_yet_saved({"trainer": trainer, "lr_scheduler": lr_scheduler}, to_save) if is_resumable else {}
    checkpoint = Checkpoint({**to_save, **implied}, place, **{"filename_prefix": "training", **options})

    events = members_of(save_event)
    saves_at_end = any(event == end_event and getattr(event, "filter", None) is None for event in events)
    if is_resumable and not saves_at_end:
        events += members_of(end_event)
    _save_on(events, trainer, checkpoint, repeat_after_epoch=is_resumable and not trainer._resumes_exactly)
    if signals:
        save = partial(_save_before_stopping, checkpoint)
        SaveOnSignal(signals, save, ready=lambda: not _resumes_inexactly(trainer)).attach(trainer)
    _remember_early_stop(trainer)

    if resume_from is not None:
        path = _find(resume_from, checkpoint)
        if path is not None:
            _load(path, to_save, implied)
        _check_ranks_agree(trainer)
        # Naming the file is the way to train on after an early stop.
        _leave_finished(trainer, stopped_early=resume_from == "auto" and trainer.state.stopped_early)


def mark_stopped_early(trainer: Engine) -> None:
    """Record that the run is over for good, unlike one that a restart goes on from, such as after a time limit."""
    if isinstance(trainer, Engine):
        trainer.state.stopped_early = True


def _not_yet_saved(candidates: Mapping[str, Any], to_save: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: item
        for key, item in candidates.items()
        if hasattr(item, "state_dict") and key not in to_save and item not in to_save.values()
    }


def _remember_early_stop(trainer: Engine) -> None:
    """Keep `state.stopped_early` in the trainer's state dict, until a run starts."""

    def save() -> dict[str, bool]:
        return {"stopped_early": True} if trainer.state.stopped_early else {}

    def load(saved: Mapping[str, Any]) -> None:
        trainer.state.stopped_early = bool(saved)

    def clear() -> None:
        trainer.state.stopped_early = False

    clear()
    trainer.add_state_part("ending", save, load)
    trainer.add_event_handler(Events.STARTED, clear)


def _save_on(events: list[Any], trainer: Engine, checkpoint: Checkpoint, repeat_after_epoch: bool) -> None:
    """Save on these events. With `repeat_after_epoch`, a save at an epoch's last step is made again after the epoch.

    A plain engine would resume from the first of the two in the next epoch, without what EPOCH_COMPLETED did.
    """
    saved_inside_epoch_at: int | None = None

    def save() -> None:
        nonlocal saved_inside_epoch_at
        is_after_epoch = trainer.last_event_name == Events.EPOCH_COMPLETED
        saved_inside_epoch_at = None if is_after_epoch else trainer.state.iteration
        checkpoint(trainer)

    def save_again() -> None:
        if saved_inside_epoch_at == trainer.state.iteration:
            save()

    # After the handlers, which change what is saved, and the loggers, which a resume does not call again.
    for event in events:
        trainer._add_final_observer(event, save)
    if repeat_after_epoch:
        trainer._add_final_observer(Events.EPOCH_COMPLETED, save_again)


def _save_before_stopping(checkpoint: Checkpoint, trainer: Engine) -> None:
    """Save, and say so: what a scheduler and torchrun print next reads like a crash."""
    checkpoint(trainer)
    checkpoint.wait()
    if get_rank() == 0:
        latest = checkpoint.last_checkpoint
        outcome = "there is no checkpoint" if latest is None else f"the checkpoint to resume from is {latest}"
        with tqdm.external_write_mode(sys.stderr, nolock=True):  # Or the message would begin at the end of a bar.
            tell(f"stopping on a signal at iteration {trainer.state.iteration}; {outcome}")


def _resumes_inexactly(trainer: Engine) -> bool:
    """Return whether a trainer that promises an exact resume cannot keep that promise from this iteration."""
    return trainer._resumes_exactly and not trainer._state_is_complete()


def _find(resume_from: StrPath, checkpoint: Checkpoint) -> Path | None:
    if resume_from == "auto":
        if folder_of(checkpoint.save_handler) is None:
            raise ValueError("resume_from='auto' looks in a folder: give output_path, or a save_handler that has one")
        latest = checkpoint.last_checkpoint
        return None if latest is None else Path(latest)
    path = user_path(resume_from, "resume_from")
    if not main_file(path).is_file():
        raise FileNotFoundError(f"resume_from must be a checkpoint file or 'auto', and there is no file {path}")
    return path


def _load(path: Path, to_save: Mapping[str, Any], implied: Mapping[str, Any]) -> None:
    saved = read_checkpoint(path)
    present = {key: item for key, item in implied.items() if key in saved}
    missing = [key for key in implied if key not in saved]
    try:
        Checkpoint.load_objects({**to_save, **present}, saved)
    except Exception as error:
        error.add_note(f"The checkpoint is {path}")
        raise
    if get_rank() == 0:
        tell(f"resuming from {path}")
        if missing:
            warn(f"{path.name} holds no {' or '.join(missing)}, which will start from the beginning")


def _check_ranks_agree(trainer: Engine) -> None:
    first = all_reduce(trainer.state.iteration, "MIN")
    last = all_reduce(trainer.state.iteration, "MAX")
    if first != last:
        raise RuntimeError(f"the ranks would resume at iterations {first} to {last}; all must see the same folder")


def _leave_finished(trainer: Engine, stopped_early: bool) -> None:
    """Make the next `run` train nothing if the loaded run is over: its command was merely submitted again."""
    if trainer.state.iteration == 0:
        return
    usual_setting = trainer._start_over_when_finished
    trainer._start_over_when_finished = False

    def at_first_start() -> None:
        first_start.remove()
        trainer._start_over_when_finished = usual_setting
        if stopped_early:
            mark_stopped_early(trainer)
            _end_at_once(trainer, "stopped early")
        elif trainer._is_finished():
            _end_at_once(trainer, "finished")
        elif _resumes_inexactly(trainer) and get_rank() == 0:
            warn(
                "the resume is not exact: inside an accumulation window, only one rank's gradients are saved; "
                "save at multiples of gradient_accumulation_steps"
            )

    first_start = trainer.add_event_handler(Events.STARTED, at_first_start)


def _end_at_once(trainer: Engine, how: str) -> None:
    trainer.terminate(skip_completed=True)
    if get_rank() == 0:
        tell(f"the run had {how} at iteration {trainer.state.iteration}; there is nothing to train")
