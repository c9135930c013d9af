"""The tracker for `Accelerator(log_with=...)`. Once this module is imported, the name "trackhub" works there too."""

from collections.abc import Mapping
from typing import Any, Unpack

from accelerate import tracking
from accelerate.tracking import GeneralTracker

from trackhub.integrations.lazy_logger import LazyLogger
from trackhub.loggers.hub import Choices, HubLogger, RunOptions


class AccelerateTracker(GeneralTracker):  # type: ignore[misc]
    """An Accelerate tracker that takes the arguments of `HubLogger`.

    The run opens at `init_trackers` and ends at `end_training`.
    """

    name = "trackhub"
    """The name for `accelerator.get_tracker`."""
    requires_logging_directory = False
    """The accelerator needs no `project_dir` for this tracker."""

    def __init__(self, backends: Choices = None, **options: Unpack[RunOptions]) -> None:
        super().__init__()
        self._lazy = LazyLogger(backends, options)

    @property
    def tracker(self) -> HubLogger:
        """The logger itself, for images, histograms and artifacts."""
        return self._lazy.logger

    def start(self) -> None:
        """Open the run."""
        self.store_init_configuration({})

    def store_init_configuration(self, values: object) -> None:
        """Log the run's settings."""
        self.tracker.log_params(values)

    def log(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Log numbers as metrics and strings as text."""
        self._lazy.log(values, step)

    def log_images(self, values: Mapping[str, Any], step: int | None = None, **kwargs: Any) -> None:
        """Log an image, a batch or a list under each key. With no step, it is that of the last call."""
        for key, images in values.items():
            self.tracker.log_image(key, images, self._lazy.last_step if step is None else step)

    def rewind(self, step: int) -> None:
        """Say that training goes on after `step`, so that what was logged after it is superseded."""
        self._lazy.rewind(step)

    def state_dict(self) -> dict[str, Any]:
        """Return how far the run has got, for `accelerator.register_for_checkpointing(tracker)`."""
        return self._lazy.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Rewind the run to where a checkpoint was saved."""
        self._lazy.load_state_dict(state)

    def finish(self) -> None:
        """End the run."""
        self._lazy.close()


class _NamedTracker(AccelerateTracker):
    """What `log_with="trackhub"` makes. `init_trackers` gives the project, and its `init_kwargs` any other option."""

    def __init__(self, project_name: str, **options: Any) -> None:
        super().__init__(**{"project": project_name, **options})


if hasattr(tracking, "register_tracker_class"):  # Older versions take only an object.
    tracking.register_tracker_class(_NamedTracker)
