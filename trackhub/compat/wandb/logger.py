"""The logger of a run that `wandb.init` starts."""

from collections.abc import Callable
from typing import Any, Unpack

from trackhub.backends.wandb import WandBBackend
from trackhub.backends.wandb.config import nested
from trackhub.compat.logger import DropInLogger
from trackhub.journal.labels import LabelChange
from trackhub.loggers.hub import Choices, RunOptions
from trackhub.session.session import Session


class RunLogger(DropInLogger):
    """If it delivers to W&B, that run becomes the real package's current one, so that libraries log into it too."""

    _records_on_any_rank = True  # As in W&B, the script chooses: a pipeline's loss is known on its last rank alone.

    _wandb: WandBBackend | None = None

    def __init__(self, backends: Choices, config: dict[str, Any], **options: Unpack[RunOptions]) -> None:
        self._config = config
        super().__init__(backends, **options)

    def _prepare(self, session: Session) -> None:
        for target in self._targets:
            if isinstance(target.built, WandBBackend):
                self._wandb, self._uses_sdk = target.built, True
                self._wandb.start_with_config(nested(self._params.flatten(self._config), set(self._config)))
                session.on_close.enter_context(self._wandb.as_current_run())

    @property
    def sdk_run(self) -> Any:
        """The real `wandb.Run`, or None."""
        return self._wandb.native() if self._wandb is not None and self.is_recording else None

    def before_closing(self, action: Callable[[], None]) -> None:
        """Have `action` called while the run is still open, however it ends."""
        if self._session is not None:
            self._session.on_close.callback(action)

    def relabel(self, change: LabelChange) -> None:
        """Change the run's labels."""
        if self._session is not None:
            self._session.label(change)


class DisabledLogger(RunLogger):
    """Records nothing."""

    def __init__(self) -> None:
        vars(self).update(self.__getstate__(), _is_pickled_copy=False, _targets=[])

    def _warn_if_closed(self) -> None:
        pass
