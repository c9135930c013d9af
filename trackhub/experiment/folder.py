"""What an experiment keeps in its run folder, and whether it may use the folder at all."""

import copy
import itertools
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from trackhub.checkpoints.folders import folder_at
from trackhub.distributed import get_rank
from trackhub.journal.folder import RunFolder
from trackhub.mirror.bucket import Bucket
from trackhub.options import files
from trackhub.options.checks import CheckedOptions
from trackhub.options.criteria import file_stem
from trackhub.options.errors import OptionsError
from trackhub.runs.loading import read_run
from trackhub.support.files import atomic_write, explain_disk_errors
from trackhub.support.notices import tell
from trackhub.support.secrets import MASK
from trackhub.support.suggestions import hint
from trackhub.support.trees import flattened
from trackhub.support.urls import named, url_of

OPTIONS = "options.yaml"
CHECKPOINTS = "checkpoints"
EVALUATIONS = "evaluations"
LAST = "last"
AUTO = "auto"

_CHECKPOINT_NAMES = re.compile(r"(.+)\.pt")
_DEFINING_KEYS = (
    "model.",
    "optimizer.",
    "dataset.import.",
    "dataset.name.",
    "dataset.batch_size.",
    "dataset.train_split.",
    "dataset.eval_split.",
    "misc.seed.",
    "engine.accumulation_steps.",
)
"""Keys and sections, each with a dot after it, in which a difference makes it another experiment."""


class ExperimentFolder:
    """The folder `exp.dir`, on a disk or in a bucket. Making this only looks, and raises if the options do not fit."""

    def __init__(self, options: CheckedOptions) -> None:
        self._options = options
        self._trains = bool(options.known.dataset.train_split)
        self._resume = options.known.exp.resume
        self.path = options.run_dir.resolve()
        self._check_use()
        self.checkpoint = self._find_checkpoint()
        """The file that `exp.resume` names, or None for a fresh start."""
        self.changed_keys = self._compare_with_last_start() if self._trains else []
        """The keys of the options that differ from those of the last start."""
        self.run_dir = self._choose_run_dir()
        """The folder that this start records in."""

    def check_writable(self) -> None:
        """Raise an `OSError` that names `exp.dir` if the run cannot be recorded. It leaves nothing behind."""
        with explain_disk_errors(self.run_dir, "exp.dir"):
            existing = next(path for path in (self.run_dir, *self.run_dir.parents) if path.exists())
            tempfile.TemporaryFile(dir=existing).close()

    def save_options(self) -> None:
        """Write `options.yaml`. Those of an earlier start stay, as `options.1.yaml` and so on, if they differ."""
        values = copy.deepcopy(self._options.values)
        if self._trains and self._resume not in (None, AUTO):
            del values["exp"]["resume"]  # A rerun would fail on it, or rewind this run.
        content = replace(self._options, values=values).to_yaml()
        path = self.run_dir / OPTIONS
        with explain_disk_errors(path, "exp.dir"):
            earlier = files.content_of(path) if OPTIONS in _names_in(self.run_dir) else content
            if earlier != content:
                _store(_first_free(self.run_dir, "options.{}.yaml"), earlier)
            _store(path, content)
        if self.changed_keys:
            tell(f"these options have changed since the last start: {', '.join(self.changed_keys)}")

    def _check_use(self) -> None:
        if url_of(self.path):
            try:
                problem = self._why_unusable()
            except (FileNotFoundError, PermissionError, ImportError, ValueError) as error:
                problem = str(error)
        else:
            with explain_disk_errors(self.path, "exp.dir"):
                problem = self._why_unusable()
        if problem:
            raise self._options.mistake("exp.dir", problem)

    def _why_unusable(self) -> str | None:
        path = named(self.path)
        if self.path.is_file():
            return f"{path} is a file"
        names = _names_in(self.path)
        if names.isdisjoint([".trackhub"] if url_of(self.path) else ["run.json", "journal"]):
            return f"{path} holds other files; choose a new or empty folder" if names else None
        if not self._resume:
            return f"{path} holds a run already; go on with --exp.resume auto, or choose another --exp.dir"
        if self._trains and RunFolder(self.path).has_writer():
            return f"another process is writing to {path}"
        # A start that was killed before it saved its options has no curves either.
        if self._trains and OPTIONS not in names and read_run(path).scalars:
            return f"{path} holds a run with no {OPTIONS}, so it is no experiment's; choose another folder"
        return None

    def _find_checkpoint(self) -> Path | None:
        if not self._resume:
            return None
        folder = folder_at(self.path / CHECKPOINTS)
        folder.refresh(_CHECKPOINT_NAMES)
        # A bucket may have shards without their index. On a disk, a damaged file must not pass for a missing one.
        found = folder.find(_CHECKPOINT_NAMES)
        whole = [match for match in found if not url_of(folder.path) or folder.note(match.string) is not None]
        saved = {match[1]: folder.path / match.string for match in whole}
        name = LAST if self._resume == AUTO else file_stem(self._resume)
        may_start_afresh = self._resume == AUTO and self._trains
        if name in saved or may_start_afresh:
            return saved.get(name)
        choices = [*saved, AUTO] if self._trains else list(saved)
        problem = f"there is no checkpoint {name!r} in {named(self.path)}{hint(name, choices)}"
        raise self._options.mistake("exp.resume", problem)

    def _compare_with_last_start(self) -> list[str]:
        """Return the keys that have changed. With `auto`, raise if they make it another experiment."""
        if OPTIONS not in _names_in(self.path):
            return []
        try:
            written, _ = files.read(self.path / OPTIONS)
        except OptionsError as error:
            if get_rank() == 0:
                tell(f"the earlier options cannot be compared: {error}")
            return []
        before = dict(flattened(written))
        now = dict(flattened(self._options.without_secrets()))
        keys = [key for key in before | now if not key.startswith("exp.")]
        changed = [key for key in keys if _differ(before.get(key), now.get(key))]
        defining = [key for key in changed if f"{key}.".startswith(_DEFINING_KEYS)]
        if defining and self._resume == AUTO and self.checkpoint:
            key = defining[0]
            raise self._options.mistake(
                key,
                f"the run in {named(self.path)} has {before.get(key)!r}, not {now.get(key)!r}; "
                "choose another --exp.dir, or go on with the change by --exp.resume last",
            )
        return changed

    def _choose_run_dir(self) -> Path:
        # Evaluating a checkpoint is a run of its own, which leaves the record of the training as it is.
        if self._trains or self.checkpoint is None:
            return self.path
        name = re.sub(r"[^\w.-]", "_", f"{self._options.known.dataset.eval_split}-{self.checkpoint.stem}")
        return _first_free(self.path / EVALUATIONS, f"{name}-{{}}")


def _differ(before: Any, now: Any) -> bool:
    """Return whether two saved values are known to differ. What is masked may change, with the values the same."""
    if before is not None and now is not None and (MASK in repr(before)) != (MASK in repr(now)):
        return False
    return repr(before) != repr(now)  # So that NaN equals itself.


def _store(path: Path, content: bytes) -> None:
    if url := url_of(path.parent):
        Bucket(url).put(path.name, content)
        return
    with atomic_write(path, only_writer=True) as file:
        file.write(content)


def _names_in(folder: Path) -> set[str]:
    if url := url_of(folder):
        return set(Bucket(url).entries())
    return {path.name for path in folder.iterdir()} if folder.exists() else set()


def _first_free(folder: Path, pattern: str) -> Path:
    taken = _names_in(folder)
    return folder / next(name for name in map(pattern.format, itertools.count(1)) if name not in taken)
