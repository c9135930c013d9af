"""The handler that saves checkpoints, keeps the latest or the best, and loads them again."""

import math
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from trackhub import distributed
from trackhub.checkpoints import layout, ownership, retention, stateful
from trackhub.checkpoints.agreement import MarksCourier, WritersVerdict
from trackhub.checkpoints.background import BackgroundWrite, CopyMemory, copy_to_host
from trackhub.checkpoints.folders import read_checkpoint
from trackhub.checkpoints.naming import SCORE_DECIMALS, Naming, default_pattern, format_score
from trackhub.checkpoints.retention import Admission, Item
from trackhub.checkpoints.savers import DiskSaver, LoggerSaver, OptionDiskSaver, SaveInfo, folder_of, shown_place
from trackhub.checkpoints.scores import MetricScore, ScoreFunction, ScoreReader, sign_from_name
from trackhub.checkpoints.shard_detection import holds_shards, is_sharded_object
from trackhub.checkpoints.shard_files import with_sums_taken
from trackhub.checkpoints.stores import FileStore, FolderStore, Store, require_disk_saver
from trackhub.engine.engine import Engine, leave_after_run, running_engines
from trackhub.engine.events import EventEnum
from trackhub.session.session import sync_journals
from trackhub.support.arguments import refuse_text
from trackhub.support.notices import WarnOnce
from trackhub.support.paths import StrPath

StepTransform = Callable[[Engine, Any], int]


class CheckpointEvents(EventEnum):
    """Fired on the engine that called a `Checkpoint`, after it has saved."""

    SAVED_CHECKPOINT = "saved_checkpoint"


class Checkpoint:
    """Saves the state dicts of `to_save`, and keeps the `n_saved` latest, or with a score the `n_saved` highest.

    An old checkpoint goes only when its successor is stored. After a resume the handler takes over the files in its
    folder that have its own names; a new training moves them into a subfolder. With several ranks, attach it on all of
    them: one writes a file, or for sharded state all write a folder. With `background`, training goes on as soon as
    the state has been copied.
    """

    SAVED_CHECKPOINT = CheckpointEvents.SAVED_CHECKPOINT
    """The event that fires after each save."""

    def __init__(
        self,
        to_save: Mapping[str, Any],
        save_handler: StrPath | Callable[..., Any],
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
        background: bool = False,
    ) -> None:
        self.include_self = include_self
        self._set_objects(to_save)
        if not isinstance(save_handler, str | os.PathLike) and not callable(save_handler):
            raise TypeError(f"save_handler must be a folder, a BaseSaveHandler or a function, not {save_handler!r}")
        for name, function in (("score_function", score_function), ("global_step_transform", global_step_transform)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be callable, not {function!r}")
        refuse_text(n_saved=n_saved, save_on_rank=save_on_rank)
        if n_saved is not None and n_saved < 1:
            raise ValueError(f"n_saved must be at least 1, or None to keep all, not {n_saved}")
        if score_function is None and score_name is not None:
            score_function = self.get_default_score_fn(score_name)
        if isinstance(save_handler, str | os.PathLike):
            save_handler = OptionDiskSaver(save_handler, "save_handler", save_on_rank=save_on_rank)
        if isinstance(save_handler, DiskSaver | LoggerSaver):
            save_on_rank = save_handler.save_on_rank
        if self._has_sharded_objects():
            require_disk_saver(save_handler)

        self.save_handler = save_handler
        self.filename_prefix = filename_prefix
        self.score_function = score_function
        self.score_name = score_name
        self.n_saved = n_saved
        self.global_step_transform = global_step_transform
        self.filename_pattern = filename_pattern
        self.greater_or_equal = greater_or_equal
        self.save_on_rank = save_on_rank
        self.require_finite = require_finite
        self._background = background
        self.ext = "pt"
        """The suffix of the files' names."""
        self._owner = ownership.Owner()
        self._number: int | None = None  # Of the last save into the folder.
        self._memory = CopyMemory.shared()
        self._in_flight: tuple[BackgroundWrite, Engine] | None = None
        self._saved: list[Item] = []  # From worst to best, or without scores from oldest to newest.
        self._knows_folder = False  # Whether `_saved` has been checked against the folder.
        self._read_score = ScoreReader(
            score_function, "the best checkpoints", maximising=sign_from_name(score_function) > 0
        )
        self._verdict = WritersVerdict()
        self._courier = MarksCourier()
        self._warn_of_skip = WarnOnce()
        self._warn_of_later_steps = WarnOnce()
        names = self._naming().regex()  # A bad pattern should fail now, not at the first save.
        if folder := folder_of(save_handler):
            folder.refresh(names)

    @property
    def last_checkpoint(self) -> str | Path | None:
        """The latest checkpoint, or with a score the best: its path or URL if it is in a folder, else its name."""
        folder = folder_of(self.save_handler)
        if folder and not self._knows_folder:
            folder.refresh(self._naming().regex())
        kept = self._kept()
        return shown_place(self.save_handler, kept[-1].filename) if kept else None

    def __call__(self, engine: Engine, *args: Any, **kwargs: Any) -> None:
        """Save a checkpoint now, unless its score is too low or the state has diverged."""
        step, priority = self._step_and_priority(engine)
        self.wait()
        if not _pass_save_checks([engine, *running_engines(), *self._saved_engines()]):
            return
        self._follow_training(engine)
        store = self._store()
        admission = store.agree(self._admit(step, priority), f"{self._subject()}/{step}")
        if admission is None:
            return
        store, states = self._collect(store)
        if self._weights_are_fit(store, admission.new):
            self._write(engine, store, states, admission, step)

    def wait(self) -> None:
        """Wait for a background save, if one is in flight; then raise its error, or fire `SAVED_CHECKPOINT`."""
        if self._in_flight is None:
            return
        write, engine = self._in_flight
        write.join()
        self._in_flight = None
        if write.finish():
            _fire_saved_event(engine)

    def reset(self) -> None:
        """Forget the saved checkpoints, and leave their files alone."""
        self._join()
        self._saved = []
        self._knows_folder = True

    def state_dict(self) -> OrderedDict[str, Any]:
        """Return the list of kept checkpoints."""
        return _as_state_dict(self._kept())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a list of checkpoints. Where there is a folder, what is in it decides."""
        stateful.require_keys(state_dict, "_saved")
        self._join()
        self._saved = [Item(*item) for item in state_dict["_saved"]]
        self._knows_folder = False
        self._owner.claim_all()

    @staticmethod
    def load_objects(to_load: Mapping[str, Any], checkpoint: StrPath | Mapping[str, Any], **kwargs: Any) -> None:
        """Load objects from a checkpoint, its path or its URL. `kwargs`, such as `strict=False`, go to modules."""
        if not isinstance(checkpoint, str | os.PathLike | Mapping):
            raise TypeError(f"checkpoint must be a path or a mapping, not {type(checkpoint).__name__}")
        stateful.require_method(to_load, "load_state_dict")
        content = checkpoint if isinstance(checkpoint, Mapping) else read_checkpoint(checkpoint)
        states = layout.by_name(content)
        if len(to_load) == 1:
            (key,) = to_load
            if key not in states:  # A lone object is stored without its key.
                states = {key: content}
        try:
            stateful.restore(to_load, states, **kwargs)
        except Exception as error:
            if not isinstance(checkpoint, Mapping):
                error.add_note(f"The checkpoint is {checkpoint}")
            raise
        ownership.note_loaded(list(stateful.objects_in(to_load)))

    def reload_objects(
        self, to_load: Mapping[str, Any], load_kwargs: dict[str, Any] | None = None, **filename_components: Any
    ) -> None:
        """Load from the file of this handler that has the given `global_step`, `score` and `name`."""
        folder = folder_of(self.save_handler)
        if folder is None:
            raise AttributeError("reload_objects needs a save handler with a folder, such as DiskSaver")
        step = filename_components.pop("global_step", None)
        filename = self._naming().filename(step, **{"score": None, **filename_components})
        self.load_objects(to_load, folder.path / filename, **load_kwargs or {})

    @staticmethod
    def get_default_score_fn(metric_name: str, score_sign: float | None = None) -> ScoreFunction:
        """Return the score function that reads a metric; `score_sign=-1` for one where lower is better.

        Without a sign, `Checkpoint` and `EarlyStopping` take lower for better if the metric is named like a loss.
        """
        if score_sign not in (1, -1, None):
            raise ValueError(f"score_sign must be 1 or -1, not {score_sign!r}")
        return MetricScore(metric_name, score_sign)

    @staticmethod
    def setup_filename_pattern(
        with_prefix: bool = True, with_score: bool = True, with_score_name: bool = True, with_global_step: bool = True
    ) -> str:
        """Return the default pattern, with the parts asked for."""
        return default_pattern(with_prefix, with_score, with_score_name, with_global_step)

    def _set_objects(self, to_save: Mapping[str, Any]) -> None:
        if not isinstance(to_save, Mapping):
            raise TypeError(
                f"to_save must map names to objects, as in {{'model': model}}, not {type(to_save).__name__}"
            )
        stateful.require_method(to_save, "state_dict")
        if self.include_self and "checkpointer" in to_save:
            raise ValueError("with include_self, the name 'checkpointer' in to_save is taken")
        self.to_save = to_save

    def _has_sharded_objects(self) -> bool:
        return any(map(is_sharded_object, stateful.objects_in(self.to_save)))

    def _saved_engines(self) -> list[Engine]:
        return [item for item in stateful.objects_in(self.to_save) if isinstance(item, Engine)]

    def _join(self) -> None:
        """Wait until a background save has ended, and with it the changes to `_saved`."""
        if self._in_flight is not None:
            self._in_flight[0].join()

    @contextmanager
    def _waiting_at_exit(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._join()
        self.wait()  # Not after an error, which the other ranks may not share: the event's handlers may need them.

    def _is_writer(self) -> bool:
        return bool(distributed.get_rank() == self.save_on_rank)

    def _naming(self) -> Naming:
        """Return the naming that the public attributes give now, since users may change them."""
        has_score = self.score_function is not None
        parts = (bool(self.filename_prefix), has_score, self.score_name is not None)
        name = next(iter(self.to_save), None) if len(self.to_save) <= 1 else "checkpoint"
        return Naming(
            pattern_with_step=self.filename_pattern or self.setup_filename_pattern(*parts, True),
            pattern_without_step=self.filename_pattern or self.setup_filename_pattern(*parts, not has_score),
            prefix=self.filename_prefix,
            name=name,
            score_name=self.score_name,
            extension=self.ext,
            has_score=has_score,
            has_step=not has_score or self.global_step_transform is not None,
        )

    def _step_and_priority(self, engine: Engine) -> tuple[int | None, float]:
        step = None
        if self.global_step_transform is not None:
            step = self.global_step_transform(engine, engine.last_event_name)
        if self.score_function is not None:
            return step, sign_from_name(self.score_function) * self._read_score(self.score_function, engine)
        step = engine.state.iteration if step is None else int(step)
        return step, step

    def _subject(self) -> str:
        """Return what tells this handler from others in the ranks' exchanges."""
        return f"{self.save_on_rank}/{self._naming().regex().pattern}"

    def _follow_training(self, engine: Engine) -> None:
        counts_steps = self.score_function is None and self.global_step_transform is None
        if self._owner.follow(engine, list(stateful.objects_in(self.to_save)), counts_steps=counts_steps):
            self._saved, self._knows_folder = [], False
        if not self._knows_folder:
            self._take_over_folder()

    def _store(self) -> Store:
        if self._has_sharded_objects():
            return FolderStore(self.save_handler)
        return FileStore(self.save_handler, self.save_on_rank, self._verdict if self.score_function else None)

    def _collect(self, store: Store) -> tuple[Store, dict[str, Any]]:
        """Return the states and their store. That an object of the user's own is sharded shows only in its state."""
        BackgroundWrite.join_latest()
        states = store.collect(self.to_save)
        if distributed.group_size() > 1 and self.save_on_rank != 0:
            self._courier.carry(self._subject(), self.to_save, states, self.save_on_rank)
        if distributed.group_size() > 1 and isinstance(store, FileStore) and holds_shards(states):
            return FolderStore(self.save_handler), with_sums_taken(states)
        return store, states

    def _weights_are_fit(self, store: Store, new: Item) -> bool:
        weight = store.find_broken_weight(self.to_save) if self.require_finite else None
        if weight is not None:
            self._warn_of_skip(
                f"{new.filename} is not saved, since {weight} is not finite; require_finite=False would allow it"
            )
        return weight is None

    def _kept(self) -> list[Item]:
        self._join()
        folder = folder_of(self.save_handler)
        if self._knows_folder or folder is None:
            return self._saved
        is_scored = self.score_function is not None
        return retention.find_in(folder, self._naming().regex(), is_scored, self._saved)

    def _take_over_folder(self) -> None:
        """Adopt the files of an earlier process, and finish what a kill may have kept it from doing."""
        folder = folder_of(self.save_handler)
        if folder is not None:
            folder.catch_up(self._naming().regex())
        found = self._kept()
        self._saved = [item for item in found if folder is None or self._owner.owns(folder, item.filename)]
        self._knows_folder = True
        self._set_aside(found)
        if folder is not None and self._is_writer():
            folder.discard_partial(self._naming().regex())
        if self.n_saved is not None and self.score_function is not None:
            self._keep_only(self._saved, self._saved[-self.n_saved :])

    def _admit(self, step: int | None, priority: float) -> Admission | None:
        """Return the new checkpoint and its place among the kept ones, or None if it is not good enough to save."""
        if math.isnan(priority):
            self._warn_of_skip(f"the score {self.score_name or 'for checkpoints'} is NaN, so nothing is saved for it")
            return None
        new = Item(priority, self._filename(step, priority))
        ranked = self._rank(new)
        return None if ranked is None else Admission(new, ranked)

    def _filename(self, step: int | None, priority: float) -> str:
        """Return the name for a new checkpoint: with more decimals, if it would be that of one with another score."""
        naming = self._naming()
        if self.score_function is None:
            return naming.filename(step, score=None)
        names = [naming.filename(step, score=format_score(priority, decimals)) for decimals in SCORE_DECIMALS]
        staying = self._saved
        if self.n_saved is not None and len(staying) >= self.n_saved:
            staying = staying[len(staying) - self.n_saved + 1 :]
        taken = {item.filename for item in staying if item.priority != priority}
        return next((name for name in names if name not in taken), names[0])

    def _rank(self, new: Item) -> list[Item] | None:
        if self.score_function is not None:
            return retention.admit_by_score(self._saved, new, self.n_saved, self.greater_or_equal)
        others = [item for item in self._saved if item.filename != new.filename]
        later = ", ".join(item.filename for item in others if item.priority > new.priority)
        if later:
            self._warn_of_later_steps(f"{later} came from later steps than {new.filename}, and will be left alone")
        return retention.admit_by_step(self._saved, new)

    def _write(
        self, engine: Engine, store: Store, states: dict[str, Any], admission: Admission, step: int | None
    ) -> None:
        """Save on this thread, or start to on another."""
        if not self._background:
            if self._save(store, states, admission, step):
                _fire_saved_event(engine)
            return
        if store.writes_here:
            # Another handler may keep the tensors that it is given, so those are not used again.
            is_done_with_them = type(self.save_handler) in (DiskSaver, OptionDiskSaver, LoggerSaver)
            states = copy_to_host(states, self._memory if is_done_with_them else CopyMemory())
        save = partial(self._save, store, states, admission, step)
        self._in_flight = BackgroundWrite(admission.new.filename, save), engine
        leave_after_run(self._waiting_at_exit())

    def _save(self, store: Store, states: dict[str, Any], admission: Admission, step: int | None) -> bool:
        """Save the new checkpoint, then delete those that it replaces. Returns whether to announce it."""
        if self._saved_engines():  # A resume does not repeat the steps so far, so their points must be on disk first.
            sync_journals()
        new, ranked = admission
        kept = ranked if self.n_saved is None else ranked[-self.n_saved :]
        if self.include_self:
            states["checkpointer"] = _as_state_dict(kept)
        info = SaveInfo(basename=self._naming().basename(), score_name=self.score_name, priority=new.priority)
        info.step = step
        info.series = self._naming().regex().pattern
        info.scored = self.score_function is not None
        info.training, info.number = self._owner.training, self._next_number()
        self._set_aside([new])  # Another training may be using the folder at the same time.
        store.write(self._content(states, store), new.filename, info)
        if info.was_stored:
            self._keep_only(ranked, kept)
        # The other ranks cannot know of a failure, and handlers of the event may need all ranks.
        return info.was_stored or distributed.group_size() > 1

    def _content(self, states: dict[str, Any], store: Store) -> Any:
        """Return what the file holds: the states by name, or a lone one by itself."""
        return next(iter(states.values())) if len(states) == 1 else states

    def _next_number(self) -> int:
        folder = folder_of(self.save_handler)
        if self._number is None and folder is not None and self._is_writer():
            self._number = retention.last_number(folder, self._naming().regex())
        self._number = (self._number or 0) + 1
        return self._number

    def _set_aside(self, items: list[Item]) -> None:
        folder = folder_of(self.save_handler)
        if folder is not None and self._is_writer():
            self._owner.set_aside(folder, [item.filename for item in items])

    def _keep_only(self, stored: list[Item], kept: list[Item]) -> None:
        """Delete the checkpoints that come before `kept`, which is the end of `stored`."""
        self._saved = kept
        if self._is_writer() and hasattr(self.save_handler, "remove"):
            dropped = stored[: len(stored) - len(kept)]
            self._set_aside(dropped)
            for item in dropped:
                self.save_handler.remove(item.filename)


def _pass_save_checks(engines: list[Any]) -> bool:
    """Return whether all these engines allow a save. Other libraries' engines have no checks."""
    verdicts = [engine._passes_save_checks() for engine in dict.fromkeys(engines) if isinstance(engine, Engine)]
    return all(verdicts)


def _fire_saved_event(engine: object) -> None:
    if not isinstance(engine, Engine):  # ignite's takes only events of its own.
        return
    event = engine.last_event_name
    engine.register_events(*CheckpointEvents)
    engine.fire_event(CheckpointEvents.SAVED_CHECKPOINT)
    engine.last_event_name = event  # The handlers after this one still belong to that event.


def _as_state_dict(kept: list[Item]) -> OrderedDict[str, Any]:
    return OrderedDict(_saved=[tuple(item) for item in kept])
