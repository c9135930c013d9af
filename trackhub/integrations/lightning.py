"""The class for the `logger=` slot of Lightning's `Trainer` and of Fabric."""

import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Unpack

from trackhub.integrations.lazy_logger import LazyLogger
from trackhub.loggers.hub import Choices, HubLogger, RunOptions
from trackhub.support.shutdown import status_after_abort


def _uses_standalone_package() -> bool:
    """Return whether the program's Lightning is `pytorch_lightning`, and not `lightning.pytorch`."""
    if "lightning" in sys.modules:
        return False
    return "pytorch_lightning" in sys.modules or not find_spec("lightning")


if _uses_standalone_package():
    from pytorch_lightning.loggers import Logger
else:
    from lightning.pytorch.loggers import Logger


class LightningLogger(Logger):  # type: ignore[misc]
    """A Lightning logger that takes the arguments of `HubLogger`. Names and steps are logged as Lightning gives them.

    The run opens when training starts, and stays open until `close`, a failure or the program's end.
    """

    # With these, Lightning puts its checkpoints in `<run_dir>/checkpoints`.
    name = version = ""

    def __init__(self, backends: Choices = None, **options: Unpack[RunOptions]) -> None:
        super().__init__()
        self._lazy = LazyLogger(backends, options)

    @property
    def experiment(self) -> HubLogger:
        """The logger itself, for images, histograms and artifacts."""
        return self._lazy.logger

    @property
    def run_dir(self) -> Path:
        """The run folder."""
        return self._lazy.run_dir

    @property
    def save_dir(self) -> str:
        """The run folder, by Lightning's name for it."""
        return str(self.run_dir)

    root_dir = log_dir = save_dir

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Log numbers as metrics and strings as text."""
        self._lazy.log(metrics, step)

    def log_hyperparams(self, params: object, *args: Any, **kwargs: Any) -> None:
        """Log the run's settings."""
        self.experiment.log_params(params)

    def finalize(self, status: str) -> None:
        """End the run after a failure. After a stage that succeeded it stays open, since another may follow."""
        if status == "failed":
            # Lightning says "failed" for Ctrl-C and SIGTERM too, while it handles the exception that tells them apart.
            self.experiment.close(status=status_after_abort(sys.exception()))
            self.close()
        elif self._lazy.opened:
            self.experiment.flush(timeout=0)

    def close(self) -> None:
        """End the run. Logging again continues it."""
        self._lazy.close()
