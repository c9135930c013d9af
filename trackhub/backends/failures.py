"""Turning HTTP statuses and SDKs' exceptions into the errors that delivery understands."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from email.utils import mktime_tz, parsedate_tz

from trackhub.backends.errors import RefusedError, RejectedError, UnavailableError

REFUSED_STATUSES = (401, 403)
REJECTED_STATUSES = (400, 413, 422)
UNAVAILABLE_STATUSES = (429, 502, 503, 504)
NOT_FOUND = 404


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
def translating(meaning_of: Callable[[Exception], Exception | None]) -> Iterator[None]:
    """Raise the block's failure as the error that `meaning_of` gives for it, if it gives one."""
    try:
        yield
    except Exception as error:
        meaning = meaning_of(error)
        if meaning is None:
            raise
        raise meaning from error


def rejecting(tracker: str, *also: type[Exception]) -> AbstractContextManager[None]:
    """Raise the block's `ValueError`, `TypeError` or `OverflowError`, or one of `also`, as a `RejectedError`.

    Put this around the one SDK call that checks a value, so that a bug in the adapter is not taken for a rejection.
    """

    def meaning_of(error: Exception) -> Exception | None:
        is_rejection = isinstance(error, also) or says_invalid(error)
        return RejectedError(f"{tracker}: {error}") if is_rejection and not isinstance(error, RejectedError) else None

    return translating(meaning_of)


def says_invalid(error: BaseException) -> bool:
    """Return whether this is one of the built-in exceptions with which code turns down a value."""
    # A bad certificate or a garbled reply, such as a proxy's error page, raises a `ValueError` too.
    is_of_transport = isinstance(error, OSError | json.JSONDecodeError | UnicodeDecodeError)
    return isinstance(error, ValueError | TypeError | OverflowError) and not is_of_transport


def causes(error: BaseException) -> list[BaseException]:
    """Return the error and those that led to it, the outermost first."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return chain
