"""What a backend's exception means, and how to say it in one line."""

import errno
import socket
from enum import Enum, auto

from trackhub.backends.errors import RejectedError, UnavailableError
from trackhub.backends.failures import causes, says_invalid
from trackhub.support.secrets import Masker

LONGEST_DESCRIPTION = 400
LONGEST_RETRY_AFTER = 3600.0

_MISTAKES_IN_CODE = (AttributeError, NameError, LookupError, AssertionError, ArithmeticError, ImportError)
_NOT_THE_RECORDS_FAULT = {
    *(errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN),
    *(errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.EFBIG, errno.ESTALE),
}


class Cause(Enum):
    """Why a call on a backend failed."""

    REJECTED = auto()
    """The tracker will never take this value, or this setting."""
    REFUSED = auto()
    """The tracker refuses access."""
    UNAVAILABLE = auto()
    """The tracker is down or busy, whatever is sent."""
    INVALID = auto()
    """A plain `ValueError` or `TypeError`: the value may be at fault, or the adapter."""
    BUG = auto()
    """The adapter has a mistake, or does not fit its SDK's version."""
    UNKNOWN = auto()
    """An error of the server, a timeout or a lost connection, which an outage or the record itself may have caused."""


def cause_of(error: BaseException) -> Cause:
    """Classify an exception."""
    if isinstance(error, RejectedError):
        return Cause.REJECTED
    if isinstance(error, PermissionError):
        return Cause.REFUSED
    if requested_pause(error) or any(map(_says_unavailable, causes(error))):
        return Cause.UNAVAILABLE
    if says_invalid(error):
        return Cause.INVALID
    if isinstance(error, _MISTAKES_IN_CODE):
        return Cause.BUG
    return Cause.UNKNOWN


def requested_pause(error: BaseException) -> float:
    """Return how many seconds the tracker has asked us to wait, or 0."""
    for link in causes(error):
        seconds = getattr(link, "retry_after", None)
        if isinstance(seconds, int | float) and seconds > 0:
            return min(seconds, LONGEST_RETRY_AFTER)
    return 0.0


def describe(error: BaseException) -> str:
    """Return one line about an error. SDKs quote URLs in theirs, so it is masked."""
    *_, root = causes(error)
    if isinstance(root, ConnectionError | TimeoutError | socket.gaierror):  # This says more than its many wrappers.
        error = root
    words = Masker().text(str(error)[: 10 * LONGEST_DESCRIPTION]).split()
    text = " ".join(words)
    if len(text) > LONGEST_DESCRIPTION:
        text = f"{text[: LONGEST_DESCRIPTION * 5 // 8]} ... {text[-LONGEST_DESCRIPTION * 3 // 8 :]}"
    return f"{type(error).__name__}: {text}"


def _says_unavailable(error: BaseException) -> bool:
    if isinstance(error, UnavailableError | ConnectionRefusedError | socket.gaierror):
        return True
    return isinstance(error, OSError) and error.errno in _NOT_THE_RECORDS_FAULT
