"""A trainer's own checkpoints: when they are written, and going on from one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trackhub.distributed import all_reduce, get_rank
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events, members_of
from trackhub.notices import tell
from trackhub.training.checkpoint import Checkpoint
from trackhub.training.savers import DiskSaver
from trackhub.training.sigterm import SaveOnSigterm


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
    # As observers they come after every handler that changes what is saved.
    trainer.add_event_observer(save_event, checkpoint)
    if resumable and not any(event == end_event and event.filter is None for event in members_of(save_event)):
        trainer.add_event_observer(end_event, checkpoint)
    if save_on_sigterm:
        SaveOnSigterm(checkpoint).attach(trainer)
    if resume_from is not None:
        _load(_find(resume_from, checkpoint), to_save, implied)
        _check_ranks_agree(trainer)
        _leave_finished(trainer)


def _find(resume_from: str | os.PathLike[str], checkpoint: Checkpoint) -> Path | None:
    if resume_from == "auto":
        if checkpoint._folder() is None:
            raise ValueError("resume_from='auto' looks in a folder: give output_path, or a save_handler that has one")
        return None if checkpoint.last_checkpoint is None else Path(checkpoint.last_checkpoint)
    path = Path(resume_from).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"resume_from must be a checkpoint file or 'auto', and there is no file {path}")
    return path


def _load(path: Path | None, to_save: Mapping[str, Any], implied: Mapping[str, Any]) -> None:
    if path is not None:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        Checkpoint.load_objects({**to_save, **{key: item for key, item in implied.items() if key in saved}}, saved)
        if get_rank() == 0:
            tell(f"resuming from {path}")


def _check_ranks_agree(trainer: Engine) -> None:
    first, last = (all_reduce(trainer.state.iteration, op) for op in ("MIN", "MAX"))
    if first != last:
        raise RuntimeError(f"the ranks would resume at iterations {first} to {last}; all must see the same folder")


def _leave_finished(trainer: Engine) -> None:
    """`run` starts a finished engine over, which a command that was merely submitted again must not do."""
    if trainer.state.iteration == 0:
        return
    position = [trainer.state_dict()]

    def at_first_start() -> None:
        first_start.remove()
        loaded = position.pop()
        if trainer.state.iteration == 0:
            trainer.load_state_dict(loaded)
            trainer.terminate(skip_completed=True)
            if get_rank() == 0:
                tell(f"the run had finished at iteration {trainer.state.iteration}; there is nothing to train")

    first_start = trainer.add_event_handler(Events.STARTED, at_first_start)
