"""Working out how an attempt ended."""

import time
import traceback
from collections.abc import Iterable
from typing import NamedTuple

from trackhub.capture.limits import storable_text
from trackhub.journal.records import Failure
from trackhub.support.secrets import Masker
from trackhub.support.shutdown import Ending, is_pruning, status_after

LONGEST_MESSAGE = 10_000
LONGEST_TRACEBACK = 100_000


class Verdict(NamedTuple):
    """An attempt's status, and the exception behind it. That is kept as a record, which holds on to no frame."""

    status: Ending
    failure: Failure | None = None
    is_pruned: bool = False


def verdict_after(error: BaseException | None) -> Verdict:
    """Return the verdict on an attempt that this exception has ended."""
    if is_pruning(error):
        return Verdict("finished", is_pruned=True)
    if error is None or status_after(error) == "finished":
        return Verdict("finished")
    is_bare_exit = isinstance(error, SystemExit) and isinstance(error.code, int) and status_after(error) == "failed"
    reason = error.__cause__ or error.__context__
    if is_bare_exit and reason is not None and status_after(reason) != "finished":  # As Hydra ends after a crash.
        error = reason
    return Verdict(status_after(error), _failure_record(error))


def most_telling(verdicts: Iterable[Verdict | None]) -> Verdict:
    """Return the first verdict that gives a reason, or else the first that is not `finished`."""

    def weight(verdict: Verdict) -> tuple[bool, bool]:
        return verdict.failure is not None or verdict.is_pruned, verdict.status != "finished"

    return max(filter(None, verdicts), key=weight, default=Verdict("finished"))


def _failure_record(error: BaseException) -> Failure:
    """Return the exception as a record, with secrets masked and the middle of a very long text left out."""
    error_class = type(error)
    module = "" if error_class.__module__ in ("builtins", "__main__") else f"{error_class.__module__}."
    summary = traceback.TracebackException.from_exception(error)
    message = _masked(str(summary), LONGEST_MESSAGE)
    lines = _masked("".join(summary.format()), LONGEST_TRACEBACK)
    return Failure(time.time(), f"{module}{error_class.__qualname__}", message, lines)


def _masked(text: str, limit: int) -> str:
    if len(text) > limit:  # Cut between words, since half a secret may not look like one.
        head = text[: limit // 2].rpartition(" ")[0]
        tail = text[-limit // 2 :].partition(" ")[2]
        text = f"{head} [...] {tail}"
    return Masker().text(storable_text(text))
