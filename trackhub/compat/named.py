"""The drop-ins in the service of the named loggers, so that `add_scalar` and `log` on those are recorded too."""

from typing import Any

from trackhub.compat.wandb.mappings import Config
from trackhub.compat.wandb.runs import Run
from trackhub.compat.wandb.settings import Start
from trackhub.loggers.door import session_of


def run_of(logger: Any) -> Run:
    """Return a W&B run that logs to this logger, and counts on from its latest step."""
    session = session_of(logger)
    latest = session.steps.highest_so_far if session else None
    return Run._started(logger, Start("", "", step=0 if latest is None else latest + 1), Config({}, logger.log_params))


def writer_of(logger: Any, log_dir: str, **options: Any) -> Any:
    """Return a `SummaryWriter` that logs to this logger. What has no kind of record goes to `log_dir`."""
    from trackhub.compat.summary_writer import LoggersWriter

    return LoggersWriter(logger, log_dir, **options)
