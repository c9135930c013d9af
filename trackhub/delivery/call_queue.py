"""The calls that are yet to be made on a backend, and what becomes of one that fails."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from trackhub.delivery.caller import BackendCaller, halves, keys_of
from trackhub.delivery.cursor import Cursor
from trackhub.delivery.failures import Cause, cause_of, describe
from trackhub.journal.reader import Position
from trackhub.journal.records import Entry, Scalars
from trackhub.support.notices import WarnOnce

RETRIES = 3
STRIKES = 3  # An outage can cost a point two: one as it ends, and one as the next begins.
FAILURES_PER_ROUND = 32
MAX_SET_ASIDE = 1_000


@dataclass
class _Call:
    records: list[Entry]
    position: Position
    """Where in the journal to begin, so as to meet these records."""
    retries: int = RETRIES
    strikes: int = 0
    """How often this single point was set aside."""

    @property
    def kind(self) -> str:
        return self.records[0].kind

    @property
    def key(self) -> str:
        return next(iter(keys_of(self.records[0])), "")


class CallQueue:
    """Makes the calls for values, or those for media, in order. Only the target's worker thread uses it.

    A call that keeps failing is halved, until one point fails alone. That is set aside, and tried again whenever
    another of its kind has passed. After an outage it then arrives. If it still fails, time after time, it is skipped.
    """

    def __init__(self, caller: BackendCaller, cursor: Cursor) -> None:
        self.error: Exception | None = None
        """The latest failure of a point that was set aside."""
        self._caller = caller
        self._cursor = cursor
        self._warn_of_kind = WarnOnce()
        self._warn_of_failure = WarnOnce()
        self._warn_of_skip = WarnOnce()
        self._calls: deque[_Call] = deque()
        self._set_aside: dict[str, list[_Call]] = {}
        self._failures_in_a_row = 0
        self._is_recovering = False
        """Whether the last call that passed had failed before. Then failures say nothing of their points."""

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    @property
    def first_set_aside(self) -> Position | None:
        """Where the oldest point is that was set aside, if there is one. The cursor must not pass it."""
        positions = [calls[0].position for calls in self._set_aside.values()]
        return next((first for first in positions if all(other.reaches(first) for other in positions)), None)

    def load(self, records: Iterable[Entry], position: Position) -> None:
        """Queue records that were read from this position on."""
        self._calls.extend(_Call(call, position) for call in self._caller.calls_for(records))

    def begin_round(self) -> None:
        """Try the oldest points before anything newer, so that the end of an outage keeps them in order."""
        self._failures_in_a_row = 0
        for kind, calls in list(self._set_aside.items()):
            if self._try(calls[0]) is None:
                del calls[0]
                self._put_first(self._set_aside.pop(kind))

    def send_next(self) -> bool:
        """Make the first call, and return whether it dealt with any point. Raises when it is time to pause."""
        call = self._calls[0]
        if call.kind in self._set_aside and self._halve_first():  # It takes several passes to blame a point.
            return False
        error = self._try(call)
        if error is None:
            self._retry_set_aside(self._calls.popleft())
            return True
        if isinstance(error, NotImplementedError):
            self._fall_back(self._calls.popleft())
            return True
        cause = cause_of(error)
        if cause is Cause.REJECTED:
            if not self._halve_first():
                self._skip(self._calls.popleft(), error)
            return True
        if cause not in (Cause.UNKNOWN, Cause.INVALID):
            raise error
        if cause is Cause.UNKNOWN and call.retries:
            call.retries -= 1
            if call.strikes:  # A pause would hold up the points that pass.
                return False
            raise error
        return self._narrow_down(call, error)

    def _try(self, call: _Call) -> Exception | None:
        try:
            self._caller.send(call.records)
        except Exception as error:
            return error
        self._failures_in_a_row = 0
        self._is_recovering = call.strikes > 0
        return None

    def _narrow_down(self, call: _Call, error: Exception) -> bool:
        """Halve the first call, or else set its point aside or skip it. Returns whether it was skipped."""
        set_aside = self._set_aside.get(call.kind, [])
        if len(set_aside) >= MAX_SET_ASIDE:
            raise error
        if not self._halve_first():
            self._calls.popleft()
            call.strikes = 1 if self._is_recovering else call.strikes + 1
            if call.strikes >= STRIKES:
                self._skip(call, error)
                return True
            if call.strikes > 1:
                name = self._caller.name
                self._warn_of_failure(f"a record of {call.key!r} keeps failing on {name} ({describe(error)})", call.key)
            call.retries = RETRIES
            self._set_aside[call.kind] = [*set_aside, call]
            self.error = error
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= FAILURES_PER_ROUND:
            raise error
        return False

    def _retry_set_aside(self, passed: _Call) -> None:
        if passed.kind not in self._set_aside or _may_be_left_out(passed.records[0]):
            return
        calls = self._set_aside.pop(passed.kind)
        if any(_place_of(call) == _place_of(passed) for call in calls):  # The later value must arrive last.
            calls.append(_Call(passed.records, passed.position))
        self._put_first(calls)

    def _halve_first(self) -> bool:
        call = self._calls[0]
        parts = halves(call.records)
        if parts:
            self._calls.popleft()
            self._put_first([_Call(part, call.position, retries=0) for part in parts])
        return bool(parts)

    def _put_first(self, calls: list[_Call]) -> None:
        self._calls.extendleft(reversed(calls))

    def _fall_back(self, call: _Call) -> None:
        fallback = self._caller.calls_for(call.records[0]._fallback())
        self._put_first([_Call(records, call.position) for records in fallback])
        points = sum(record._points for record in call.records)
        if points and not fallback:
            self._cursor.unsupported += points
            name, folder = self._caller.name, self._caller.folder.path
            self._warn_of_kind(f"{name} takes no {call.kind} records; they are kept in {folder}")

    def _skip(self, call: _Call, error: Exception) -> None:
        self._cursor.rejected += 1
        key = call.key
        self._warn_of_skip(
            f"{self._caller.name} rejected a record of {key!r}, which stays in the journal ({describe(error)})", key
        )


def _place_of(call: _Call) -> tuple[str, object]:
    """Return the key and the step of a single point."""
    return call.key, getattr(call.records[0], "step", None)


def _may_be_left_out(record: Entry) -> bool:
    """Return whether an adapter may pass over this point without a request, as some do a NaN, even in an outage."""
    return isinstance(record, Scalars) and not all(map(math.isfinite, record.values.values()))
