"""The real run behind a run of the drop-in that is delivered to W&B."""

from typing import Any

from trackhub.backends.wandb import WandBBackend
from trackhub.backends.wandb.config import nested
from trackhub.capture.params import ParamCapture
from trackhub.loggers.door import session_of
from trackhub.loggers.hub import HubLogger
from trackhub.session.session import Session


def share_sdk_run(config: dict[str, Any], session: Session) -> None:
    """Have the run start with this config and become the real package's current one, so libraries log into it too."""
    backend = _backend_of(session)
    if backend is not None:
        backend.start_with_config(nested(ParamCapture().flatten(config), set(config)))
        session.on_close.enter_context(backend.as_current_run())


def sdk_run_of(logger: HubLogger) -> Any:
    """Return the real `wandb.Run`, or None."""
    session = session_of(logger)
    backend = session and _backend_of(session)
    return backend.native() if backend else None


def _backend_of(session: Session) -> WandBBackend | None:
    return next((target.built for target in session.targets if isinstance(target.built, WandBBackend)), None)
