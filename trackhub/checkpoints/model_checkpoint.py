"""The checkpoint handler that is given its objects when it is attached."""

from collections.abc import Mapping
from typing import Any

from trackhub.checkpoints.checkpoint import Checkpoint, StepTransform
from trackhub.checkpoints.savers import DiskSaver
from trackhub.checkpoints.scores import ScoreFunction
from trackhub.engine.engine import Engine
from trackhub.support.paths import StrPath


class ModelCheckpoint(Checkpoint):
    """A `Checkpoint` with its own `DiskSaver`, given its objects when it is attached.

    `trainer.add_event_handler(Events.EPOCH_COMPLETED, ModelCheckpoint("models"), {"model": model})`
    """

    def __init__(
        self,
        dirname: StrPath,
        filename_prefix: str = "",
        score_function: ScoreFunction | None = None,
        score_name: str | None = None,
        n_saved: int | None = 1,
        atomic: bool = True,
        require_empty: bool = True,
        create_dir: bool = True,
        global_step_transform: StepTransform | None = None,
        filename_pattern: str | None = None,
        include_self: bool = False,
        greater_or_equal: bool = False,
        save_on_rank: int = 0,
        *,
        require_finite: bool = True,
        background: bool = False,
        **kwargs: Any,
    ) -> None:
        saver = DiskSaver(dirname, atomic, create_dir, require_empty, save_on_rank, **kwargs)
        super().__init__(
            {},
            saver,
            filename_prefix,
            score_function,
            score_name,
            n_saved,
            global_step_transform,
            filename_pattern,
            include_self,
            greater_or_equal,
            require_finite=require_finite,
            background=background,
        )

    def __call__(self, engine: Engine, to_save: Mapping[str, Any]) -> None:
        """Save these objects now, as `Checkpoint` would."""
        if not to_save:
            raise RuntimeError("ModelCheckpoint was given nothing to save")
        self._set_objects(to_save)
        super().__call__(engine)
