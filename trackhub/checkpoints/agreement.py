"""What the ranks tell each other about a checkpoint: whether the writer keeps a score, and the loggers' marks.

Unsharded state may be saved by a handler that only the writer has, so a collective could hang. Both go through the
process group's key-value store instead.
"""

import json
from typing import Any

from trackhub import distributed
from trackhub.bindings.base import MARKS_KEY
from trackhub.checkpoints import stateful
from trackhub.checkpoints.retention import Admission, Item
from trackhub.loggers.base import BaseLogger
from trackhub.support.notices import warn
from trackhub.support.waiting import wait_until

WRITER_WAIT = 60.0
MARKS_WAIT = 5.0
_APART = "apart"


class WritersVerdict:
    """One handler's side of the exchange."""

    def __init__(self) -> None:
        self._wait = WRITER_WAIT

    def share(self, subject: str, own: Admission | None, is_writer: bool) -> Admission | None:
        """Return the writer's verdict, or if it comes too late, which all ranks learn alike, this rank's own."""
        key = distributed.next_key(f"checkpoint/{subject}")
        store = distributed.key_value_store()
        if not is_writer:
            _wait_for(key, self._wait)
        verdict = store.compare_set(key, "", json.dumps(own, default=float) if is_writer else _APART).decode()
        if verdict == _APART:
            if self._wait:
                warn(
                    f"the writer of a checkpoint came over {self._wait:g} s late, so each rank judges scores by itself"
                )
            self._wait = 0
            return own
        if is_writer:
            return own
        admission = json.loads(verdict)
        if admission is None:
            return None
        new, ranked = admission
        return Admission(Item(*new), [Item(*item) for item in ranked])


class MarksCourier:
    """Brings the marks from rank 0, where loggers record, to a writer on another rank."""

    def __init__(self) -> None:
        self._wait = MARKS_WAIT

    def carry(self, subject: str, to_save: Any, states: Any, writer: int) -> None:
        """Put rank 0's marks into the writer's `states`. If they do not come, a resume goes by the iteration."""
        holders = [(item, state) for item, state in stateful.paired(to_save, states) if _holds_marks(item)]
        if not holders:
            return
        key = distributed.next_key(f"marks/{subject}")
        store = distributed.key_value_store()
        if distributed.get_rank() == 0:
            store.set(key, json.dumps([_marks_in(item, state) for item, state in holders]))
        elif distributed.get_rank() == writer:
            if not _wait_for(key, self._wait):
                self._wait = 0
                return
            for (_, state), marks in zip(holders, json.loads(store.get(key)), strict=False):
                state.update(marks)


def _holds_marks(item: object) -> bool:
    return isinstance(item, BaseLogger) or hasattr(item, "add_event_handler")


def _marks_in(item: object, state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key == MARKS_KEY or isinstance(item, BaseLogger)}


def _wait_for(key: str, seconds: float) -> bool:
    """Return whether the store has the key by then."""
    return wait_until(lambda: distributed.key_value_store().check([key]), seconds)
