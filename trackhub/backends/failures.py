"""Turning HTTP statuses and SDKs' exceptions into the errors that delivery understands."""

import errno
import json
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz

from trackhub.backends.errors import RefusedError, RejectedError, UnavailableError

REFUSED_STATUSES = (401, 403)
REJECTED_STATUSES = (400, 413, 422)
UNAVAILABLE_STATUSES = (429, 502, 503, 504)
NOT_FOUND = 404

_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH)
# A garbled reply, such as a proxy's error page, raises a `ValueError` too, but says nothing of the record.
_GARBLED = (json.JSONDecodeError, UnicodeDecodeError)
_BUGS = (ValueError, TypeError, AttributeError, LookupError, NameError, ArithmeticError, AssertionError)


class RejectedTypeError(RejectedError, TypeError):
    """A rejection that the SDK raised as a `TypeError`, as for an unknown option. Callers can still catch that."""


def error_for_status(status: int, message: str, headers: Mapping[str, str] | None = None) -> Exception:
    """Return the error that a failed HTTP request stands for. `headers` are the reply's, for its `Retry-After`."""
    if status in REFUSED_STATUSES:
        return RefusedError(message)
    if status in REJECTED_STATUSES:
        return RejectedError(message)
    if status in UNAVAILABLE_STATUSES:
        return UnavailableError(message, parse_retry_after(headers or {}))
    if status == NOT_FOUND:
        return FileNotFoundError(message)
    return OSError(message)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return how many seconds a reply asks us to wait, or None if it does not say in a form that HTTP knows."""
    by_name = {name.lower(): value for name, value in headers.items()}
    wait = by_name.get("retry-after", "").strip()
    if wait.replace(".", "", 1).isdecimal():
        return float(wait)
    moment = _http_date(wait)
    if moment is None:
        return None
    now = _http_date(by_name.get("date", "")) or time.time()  # The server's clock may differ from ours.
    return max(0.0, moment - now)


def _http_date(text: str) -> float | None:
    try:
        parts = parsedate_tz(text)
        return float(mktime_tz(parts)) if parts else None
    except (ValueError, OverflowError):
        return None


@contextmanager
def rejecting(tracker: str, *also: type[Exception]) -> Iterator[None]:
    """Raise the block's `ValueError`, `TypeError` or `OverflowError`, or one of `also`, as a `RejectedError`.

    Put this around the one SDK call that checks a value, so that a bug in the adapter is not taken for a rejection.
    """
    try:
        yield
    except (RejectedError, *_GARBLED):
        raise
    except also as error:
        raise RejectedError(f"{tracker}: {error}") from error
    except OSError:  # Some of these, such as a bad certificate, are a `ValueError` too.
        raise
    except TypeError as error:
        raise RejectedTypeError(f"{tracker}: {error}") from error
    except (ValueError, OverflowError) as error:
        raise RejectedError(f"{tracker}: {error}") from error


@contextmanager
def transport_errors(tracker: str) -> Iterator[None]:
    """Raise a failure to connect as `UnavailableError`, and an SDK's own exceptions as `OSError`. Also a decorator.

    Errors that already say what they mean pass unchanged, and so do those of a bug.
    """
    try:
        yield
    except (RejectedError, RefusedError, UnavailableError, NotImplementedError):
        raise
    except Exception as error:
        for cause in causes(error):
            if _is_failure_to_connect(cause):
                raise UnavailableError(f"no connection to {tracker}: {cause}") from error
        is_bug = isinstance(error, _BUGS) and not isinstance(error, _GARBLED)
        if is_bug or isinstance(error, OSError):
            raise
        raise OSError(f"{tracker}: {type(error).__name__}: {error}") from error


def causes(error: BaseException) -> list[BaseException]:
    """Return the error and those that led to it, the outermost first."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return chain


def _is_failure_to_connect(error: BaseException) -> bool:
    if isinstance(error, ConnectionRefusedError | socket.gaierror):
        return True
    return isinstance(error, OSError) and error.errno in _NO_ROUTE
