"""The way past a logger's public methods, for the drop-ins, the frameworks' slots and `LoggerSaver`."""

from trackhub.loggers.base import BaseLogger, Opening
from trackhub.loggers.hub import Choices, HubLogger, RunOptions
from trackhub.session.session import Session


def open_logger(
    backends: Choices, options: RunOptions, opening: Opening, kind: type[HubLogger] = HubLogger
) -> HubLogger:
    """Return `HubLogger(backends, **options)`, opened as `opening` says."""
    logger = HubLogger.__new__(kind)
    logger._opening = opening
    HubLogger.__init__(logger, backends, **options)
    return logger


def session_of(logger: BaseLogger) -> Session | None:
    """Return the session that a logger writes to, or None if it has none open in this process."""
    session = logger._session
    return session if session is not None and session.is_open else None


def session_to_log_to(logger: BaseLogger) -> Session | None:
    """Do as `session_of` does, but make a logger that is closed, or has reached another process, a guest."""
    return logger._open_session()
