"""`TrainingArguments(report_to="trackhub")`, which works once this module is imported."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer_callback import ExportableState

from trackhub.bindings.transformers import TransformersBinding
from trackhub.integrations.lazy_logger import ReopenedLogger
from trackhub.journal.folder import RunFolder
from trackhub.loggers.hub import HubLogger
from trackhub.loggers.setup.standard import StandardHandlers, WhatToLog
from trackhub.session.session import sync_journals
from trackhub.support import shutdown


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

    def _hook_into(self, engine: Any) -> None:
        pass

    def optimizers(self) -> tuple[()]:
        return ()  # The trainer reports its rate.

    @property
    def failure(self) -> BaseException | None:
        if not self.is_training:
            return None
        return shutdown.uncaught_error() or RuntimeError("the training stopped before its end")


class TrackhubCallback(TrainerCallback, ExportableState):  # type: ignore[misc]
    """Records each training of a `Trainer` as a run, for the backends of the settings.

    A checkpoint names its run folder, so a resumed training continues that run. An evaluation after the training is
    added to it.
    """

    def __init__(self) -> None:
        self._run_dir: str | None = None
        self._binding: _CallbackBinding | None = None
        self._logger: HubLogger | None = None

    @property
    def logger(self) -> HubLogger | None:
        """The logger while the trainer trains, for tables and images. It is None on other ranks than 0."""
        return self._logger

    @property
    def run_dir(self) -> Path | None:
        """The folder of the latest training's run, once that has begun."""
        return None if self._run_dir is None else Path(self._run_dir)

    def state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps of this callback. The trainer calls this, and the `on_*` methods."""
        return {"args": {}, "attributes": {"_run_dir": self._run_dir}}

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """Start a run, or continue that of the checkpoint."""
        self._close()
        if not state.is_world_process_zero:
            return
        self._run_dir = self._run_dir_in(state) if state.global_step else None
        binding = self._open(args, state, model, HubLogger)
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
            self._open(args, state, model, ReopenedLogger if self._run_dir else HubLogger).on_log(logs=logs)
            self._close()

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any = None, **others: Any) -> None:
        """Log the metrics of `predict`."""
        self.on_log(args, state, control, metrics, **others)

    def _run_dir_in(self, state: Any) -> str | None:
        """Return the run folder that the loaded checkpoint names, if that is still a run."""
        saved = state.stateful_callbacks.get(type(self).__name__, {})
        run_dir = saved.get("attributes", {}).get("_run_dir")
        is_path = isinstance(run_dir, str) and Path(run_dir).is_absolute()
        return run_dir if is_path and RunFolder(run_dir).is_run() else None

    def _open(self, args: Any, state: Any, model: Any, logger_class: type[HubLogger]) -> _CallbackBinding:
        trainer = _Trainer(args, state, model, state.train_batch_size)
        if self._binding is None or logger_class is HubLogger:
            self._binding = _CallbackBinding(trainer)
        handlers = StandardHandlers(self._binding, None, None, 1, WhatToLog("all", "all", "iteration"))
        logger = logger_class(run_dir=self._run_dir, if_exists="continue" if self._run_dir else None)
        self._logger = handlers.attach(logger)
        self._run_dir = None if self._logger.run_dir is None else str(self._logger.run_dir)
        # The trainer fails at its next save if the checkpoint that it resumed from has no such entry.
        state.stateful_callbacks[type(self).__name__] = self.state()
        return self._binding

    def _close(self) -> None:
        logger, self._logger = self._logger, None
        if logger is not None:
            logger.close()


INTEGRATION_TO_CALLBACK["trackhub"] = TrackhubCallback
