"""`TrainingArguments(report_to="trackhub")`, which works once this module is imported."""

import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_callback import ExportableState

from trackhub.bindings.transformers import TransformersBinding
from trackhub.journal.folder import fetched
from trackhub.loggers.base import Opening
from trackhub.loggers.door import open_logger
from trackhub.loggers.hub import HubLogger, RunOptions
from trackhub.loggers.setup.standard import StandardHandlers, WhatToLog
from trackhub.session.session import sync_journals
from trackhub.settings import read_settings
from trackhub.support.exits import uncaught_error


@dataclass(eq=False)
class _Trainer:
    """As much of a trainer as its callbacks are shown."""

    args: Any
    state: Any
    model: Any
    _train_batch_size: int


class _CallbackBinding(TransformersBinding):
    """Follows a trainer by its callbacks alone, which are given neither the trainer nor its exceptions."""

    is_training = False
    _marks_entry = "report_to"

    def _hook_into(self, engine: Any) -> None:
        pass

    def optimizers(self) -> tuple[()]:
        return ()  # The trainer reports its rate.

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        self._evaluates_other_data = not self.is_training and _is_given_other_data()
        super().on_log(*args, **kwargs)

    @property
    def failure(self) -> BaseException | None:
        if not self.is_training:
            return None
        return uncaught_error() or RuntimeError("the training stopped before its end")


def _is_given_other_data() -> bool:
    """Return whether the `evaluate` that calls back has other data than its trainer's. Only its frame shows that."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "evaluate" and isinstance(trainer := frame.f_locals.get("self"), Trainer):
            given = frame.f_locals.get("eval_dataset")
            return given is not None and trainer.eval_dataset is not None and given is not trainer.eval_dataset
    return False


class TrackhubCallback(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Records each training of a `Trainer` as a run, for the backends of the settings.

    A checkpoint names its run's folder within the root, so a resumed training continues that run. An evaluation after
    the training is added to it.
    """

    def __init__(self) -> None:
        self._run_dir: Path | None = None
        self._folder_in_root: str | None = None
        self._binding: _CallbackBinding | None = None
        self._logger: HubLogger | None = None

    @property
    def logger(self) -> HubLogger | None:
        """The logger while the trainer trains, for tables and images. It is None on other ranks than 0."""
        return self._logger

    @property
    def run_dir(self) -> Path | None:
        """The folder of the latest training's run, once that has begun."""
        return self._run_dir

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps of this callback. The trainer calls this, and the `on_*` methods."""
        return {"args": {}, "attributes": {}, "folder": self._folder_in_root}

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """Start a run, or continue that of the checkpoint."""
        self._close()
        if not state.is_world_process_zero:
            return
        self._run_dir = self._run_dir_in(state) if state.global_step else None
        binding = self._open(args, state, model, reopens=False)
        binding.is_training = True
        binding.on_train_begin(args, state)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Note the step."""
        if self._binding is not None:
            self._binding.on_step_end(args, state)

    def on_save(self, *_: Any, **__: Any) -> None:
        """Put all that was logged on disk, so that the run is never behind a checkpoint."""
        sync_journals()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """End the run."""
        if self._binding is not None:
            self._binding.is_training = False
            self._binding.on_train_end(args, state)
        self._close()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, model: Any = None, **_: Any) -> None:
        """Log what the trainer reports of its training or of an evaluation."""
        if self._binding is not None and self._logger is not None:
            self._binding.on_log(logs=logs)
        elif state.is_world_process_zero:
            self._open(args, state, model, reopens=self._run_dir is not None).on_log(logs=logs)
            self._close()

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **others: Any) -> None:
        """Log the metrics of `predict`."""
        self.on_log(args, state, control, metrics, **others)

    def _run_dir_in(self, state: Any) -> Path | None:
        """Return the run folder that the loaded checkpoint names, if that is still a run."""
        saved = state.stateful_callbacks.get(type(self).__name__, {})
        named = saved.get("folder") or saved.get("attributes", {}).get("_run_dir")  # Format 2 kept the whole path.
        if not isinstance(named, str):
            return None
        run_dir = read_settings().root_folder / named
        return run_dir if fetched(run_dir, or_nothing=True).is_run() else None

    def _open(self, args: Any, state: Any, model: Any, *, reopens: bool) -> _CallbackBinding:
        if self._binding is None or not reopens:
            self._binding = _CallbackBinding(_Trainer(args, state, model, state.train_batch_size))
        handlers = StandardHandlers(self._binding, None, None, 1, WhatToLog("all", "all", "iteration"))
        options = RunOptions(run_dir=self._run_dir, if_exists="continue" if reopens else None)
        self._logger = handlers.attach(open_logger(None, options, Opening(announces=not reopens)))
        self._run_dir = run_dir = self._logger.run_dir
        is_in_root = run_dir is not None and run_dir.parent == read_settings().root_folder.resolve()
        self._folder_in_root = run_dir.name if run_dir and is_in_root else None
        # The trainer fails at its next save if the checkpoint that it resumed from has no such entry.
        state.stateful_callbacks[type(self).__name__] = self.state()
        return self._binding

    def _close(self) -> None:
        logger, self._logger = self._logger, None
        if logger is not None:
            logger.close()


INTEGRATION_TO_CALLBACK["trackhub"] = TrackhubCallback
