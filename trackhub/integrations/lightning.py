"""The class for the `logger=` slot of Lightning's `Trainer` and of Fabric."""

import sys
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Unpack

from trackhub.integrations.slot import Slot
from trackhub.loggers.hub import Choices, HubLogger, RunOptions
from trackhub.support.shutdown import status_after

if "lightning" not in sys.modules and ("pytorch_lightning" in sys.modules or not find_spec("lightning")):
    from pytorch_lightning.loggers import Logger
else:
    from lightning.pytorch.loggers import Logger


class LightningLogger(Logger):  # type: ignore[misc]
    """Takes the arguments of `HubLogger`. Names and steps are logged as Lightning gives them.

    The run opens when training starts, and stays open until `close`, a failure or the program's end.
    """

    # With these, Lightning puts its checkpoints in `<run_dir>/checkpoints`.
    name = version = ""

    def __init__(self, backends: Choices = None, **options: Unpack[RunOptions]) -> None:
        super().__init__()
        self._slot = Slot(backends, options)

    @property
    def experiment(self) -> HubLogger:
        """The logger itself, for images, histograms and artifacts."""
        return self._slot.logger

    @property
    def run_dir(self) -> Path:
        return self._slot.run_dir

    @property
    def save_dir(self) -> str:
        return str(self.run_dir)

    root_dir = log_dir = save_dir

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self._slot.log(metrics, step)

    def log_hyperparams(self, params: object, *args: Any, **kwargs: Any) -> None:
        self.experiment.log_params(params)

    def finalize(self, status: str) -> None:
        if status == "failed":
            # Lightning says "failed" for Ctrl-C and SIGTERM too, while it handles the exception that tells them apart.
            error = sys.exception()
            ending = "failed" if error is None else status_after(error)
            self.experiment.close(status="killed" if ending == "finished" else ending)
            self.close()
        elif self._slot.opened:
            self.experiment.flush(timeout=0)

    def close(self) -> None:
        """End the run. Logging again continues it."""
        self._slot.close()
