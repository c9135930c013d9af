"""The handlers that save checkpoints, keep the latest or the best, and load them again."""

import math
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from trackhub import distributed
from trackhub.checkpoints import retention, stateful
from trackhub.checkpoints.retention import Item
from trackhub.checkpoints.savers import DiskSaver, LoggerSaver, SaveInfo, discard_partial_files
from trackhub.checkpoints.scores import MetricScore, ScoreFunction, ScoreReader
from trackhub.engine.engine import Engine, running_engines
from trackhub.engine.events import EventEnum, accepts
from trackhub.loggers.session import sync_journals
from trackhub.support.notices import WarnOnce, warn

StepTransform = Callable[[Engine, Any], int]


class CheckpointEvents(EventEnum):
    """Fired on the engine that called a `Checkpoint`, after it has saved."""

    SAVED_CHECKPOINT = "saved_checkpoint"


def read_checkpoint(path: str | Path, *, lazy: bool = False) -> Any:
    """Return a checkpoint's content. With `lazy` its tensors are mapped on the host, and read only if they are used."""
    location: Any = "cpu" if lazy else _on_this_machine
    return torch.load(Path(path).expanduser(), map_location=location, weights_only=True, mmap=lazy)


def _on_this_machine(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    """Keep the ranks off the writer's GPU, and let a machine that lacks that GPU load all the same."""
    if not location.startswith("cuda") or not torch.cuda.is_available():
        return storage
    if distributed.get_world_size() == 1 and (torch.device(location).index or 0) < torch.cuda.device_count():
        return None  # Where it was.
    return storage.cuda()  # type: ignore[return-value]


class Checkpoint:
    """Saves the state dicts of `to_save`, and keeps the `n_saved` latest, or with a score the `n_saved` highest.

    An old checkpoint goes only when its successor is stored. After a restart the handler takes over the files in its
    folder that have its own names. With several ranks, attach it on all of them; one writes.
    """

    SAVED_CHECKPOINT = CheckpointEvents.SAVED_CHECKPOINT

    def __init__(
        self,
        to_save: Mapping[str, Any],
        save_handler: str | Path | Callable[..., Any],
        filename_prefix: str = "",
        score_function: ScoreFunction | None = None,
        score_name: str | None = None,
        n_saved: int | None = 1,
        global_step_transform: StepTransform | None = None,
        filename_pattern: str | None = None,
        include_self: bool = False,
        greater_or_equal: bool = False,
        save_on_rank: int = 0,
        *,
        require_finite: bool = True,
    ) -> None:
        self.include_self = include_self
        self._set_objects(to_save)
        if not isinstance(save_handler, str | Path) and not callable(save_handler):
            raise TypeError(f"save_handler must be a folder, a BaseSaveHandler or a function, not {save_handler!r}")
        for name, function in (("score_function", score_function), ("global_step_transform", global_step_transform)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be callable, not {function!r}")
        if n_saved is not None and n_saved < 1:
            raise ValueError(f"n_saved must be at least 1, or None to keep all, not {n_saved}")
        if score_function is None and score_name is not None:
            score_function = self.get_default_score_fn(score_name)
        if isinstance(save_handler, str | Path):
            save_handler = DiskSaver(save_handler, save_on_rank=save_on_rank)

        self.save_handler = save_handler
        self.filename_prefix = filename_prefix
        self.score_function = score_function
        self.score_name = score_name
        self.n_saved = n_saved
        self.global_step_transform = global_step_transform
        self.filename_pattern = filename_pattern
        self.greater_or_equal = greater_or_equal
        self.save_on_rank = (
            save_handler.save_on_rank if isinstance(save_handler, DiskSaver | LoggerSaver) else save_on_rank
        )
        self.require_finite = require_finite
        self.ext = "pt"
        self._saved: list[Item] = []
        self._knows_folder = False
        self._read_score = ScoreReader(score_function)
        self._warn_once = WarnOnce()
        self._own_names()  # A bad pattern should fail now, not at the first save.

    @property
    def last_checkpoint(self) -> str | Path | None:
        """The latest checkpoint, or with a score the best: its path if it is in a folder, else its name."""
        kept, folder = self._kept(), self._folder()
        if not kept:
            return None
        return kept[-1].filename if folder is None else folder / kept[-1].filename

    def __call__(self, engine: Engine, *args: Any, **kwargs: Any) -> None:
        step = self.global_step_transform(engine, engine.last_event_name) if self.global_step_transform else None
        if self.score_function is not None:
            priority = self._read_score(self.score_function, engine)
        else:
            priority = step = engine.state.iteration if step is None else int(step)

        # These may need every rank, so they come before any choice that the ranks could make differently.
        saved_engines = [item for item in stateful.objects_in(self.to_save) if isinstance(item, Engine)]
        engines = dict.fromkeys([engine, *running_engines(), *saved_engines])
        verdicts = [each.passes_save_checks() for each in engines if isinstance(each, Engine)]
        if not all(verdicts):
            return
        states = stateful.collect(self.to_save, self.save_on_rank, self._is_writer())

        if math.isnan(priority):
            self._warn_once(f"the score {self.score_name or 'for checkpoints'} is NaN, so nothing is saved for it")
            return
        score = str(priority) if isinstance(priority, int) else f"{priority:.4f}"
        new = Item(priority, self._filename(step, score=score if self.score_function else None))
        if (ranked := self._admit(new)) is None:
            return
        if self.require_finite and (weight := stateful.find_broken_weight(self.to_save)):
            warn(f"{new.filename} is not saved, since {weight} is not finite; require_finite=False would allow it")
            return
        if saved_engines:  # A resume does not repeat the steps so far, so their points must be on disk first.
            sync_journals()
        self._store(states, new, ranked, step)

        event = engine.last_event_name
        engine.register_events(*CheckpointEvents)
        engine.fire_event(CheckpointEvents.SAVED_CHECKPOINT)
        engine.last_event_name = event  # The handlers after this one still belong to that event.

    def reset(self) -> None:
        """Forget the saved checkpoints, and leave their files alone."""
        self._saved, self._knows_folder = [], True

    def state_dict(self) -> OrderedDict[str, Any]:
        return OrderedDict(_saved=[tuple(item) for item in self._kept()])

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a list of checkpoints. Where there is a folder, what is in it decides."""
        stateful.require_keys(state_dict, "_saved")
        self._saved, self._knows_folder = [Item(*item) for item in state_dict["_saved"]], False

    @staticmethod
    def load_objects(to_load: Mapping[str, Any], checkpoint: str | Path | Mapping[str, Any], **kwargs: Any) -> None:
        """Load objects from a checkpoint or its file. `kwargs`, such as `strict=False`, go to the modules."""
        if not isinstance(checkpoint, str | Path | Mapping):
            raise TypeError(f"checkpoint must be a path or a mapping, not {type(checkpoint).__name__}")
        stateful.require_method(to_load, "load_state_dict")
        states = checkpoint if isinstance(checkpoint, Mapping) else read_checkpoint(checkpoint)
        if len(to_load) == 1 and (key := next(iter(to_load))) not in states:
            states = {key: states}  # A lone object is stored without its key.
        stateful.restore(to_load, states, **kwargs)

    def reload_objects(
        self, to_load: Mapping[str, Any], load_kwargs: dict[str, Any] | None = None, **filename_components: Any
    ) -> None:
        """Load from the file of this handler that has the given `global_step`, `score` and `name`."""
        if (folder := self._folder()) is None:
            raise AttributeError("reload_objects needs a save handler with a folder, such as DiskSaver")
        filename = self._filename(filename_components.pop("global_step", None), **{"score": None} | filename_components)
        self.load_objects(to_load, folder / filename, **load_kwargs or {})

    @staticmethod
    def get_default_score_fn(metric_name: str, score_sign: float = 1.0) -> ScoreFunction:
        """The score function that reads a metric; `score_sign=-1` for one where lower is better."""
        if score_sign not in (1, -1):
            raise ValueError(f"score_sign must be 1 or -1, not {score_sign!r}")
        return MetricScore(metric_name, float(score_sign))

    @staticmethod
    def setup_filename_pattern(
        with_prefix: bool = True, with_score: bool = True, with_score_name: bool = True, with_global_step: bool = True
    ) -> str:
        """The default pattern, with the parts asked for."""
        if not with_score and (with_score_name or not with_global_step):
            raise ValueError("without with_score, a pattern needs with_global_step and cannot have with_score_name")
        score = "{score_name}={score}" if with_score_name else "{score}"
        parts = {"{filename_prefix}": with_prefix, "{name}": True, "{global_step}": with_global_step, score: with_score}
        return "_".join(part for part, wanted in parts.items() if wanted) + ".{ext}"

    def _set_objects(self, to_save: Mapping[str, Any]) -> None:
        if not isinstance(to_save, Mapping):
            raise TypeError(
                f"to_save must map names to objects, as in {{'model': model}}, not {type(to_save).__name__}"
            )
        stateful.require_method(to_save, "state_dict")
        if self.include_self and "checkpointer" in to_save:
            raise ValueError("with include_self, the name 'checkpointer' in to_save is taken")
        self.to_save = to_save

    def _is_writer(self) -> bool:
        return bool(distributed.get_rank() == self.save_on_rank)

    def _folder(self) -> Path | None:
        disk = self.save_handler.disk if isinstance(self.save_handler, LoggerSaver) else self.save_handler
        return disk.dirname if isinstance(disk, DiskSaver) else None

    def _pattern(self, with_step: bool) -> str:
        return self.filename_pattern or self.setup_filename_pattern(
            bool(self.filename_prefix), self.score_function is not None, self.score_name is not None, with_step
        )

    def _fixed_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"score_name": self.score_name}
        if self.to_save:  # ModelCheckpoint learns its objects at the first call.
            fields["name"] = next(iter(self.to_save)) if len(self.to_save) == 1 else "checkpoint"
        # A metric named val/accuracy must not become a folder.
        fields = {field: str(value).replace("/", "_") for field, value in fields.items()}
        return fields | {"filename_prefix": self.filename_prefix, "ext": self.ext}

    def _filename(self, step: int | None, **fields: Any) -> str:
        fields = {"name": "checkpoint", "global_step": step} | self._fixed_fields() | fields
        return self._pattern(with_step=step is not None).format(**fields)

    def _own_names(self) -> re.Pattern[str]:
        known = self._fixed_fields()
        if self.score_function is None:
            known["score"] = None
        elif self.global_step_transform is None:
            known["global_step"] = None
        return retention.names_matching(self._pattern(with_step="global_step" not in known), known)

    def _kept(self) -> list[Item]:
        if self._knows_folder or (folder := self._folder()) is None:
            return self._saved
        return retention.find_on_disk(folder, self._own_names(), self.score_function is not None, self._saved)

    def _admit(self, new: Item) -> list[Item] | None:
        if not self._knows_folder:
            self._saved, self._knows_folder = self._kept(), True
            if (folder := self._folder()) is not None and self._is_writer():
                discard_partial_files(folder, self._own_names())
            if self.n_saved is not None and self.score_function is not None:
                self._keep_only(self._saved, self._saved[-self.n_saved :])  # A kill may have come before a removal.
        if self.score_function is not None:
            return retention.admit_by_score(self._saved, new, self.n_saved, self.greater_or_equal)
        if later := [
            item.filename for item in self._saved if item.priority > new.priority and item.filename != new.filename
        ]:
            self._warn_once(f"{', '.join(later)} came from later steps than {new.filename}, and will be left alone")
        return retention.admit_by_step(self._saved, new)

    def _store(self, states: dict[str, Any], new: Item, ranked: list[Item], step: int | None) -> None:
        kept = ranked if self.n_saved is None else ranked[-self.n_saved :]
        if self.include_self:
            states["checkpointer"] = OrderedDict(_saved=[tuple(item) for item in kept])
        if self._is_writer():
            basename = "_".join(filter(None, (self.filename_prefix, self._fixed_fields().get("name", "checkpoint"))))
            info = SaveInfo(basename=basename, score_name=self.score_name, priority=new.priority)
            info.step, info.scored = step, self.score_function is not None
            arguments = (next(iter(states.values())) if len(states) == 1 else states, new.filename, info)
            self.save_handler(*(arguments if accepts(self.save_handler, *arguments) else arguments[:2]))
        self._keep_only(ranked, kept)

    def _keep_only(self, stored: list[Item], kept: list[Item]) -> None:
        self._saved = kept
        if self._is_writer() and hasattr(self.save_handler, "remove"):
            for item in stored[: len(stored) - len(kept)]:
                self.save_handler.remove(item.filename)


class ModelCheckpoint(Checkpoint):
    """A `Checkpoint` with its own `DiskSaver`, given its objects when it is attached.

    `trainer.add_event_handler(Events.EPOCH_COMPLETED, ModelCheckpoint("models"), {"model": model})`
    """

    def __init__(
        self,
        dirname: str | Path,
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
        **kwargs: Any,
    ) -> None:
        saver = DiskSaver(dirname, atomic, create_dir, require_empty, save_on_rank, **kwargs)
        naming = (global_step_transform, filename_pattern, include_self, greater_or_equal)
        super().__init__(
            {}, saver, filename_prefix, score_function, score_name, n_saved, *naming, require_finite=require_finite
        )

    def __call__(self, engine: Engine, to_save: Mapping[str, Any]) -> None:
        if not to_save:
            raise RuntimeError("ModelCheckpoint was given nothing to save")
        self._set_objects(to_save)
        super().__call__(engine)
