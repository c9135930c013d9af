"""A trainer's own checkpoints: when they are written, and going on from one."""

import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from trackhub.bindings.base import MARKS_KEY
from trackhub.bindings.discovery import bind
from trackhub.checkpoints import layout, retention
from trackhub.checkpoints.checkpoint import Checkpoint
from trackhub.checkpoints.ending import Ending
from trackhub.checkpoints.folders import BucketFolder, folder_at, is_checkpoint, read_checkpoint
from trackhub.checkpoints.naming import Naming
from trackhub.checkpoints.outbox import SIGTERM_PATIENCE
from trackhub.checkpoints.savers import OptionDiskSaver, folder_of
from trackhub.checkpoints.stores import FileStore, Store
from trackhub.checkpoints.unfinished import UnfinishedEvents
from trackhub.distributed import all_reduce, get_rank
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events, members_of
from trackhub.engine.extensions import StatePart
from trackhub.support.notices import tell, warn
from trackhub.support.paths import StrPath
from trackhub.support.urls import local_path, named


class TrainerCheckpoint(Checkpoint):
    """The common handlers' `Checkpoint`, which adds the trainer and the scheduler to `to_save`.

    Without those, a resumed run would take trained weights back to iteration 0. `place` is a folder or a save handler.
    Unless `by_name`, a lone object's file keeps that object's name, and loads straight into it. Make one on every rank.
    """

    def __init__(
        self, trainer: Engine, to_save: Mapping[str, Any], place: Any, scheduler: Any, by_name: bool, /, **options: Any
    ) -> None:
        if isinstance(place, str | os.PathLike):
            writer = options.get("save_on_rank", 0)
            place = OptionDiskSaver(place, "output_path", require_empty=False, save_on_rank=writer)
        self._trainer = trainer
        self._given = to_save
        self._implied = _not_yet_saved({"trainer": trainer, "lr_scheduler": scheduler}, to_save)
        self._lone_name = next(iter(to_save)) if len(to_save) == 1 and self._implied else None
        self._by_name = by_name
        super().__init__({**to_save, **self._implied}, place, **{"filename_prefix": "training", **options})
        self.is_saving = False
        self._saved_inside_epoch_at: int | None = None

    def attach(self, save_event: Any, end_event: Any) -> None:
        """Save on both events: after the handlers, which change the state, and the loggers, which a resume skips."""
        trainer, events = self._trainer, members_of(save_event)
        if not any(event == end_event and getattr(event, "filter", None) is None for event in events):
            events += members_of(end_event)
        if not isinstance(trainer, Engine):  # ignite's has no observers, and no state but its counters.
            for event in events:
                trainer.add_event_handler(event, self)
            return
        for event in events:
            trainer._add_final_observer(event, self._save_trainer)
        if not trainer._resumes_exactly:
            trainer._add_final_observer(Events.EPOCH_COMPLETED, self._save_again, end_event == Events.COMPLETED)
        binding = bind(trainer)
        trainer._evaluation_parts[MARKS_KEY] = StatePart(binding.marks, binding.load_marks)
        self.unfinished = UnfinishedEvents(trainer)
        self._ending = Ending(trainer, self.unfinished, saves_when_completed=end_event == Events.COMPLETED)

    def save_before_stopping(self) -> None:
        """Save, and say so: what a scheduler and torchrun print next reads like a crash."""
        self._save_trainer()
        self.wait()
        folder = folder_of(self.save_handler)
        if isinstance(folder, BucketFolder) and not folder.outbox.finish(SIGTERM_PATIENCE):
            return  # It has said what is left.
        if get_rank() == 0:
            latest = self.last_checkpoint
            outcome = "there is no checkpoint" if latest is None else f"the checkpoint to resume from is {latest}"
            with tqdm.external_write_mode(sys.stderr, nolock=True):  # Or the message would begin at the end of a bar.
                tell(f"stopping on a signal at iteration {self._trainer.state.iteration}; {outcome}")

    def resume(self, resume_from: StrPath) -> None:
        """Load a checkpoint, the latest in a folder, or with "auto" the latest of its own, if there is any."""
        trainer, path = self._trainer, _find(resume_from, self)
        if path is not None:
            _load(path, self._given, self._implied)
        _check_ranks_agree(trainer)
        if trainer.state.iteration:
            # Naming the file is the way to train on after an early stop.
            self._ending.keep(also_early_stop=resume_from == "auto")

    def _save_trainer(self) -> None:
        trainer = self._trainer
        is_after_epoch = trainer.last_event_name == Events.EPOCH_COMPLETED
        self._saved_inside_epoch_at = None if is_after_epoch else trainer.state.iteration
        self.is_saving = True
        try:
            self(trainer)
        finally:
            self.is_saving = False

    def _save_again(self, trainer: Engine, saves_when_completed: bool) -> None:
        """Renew a save at an epoch's last step, so that a resume need not complete the epoch without its sums."""
        is_about_to_save = saves_when_completed and trainer._is_finished()
        if self._saved_inside_epoch_at == trainer.state.iteration and not is_about_to_save:
            self._save_trainer()

    def _sync_after_event(self) -> None:
        """This handler comes after the loggers."""

    def _naming(self) -> Naming:
        naming = super()._naming()
        if self._lone_name is None:
            return naming
        name, other = ("checkpoint", self._lone_name) if self._by_name else (self._lone_name, "checkpoint")
        return replace(naming, name=name, other_names=(other,))

    def _content(self, states: dict[str, Any], store: Store) -> Any:
        name = None if self._by_name or self.include_self else self._lone_name
        if name is not None and isinstance(store, FileStore) and isinstance(states[name], dict):
            return layout.as_state_of(name, states)
        return super()._content(states, store)


def _not_yet_saved(candidates: Mapping[str, Any], to_save: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: item
        for key, item in candidates.items()
        if hasattr(item, "state_dict") and key not in to_save and item not in to_save.values()
    }


def _find(resume_from: StrPath, checkpoint: Checkpoint) -> StrPath | None:
    if resume_from == "auto":
        if folder_of(checkpoint.save_handler) is None:
            raise ValueError("resume_from='auto' looks in a folder: give output_path, or a save_handler that has one")
        return checkpoint.last_checkpoint
    path = local_path(resume_from, "resume_from")
    if is_checkpoint(path):
        return named(path)
    folder, names = folder_at(path), checkpoint._naming().regex()
    folder.refresh(names)
    found = retention.find_in(folder, names, checkpoint.score_function is not None, [])
    if not found:
        raise FileNotFoundError(
            f"resume_from must be a checkpoint, a folder of this trainer's or 'auto', and there is none at {folder}"
        )
    return named(path / found[-1].filename)


def _load(path: StrPath, to_save: Mapping[str, Any], implied: Mapping[str, Any]) -> None:
    saved = layout.by_name(read_checkpoint(path))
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
            warn(f"{Path(path).name} holds no {' or '.join(missing)}, which will start from the beginning")


def _check_ranks_agree(trainer: Engine) -> None:
    first = all_reduce(trainer.state.iteration, "MIN")
    last = all_reduce(trainer.state.iteration, "MAX")
    if first != last:
        raise RuntimeError(f"the ranks would resume at iterations {first} to {last}; all must see the same folder")
