"""The tracker for `Accelerator(log_with=...)`."""

from collections.abc import Mapping
from typing import Any, Unpack

from accelerate.tracking import GeneralTracker

from trackhub.integrations.slot import Slot
from trackhub.loggers.hub import Choices, HubLogger, RunOptions


class AccelerateTracker(GeneralTracker):  # type: ignore[misc]
    """Takes the arguments of `HubLogger`. The run opens at `init_trackers` and ends at `end_training`."""

    name = "trackhub"
    requires_logging_directory = False

    def __init__(self, backends: Choices = None, **options: Unpack[RunOptions]) -> None:
        super().__init__()
        self._slot = Slot(backends, options)

    @property
    def tracker(self) -> HubLogger:
        """The logger itself, for images, histograms and artifacts."""
        return self._slot.logger

    def start(self) -> None:
        self.store_init_configuration({})

    def store_init_configuration(self, values: object) -> None:
        self.tracker.log_params(values)

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        self._slot.log(values, step)

    def finish(self) -> None:
        self._slot.close()
