"""What an experiment keeps in its run folder, and whether it may use the folder at all."""

import copy
import itertools
import re
from pathlib import Path
from typing import Any

import torch

from trackhub.distributed import get_rank
from trackhub.experiment.checks import file_stem
from trackhub.experiment.files import leaves
from trackhub.experiment.hiding import Hider
from trackhub.experiment.mistakes import OptionsError, hint
from trackhub.experiment.options import Options
from trackhub.journal.folder import RunFolder
from trackhub.journal.run import read_run
from trackhub.support.notices import tell

OPTIONS, CHECKPOINTS, LAST = "options.yaml", "checkpoints", "last"
_DEFINING = re.compile(
    r"(model|optimizer)\..*|dataset\.(import|name|batch_size|train_split|eval_split)|misc\.seed|engine\.accumulation_steps"
)


class ExperimentFolder:
    """Making one only looks, and raises if the options do not fit what is there."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.path = Path(options.exp.dir).expanduser().resolve()
        self.trains = bool(options.get("dataset.train_split"))
        self._resume = options.get("exp.resume")
        self._check_use()
        self.checkpoint = self._find_checkpoint()
        self.changed = self._find_changes() if self.trains else []

    def read_checkpoint(self) -> dict[str, Any] | None:
        """Mapped, so only the tensors that are used are read."""
        if self.checkpoint is None:
            return None
        return dict(torch.load(self.checkpoint, map_location="cpu", weights_only=True, mmap=True))

    def choose_run_dir(self) -> Path:
        """Evaluating a checkpoint is a run of its own, and leaves the record of the training as it is."""
        if self.trains or self.checkpoint is None:
            return self.path
        name = re.sub(r"[^\w.-]", "_", f"{self._options.dataset.eval_split}-{self.checkpoint.stem}")
        paths = (self.path / "evaluations" / f"{name}-{number}" for number in itertools.count(1))
        return next(path for path in paths if not path.exists())

    def save_options(self, run_dir: Path) -> None:
        """The options of an earlier start stay, as `options.1.yaml` and so on, where they were different."""
        current, draft = run_dir / OPTIONS, run_dir / f".{OPTIONS}.new"
        saved = copy.copy(self._options)
        saved._values = saved.to_dict()
        if self.trains and self._resume not in (None, "auto"):  # A rerun would fail on it, or rewind this run.
            del saved._values["exp"]["resume"]
        saved.save(draft)
        if current.exists() and current.read_bytes() != draft.read_bytes():
            earlier = (run_dir / f"options.{number}.yaml" for number in itertools.count(1))
            next(path for path in earlier if not path.exists()).write_bytes(current.read_bytes())
        draft.replace(current)
        if self.changed:
            tell(f"these options have changed since the last start: {', '.join(self.changed)}")

    def _check_use(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise self._options._mistake("exp.dir", f"{self.path} is a file")
        is_run = (self.path / "run.json").exists() or (self.path / "journal").is_dir()
        if not is_run and any(self.path.iterdir()):
            raise self._options._mistake("exp.dir", f"{self.path} holds other files; choose a new or empty folder")
        if is_run and not self._resume:
            advice = "go on with --exp.resume auto, or choose another --exp.dir"
            raise self._options._mistake("exp.dir", f"{self.path} holds a run already; {advice}")
        if is_run and self.trains and RunFolder(self.path).has_writer():
            raise self._options._mistake("exp.dir", f"another process is writing to {self.path}")
        # A start that was killed before it saved its options has no curves either.
        if is_run and self.trains and not (self.path / OPTIONS).exists() and read_run(self.path).scalars:
            problem = f"{self.path} holds a run with no {OPTIONS}, so it is no experiment's; choose another folder"
            raise self._options._mistake("exp.dir", problem)

    def _find_checkpoint(self) -> Path | None:
        if not self._resume:
            return None
        saved = {path.stem: path for path in (self.path / CHECKPOINTS).glob("*.pt")}
        name = LAST if self._resume == "auto" else file_stem(self._resume)
        if name in saved or (self._resume == "auto" and self.trains):
            return saved.get(name)
        advice = hint(name, [*saved, "auto"] if self.trains else saved)
        raise self._options._mistake("exp.resume", f"there is no checkpoint {name!r} in {self.path}{advice}")

    def _find_changes(self) -> list[str]:
        if not (self.path / OPTIONS).exists():
            return []
        try:
            before = dict(leaves(Options._unresolved(self.path / OPTIONS)._written))
        except OptionsError as error:
            if get_rank() == 0:
                tell(f"the earlier options cannot be compared: {error}")
            return []
        values = self._options.to_dict()
        now = dict(leaves(Hider(values).savable(values, self._options._written)))
        keys = (key for key in {**before, **now} if not key.startswith("exp."))
        changed = [key for key in keys if repr(before.get(key)) != repr(now.get(key))]
        if self._resume == "auto" and self.checkpoint and (defining := list(filter(_DEFINING.fullmatch, changed))):
            key = defining[0]
            raise self._options._mistake(
                key,
                f"the run in {self.path} has {before.get(key)!r}, not {now.get(key)!r}; "
                "choose another --exp.dir, or go on with the change by --exp.resume last",
            )
        return changed
