"""The class for the `logger=` slot of Lightning's `Trainer` and of Fabric."""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Unpack

from trackhub.bindings.base import Binding
from trackhub.bindings.lightning import MarkedCheckpoints, callback_for, hyperparameters, monitored
from trackhub.engine.events import Events
from trackhub.engine.state import State
from trackhub.integrations.lazy_logger import LazyLogger
from trackhub.loggers.door import session_to_log_to
from trackhub.loggers.hub import Choices, HubLogger, RunOptions
from trackhub.support.shutdown import is_pruning, status_after_abort
from trackhub.support.urls import named


def _uses_standalone_package() -> bool:
    """Return whether the program's Lightning is `pytorch_lightning`, and not `lightning.pytorch`."""
    if "lightning" in sys.modules:
        return False
    return "pytorch_lightning" in sys.modules or not find_spec("lightning")


if _uses_standalone_package():
    from pytorch_lightning.loggers import Logger
else:
    from lightning.pytorch.loggers import Logger


class _Progress(MarkedCheckpoints):
    """Shows a logger how many batches its `Trainer` has begun, and when it starts. A new trainer may take over."""

    events = (Events.STARTED,)

    def __init__(self) -> None:
        super().__init__(SimpleNamespace())
        self._batches: Any = None
        self._monitored: Any = None
        self._trainers: weakref.WeakSet[Any] = weakref.WeakSet()

    def follow(self, trainer: Any) -> None:
        """Take the counter from this trainer from now on."""
        self._batches = trainer.fit_loop.epoch_loop.batch_progress
        if trainer not in self._trainers:
            self._trainers.add(trainer)
            hooks = (self.on_train_start, self.on_save_checkpoint, self.on_load_checkpoint)
            trainer.callbacks.append(callback_for(trainer, *hooks))
        # Most strategies have loaded the checkpoint before a logger hears of the trainer.
        self.on_load_checkpoint(trainer, None, trainer._checkpoint_connector._loaded_checkpoint)

    @property
    def state(self) -> State:
        if self._batches is not None:
            self._state.iteration = self._batches.total.ready
        return self._state

    def _goal(self) -> Any:
        return self._monitored

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._monitored = monitored(trainer)
        self.fire(Events.STARTED)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Progress, ()  # Subscriptions belong to one process's logger.


class _Experiment(HubLogger):
    """Also takes the `add_*` calls of `SummaryWriter`, which modules make on Lightning's default logger."""

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("add_"):
            raise AttributeError(f"'HubLogger' object has no attribute {name!r}")
        return getattr(self._writer, name) if session_to_log_to(self) else lambda *_, **__: None

    @functools.cached_property
    def _writer(self) -> Any:
        from trackhub.compat.named import writer_of

        session = session_to_log_to(self)
        assert session is not None
        folders = [target.location.get("log_dir") for target in session.targets if target.name == "tensorboard"]
        writer = writer_of(self, str(next(filter(None, folders), session.path / "tensorboard")))
        session.on_close.callback(writer.close)
        return writer


class LightningLogger(Logger):  # type: ignore[misc]
    """A Lightning logger that takes the arguments of `HubLogger`. Names and steps are logged as Lightning gives them.

    The run opens when training starts, and stays open until `close`, a failure or the program's end.
    """

    name = ""
    """Empty, so that Lightning puts its checkpoints in `<run_dir>/checkpoints`."""
    version = ""
    """Empty, for the same reason."""

    def __init__(self, backends: Choices = None, **options: Unpack[RunOptions]) -> None:
        super().__init__()
        self._lazy = LazyLogger(backends, options, _Experiment)
        self._progress = _Progress()
        Binding.wrap(self, "log_graph", self._follow_trainer)  # Not an override, which a subclass's would replace.

    @property
    def experiment(self) -> HubLogger:
        """The logger itself, for images, histograms and artifacts. It takes `SummaryWriter`'s `add_*` calls too."""
        return self._lazy.logger

    @property
    def run_dir(self) -> Path:
        """The run folder."""
        return self._lazy.run_dir

    @property
    def save_dir(self) -> str:
        """The run folder, by Lightning's name for it. Its checkpoints go there, so a bucket's is the URL."""
        return named(self.run_dir)

    root_dir = save_dir
    """The run folder."""
    log_dir = save_dir
    """The run folder."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log numbers as metrics and strings as text."""
        self._lazy.log(metrics, step)

    def log_hyperparams(self, params: object, *args: Any, **kwargs: Any) -> None:
        """Log the run's settings."""
        self.experiment.log_params(params)

    def _follow_trainer(self, log_graph: Callable[..., None], /, model: Any, *args: Any, **kwargs: Any) -> None:
        """Begin to follow the module's trainer. `log_graph`, before each stage, is the only call that leads to it."""
        log_graph(model, *args, **kwargs)
        trainer = getattr(model, "_trainer", None)
        if not hasattr(trainer, "fit_loop"):
            return
        self._progress.follow(trainer)
        self._lazy.follow(self._progress)
        self.experiment.log_params(hyperparameters(trainer))

    def rewind(self, step: int) -> None:
        """Say that training goes on after `step`, so that what was logged after it is superseded."""
        self._lazy.rewind(step)

    def state_dict(self) -> dict[str, Any]:
        """Return how far the run has got, for the state that Fabric saves and loads."""
        return self._lazy.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Rewind the run to where a checkpoint was saved."""
        self._lazy.load_state_dict(state)

    def finalize(self, status: str) -> None:
        """End the run after a failure. After a stage that succeeded it stays open, since another may follow."""
        if status == "failed":
            # Lightning says "failed" for Ctrl-C and SIGTERM too, while it handles the exception that tells them apart.
            error = sys.exception()
            self.experiment.close(status="finished" if is_pruning(error) else status_after_abort(error))
            self.close()
        else:
            self._lazy.sync()

    def close(self) -> None:
        """End the run. Logging again continues it."""
        self._lazy.close()
