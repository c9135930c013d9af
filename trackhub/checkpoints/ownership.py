"""Which training a checkpoint belongs to, and moving those of another training out of the way.

A trainer that starts from iteration 0 is a new training. Its id is in its state, and in each checkpoint's note.
"""

import uuid
from collections.abc import Collection, Iterable
from typing import Any
from weakref import WeakSet

from torch import nn

from trackhub import distributed
from trackhub.checkpoints.folders import Folder
from trackhub.engine.engine import Engine, running_engines
from trackhub.support.notices import tell
from trackhub.support.urls import named

UNNAMED = ""
"""The id of a training that was resumed from a state without one. All that is in its folder is taken to be its own."""

_resumed_modules: WeakSet[nn.Module] = WeakSet()


def note_loaded(objects: Collection[Any]) -> None:
    """Remember that models were loaded with more than their weights: without a trainer, only that shows a resume."""
    models = [item for item in objects if isinstance(item, nn.Module)]
    if len(models) < len(objects):
        _resumed_modules.update(part for model in models for part in model.modules())


class Owner:
    """The training that one handler saves for."""

    def __init__(self) -> None:
        self.training: str | None = None
        """Its id, which is known from the handler's first call."""
        self._earlier: set[str] = set()  # The ids that it went by before its trainer was known.
        self._has_trainer = False

    def follow(self, engine: Any, objects: Collection[Any], *, counts_steps: bool) -> bool:
        """Work out the training from a call by `engine`, and return whether it is another than at the last call.

        `counts_steps` says that checkpoints are ranked by that engine's iteration, so that it is no evaluator.
        """
        before, trainer = self.training, _trainer_of(engine, objects, counts_steps)
        if trainer is None:
            if before is None:
                self.training = _training_without_trainer(engine, objects)
            return False
        had_trainer, self._has_trainer = self._has_trainer, True
        self.training = _training_of(trainer)
        if before is None or before == self.training:
            return False
        if had_trainer and self.training != UNNAMED:
            self._earlier.clear()
            return True
        self._earlier.add(before)
        return False

    def claim_all(self) -> None:
        """Take whatever is in the folder for this training's own."""
        self._earlier.add(UNNAMED)

    def owns(self, folder: Folder, filename: str) -> bool:
        """Return whether this is not another training's checkpoint."""
        own = {self.training or UNNAMED, *self._earlier}
        note = None if UNNAMED in own else folder.note(filename)
        return note is None or note.get("training") in own

    def set_aside(self, folder: Folder, filenames: Iterable[str]) -> None:
        """Move those that are another training's into a subfolder for that training."""
        homes = set()
        for filename in [name for name in filenames if not self.owns(folder, name)]:
            training = str((folder.note(filename) or {}).get("training", ""))
            homes.add(folder.move(filename, f"earlier-{training if training.isalnum() else 'training'}"))
        for home in sorted(homes):
            tell(f"{folder} held checkpoints of another training, which are now in {named(folder.path / home)}")


def _trainer_of(engine: Any, objects: Collection[Any], counts_steps: bool) -> Engine | None:
    saved = [item for item in objects if isinstance(item, Engine)]
    running = running_engines()
    if saved:
        return next((item for item in running if item in saved), saved[0])
    if running and (running[0] is not engine or counts_steps):
        return running[0]
    return None


def _training_without_trainer(engine: Any, objects: Collection[Any]) -> str:
    if any(isinstance(item, nn.Module) and item in _resumed_modules for item in objects):
        return UNNAMED
    return _training_of(engine) if isinstance(engine, Engine) else _new_id()


def _training_of(trainer: Engine) -> str:
    if trainer._training_id is None:
        is_new = trainer._began_at_zero or trainer.state.iteration == 0
        trainer._training_id = _new_id() if is_new else UNNAMED
    return trainer._training_id


def _new_id() -> str:
    own = uuid.uuid4().hex[:8]
    if distributed.group_size() == 1:
        return own
    # The first rank names it for all, since handlers may write on different ranks.
    shared: bytes = distributed.key_value_store().compare_set(distributed.next_key("training"), "", own)
    return shared.decode()
