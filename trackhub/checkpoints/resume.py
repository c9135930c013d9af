"""A trainer's own checkpoints: when they are written, and going on from one."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trackhub.checkpoints.checkpoint import Checkpoint, read_checkpoint
from trackhub.checkpoints.savers import DiskSaver
from trackhub.checkpoints.sigterm import SaveOnSigterm
from trackhub.distributed import all_reduce, get_rank
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events, members_of
from trackhub.support.notices import tell, warn


def keep_checkpoints(
    trainer: Engine,
    to_save: Mapping[str, Any],
    place: Any,
    *,
    lr_scheduler: Any,
    save_event: Any,
    end_event: Any,
    resume_from: str | os.PathLike[str] | None,
    save_on_sigterm: bool,
    options: Mapping[str, Any],
) -> None:
    """The checkpoint half of `setup_common_training_handlers`; `place` is a folder or a save handler."""
    if isinstance(place, str | os.PathLike):
        place = DiskSaver(Path(place), require_empty=False, save_on_rank=options.get("save_on_rank", 0))
    resumable = resume_from is not None or save_on_sigterm
    # Without these, a resumed run would take trained weights back to iteration 0.
    implied = {
        key: item
        for key, item in (("trainer", trainer), ("lr_scheduler", lr_scheduler))
        if resumable and hasattr(item, "state_dict") and key not in to_save and item not in to_save.values()
    }
    checkpoint = Checkpoint({**to_save, **implied}, place, **{"filename_prefix": "training", **options})
    events = members_of(save_event)
    if resumable and not any(event == end_event and event.filter is None for event in events):
        events += members_of(end_event)
    _save_on(events, trainer, checkpoint, renew=resumable and not trainer.resumes_exactly)
    if save_on_sigterm:
        SaveOnSigterm(checkpoint, ready=lambda: not _resumes_inexactly(trainer)).attach(trainer)
    _carry_early_stop(trainer)
    if resume_from is not None:
        if path := _find(resume_from, checkpoint):
            _load(path, to_save, implied)
        _check_ranks_agree(trainer)
        # Naming the file is the way to train on after an early stop.
        _leave_finished(trainer, stopped_early=resume_from == "auto" and trainer.state.stopped_early)


def mark_stopped_early(trainer: Engine) -> None:
    """Tell this stop from those that a restart goes on from, such as a time limit."""
    if isinstance(trainer, Engine):
        trainer.state.stopped_early = True


def _carry_early_stop(trainer: Engine) -> None:
    def load(saved: Mapping[str, Any]) -> None:
        trainer.state.stopped_early = bool(saved)

    load({})
    trainer.add_state_part("ending", lambda: {"stopped_early": True} if trainer.state.stopped_early else {}, load)
    trainer.add_event_handler(Events.STARTED, lambda: load({}))


def _save_on(events: list[Any], trainer: Engine, checkpoint: Checkpoint, renew: bool) -> None:
    """With `renew`, a save at an epoch's last step is made again after the epoch.

    A plain engine would resume from the first one in the next epoch, without what EPOCH_COMPLETED did.
    """
    saved_inside: int | None = None
    handles = ExitStack()

    def save() -> None:
        nonlocal saved_inside
        saved_inside = None if trainer.last_event_name == Events.EPOCH_COMPLETED else trainer.state.iteration
        checkpoint(trainer)

    def save_again() -> None:
        if renew and saved_inside == trainer.state.iteration:
            save()

    def go_last() -> None:
        """After the handlers, which change what is saved, and the loggers, which a resume does not call again."""
        handles.close()
        for event in events:
            handles.enter_context(trainer.add_event_observer(event, save))
        handles.enter_context(trainer.add_event_observer(Events.EPOCH_COMPLETED, save_again))

    go_last()
    trainer.add_event_handler(Events.STARTED, go_last)


def _resumes_inexactly(trainer: Engine) -> bool:
    """Whether a trainer that promises an exact resume holds gradients that the ranks have yet to exchange."""
    return trainer.resumes_exactly and not trainer.state_is_complete()


def _find(resume_from: str | os.PathLike[str], checkpoint: Checkpoint) -> Path | None:
    if resume_from == "auto":
        if checkpoint._folder() is None:
            raise ValueError("resume_from='auto' looks in a folder: give output_path, or a save_handler that has one")
        return None if checkpoint.last_checkpoint is None else Path(checkpoint.last_checkpoint)
    path = Path(resume_from).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"resume_from must be a checkpoint file or 'auto', and there is no file {path}")
    return path


def _load(path: Path, to_save: Mapping[str, Any], implied: Mapping[str, Any]) -> None:
    saved = read_checkpoint(path)
    Checkpoint.load_objects({**to_save, **{key: item for key, item in implied.items() if key in saved}}, saved)
    if get_rank() == 0:
        tell(f"resuming from {path}")
        if missing := [key for key in implied if key not in saved]:
            warn(f"{path.name} holds no {' or '.join(missing)}, which will start from the beginning")


def _check_ranks_agree(trainer: Engine) -> None:
    first, last = (all_reduce(trainer.state.iteration, op) for op in ("MIN", "MAX"))
    if first != last:
        raise RuntimeError(f"the ranks would resume at iterations {first} to {last}; all must see the same folder")


def _leave_finished(trainer: Engine, stopped_early: bool) -> None:
    """`run` starts a finished engine over, which a command that was merely submitted again must not do."""
    if trainer.state.iteration == 0:
        return
    position = [trainer.state_dict()]

    def at_first_start() -> None:
        first_start.remove()
        loaded = position.pop()
        if stopped_early or trainer.state.iteration == 0:
            trainer.load_state_dict(loaded)
            trainer.terminate(skip_completed=True)
            if get_rank() == 0:
                how = "stopped early" if stopped_early else "finished"
                tell(f"the run had {how} at iteration {trainer.state.iteration}; there is nothing to train")
        elif _resumes_inexactly(trainer) and get_rank() == 0:
            warn(
                "the resume is not exact: inside an accumulation window, only one rank's gradients are saved; "
                "save at multiples of gradient_accumulation_steps"
            )

    first_start = trainer.add_event_handler(Events.STARTED, at_first_start)
