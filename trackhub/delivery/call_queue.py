"""One lane's calls, in order, and what becomes of one that fails."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from trackhub.delivery.caller import BackendCaller, halves, keys_of
from trackhub.delivery.cursor import Cursor
from trackhub.delivery.failures import Cause, cause_of, describe, is_plain_rejection
from trackhub.journal.encoding import decode, encode
from trackhub.journal.records import Entry, Merge, Scalars
from trackhub.support.notices import WarnOnce

RETRIES_BEFORE_SPLITTING = 3
FAILURES_PER_ROUND = 32
MAX_HELD = 1_000


@dataclass
class _Call:
    records: list[Entry]
    retries_left: int = RETRIES_BEFORE_SPLITTING
    was_held: bool = False


@dataclass
class Warnings:
    """The warnings of one target, which its lanes share."""

    unsupported: WarnOnce = field(default_factory=WarnOnce)
    rejected: WarnOnce = field(default_factory=WarnOnce)
    held: WarnOnce = field(default_factory=WarnOnce)


class CallQueue:
    """Sends a lane's calls in order. Only the target's worker thread uses it.

    A call that fails stays first in line. If it keeps failing, the record may be at fault, so it is split until one
    point fails alone. That point is *suspect*, and later ones are tried. Once any call works, the suspects are sent
    again: after an outage they arrive, and otherwise they are *held*. Both are still owed, and the cursor keeps them.
    """

    def __init__(self, caller: BackendCaller, cursor: Cursor, warnings: Warnings) -> None:
        self.error: Exception | None = None
        """The latest failure of a point that is still owed."""
        self._caller = caller
        self._cursor = cursor
        self._warnings = warnings
        self._calls: deque[_Call] = deque()
        self._suspects: list[Entry] = []
        self._held: list[Entry] = []
        self._unknown_lines: list[bytes] = []
        self._failures_in_a_row = 0
        self._working_kinds: set[str] = set()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def load(self, records: Iterable[Entry]) -> None:
        self._calls.extend(map(_Call, self._caller.calls_for(records)))

    def hold_unknown(self, lines: list[bytes]) -> None:
        """Keep lines that a later trackhub wrote, for one that can send them."""
        room = MAX_HELD - len(self._unknown_lines)
        self._unknown_lines += lines[:room]
        self._cursor.rejected += len(lines[room:])

    def owed_lines(self) -> list[str]:
        """Return the points that were passed over and are still owed. Ask only when there are no calls."""
        lines = encode([*self._held, *self._suspects]).splitlines() + self._unknown_lines
        return [line.decode(errors="replace") for line in lines]

    def load_owed_lines(self, lines: list[str]) -> None:
        records, _, self._unknown_lines = decode("\n".join(lines).encode())
        self.load(record for record in records if record._lane)

    def begin_round(self, *, retry_held: bool) -> None:
        """Try the oldest suspect before anything newer, so that the end of an outage keeps the points in order."""
        self._failures_in_a_row = 0
        if self._suspects and self._try([self._suspects[0]]) is None:
            del self._suspects[0]
            self._retry(self._suspects)
        if retry_held:
            self._retry(self._held)

    def send_next(self) -> bool:
        """Make the first call, and return whether it dealt with any point. Raises when it is time to pause."""
        call = self._calls[0]
        error = self._try(call.records)
        if error is None:
            self._calls.popleft()
            self._forget_replaced(call)
            self._retry(self._suspects)
            return True
        if isinstance(error, NotImplementedError):
            self._calls.popleft()
            self._fall_back(call.records)
            return True
        cause = cause_of(error, plain_rejects=self._plain_error_rejects(error, call.records[0]))
        if cause is Cause.REJECTED:
            if not self._split_first():
                self._skip(self._calls.popleft().records[0], error)
            return True
        if cause in (Cause.REFUSED, Cause.UNAVAILABLE):
            raise error
        self._narrow_down(call, error)
        return False

    def _try(self, records: list[Entry]) -> Exception | None:
        try:
            self._caller.send(records)
        except Exception as error:
            return error
        self._failures_in_a_row = 0
        self._working_kinds.add(records[0].kind)
        return None

    def _plain_error_rejects(self, error: Exception, record: Entry) -> bool:
        """A plugin may reject with a plain exception, but so does a bug, which fails every record of a kind."""
        if self._caller.backend.strict_errors:
            return False
        if record.kind in self._working_kinds:
            return True
        # A run may have just one text or file, so there may be no other to show that the method works.
        return not isinstance(error, TypeError) and not isinstance(record, Scalars)

    def _narrow_down(self, call: _Call, error: Exception) -> None:
        if call.retries_left and not is_plain_rejection(error):
            call.retries_left -= 1
            raise error
        if len(self._suspects) >= MAX_HELD:  # So many in a row: it is not the records' fault.
            raise error
        if not self._split_first():
            self.error = error
            self._calls.popleft()
            if call.was_held:
                self._hold(call.records[0], error)
            else:
                self._suspects.append(call.records[0])
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= FAILURES_PER_ROUND and not call.was_held:
            raise error

    def _split_first(self) -> bool:
        call = self._calls[0]
        parts = halves(call.records)
        if parts:
            self._calls.popleft()
            self._calls.extendleft(_Call(part, 0, call.was_held) for part in reversed(parts))
        return bool(parts)

    def _retry(self, records: list[Entry]) -> None:
        """Move these records to the front of the line."""
        if records:
            calls = self._caller.calls_for(records)
            self._calls.extendleft(_Call(call, 0, was_held=True) for call in reversed(calls))
            records.clear()

    def _forget_replaced(self, call: _Call) -> None:
        """Drop the owed points that a later one has replaced, or sending them would bring the old value back."""
        if call.was_held or not (self._held or self._suspects):
            return
        delivered = {slot for record in call.records for slot in _slots(record)}
        for owed in (self._held, self._suspects):
            owed[:] = [record for record in owed if delivered.isdisjoint(_slots(record))]

    def _fall_back(self, records: list[Entry]) -> None:
        first = records[0]
        fallback = self._caller.calls_for(first._fallback())
        self._calls.extendleft(map(_Call, reversed(fallback)))
        points = sum(record._points for record in records)
        if points and not fallback:
            self._cursor.unsupported += points
            name, folder = self._caller.name, self._caller.folder.path
            self._warnings.unsupported(f"{name} takes no {first.kind} records; they are kept in {folder}")

    def _skip(self, record: Entry, error: Exception) -> None:
        self._cursor.rejected += 1
        key = next(iter(keys_of(record)), "")
        self._warnings.rejected(
            f"{self._caller.name} rejected a record of {key!r}, which stays in the journal ({describe(error)})", key
        )

    def _hold(self, record: Entry, error: Exception) -> None:
        if len(self._held) >= MAX_HELD:
            self._skip(record, error)
            return
        self._held.append(record)
        key = next(iter(keys_of(record)), "")
        reason = f"on {self._caller.name}"
        if cause_of(error) is Cause.BUG:
            reason = f"by a bug in the adapter for {self._caller.name}"
        self._warnings.held(
            f"a record of {key!r} keeps failing {reason} ({describe(error)}). Later ones go on, and `trackhub sync` "
            "tries it again.",
            key,
        )


def _slots(record: Entry) -> list[tuple[str, str, object]]:
    """Return the places on the tracker that a record fills. Records with equal ones replace each other."""
    if record._merge is Merge.APPEND:
        return []
    step = getattr(record, "step", None)
    return [(record.kind, key, step) for key in keys_of(record)]
