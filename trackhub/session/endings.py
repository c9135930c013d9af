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
    """An attempt's status, the exception behind it, and whether nothing showed it for sure."""

    status: Ending
    error: BaseException | None = None
    guessed: bool = False

    @property
    def is_pruned(self) -> bool:
        return is_pruning(self.error)


def verdict_after(errors: Iterable[BaseException | None]) -> Verdict:
    """Return the verdict that the first telling one of these exceptions gives."""
    for error in errors:
        if is_pruning(error):
            return Verdict("finished", error)
        if status_after(error) != "finished":
            return Verdict(status_after(error), error)
    return Verdict("finished")


def failure_record(error: BaseException) -> Failure:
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
