"""Telling the other ranks whether the writer keeps a score, without making the writer wait for them.

Unsharded state may be saved by a handler that only the writer has, so a collective could hang. The verdict goes
through the process group's key-value store instead.
"""

import json
import time
from collections import Counter
from typing import ClassVar

from trackhub import distributed
from trackhub.checkpoints.retention import Admission, Item
from trackhub.support.notices import warn

WRITER_WAIT = 60.0
_APART = "apart"


class WritersVerdict:
    """One handler's side of the exchange. The ranks' calls are matched by their `subject`, and then in order."""

    _calls: ClassVar[Counter[str]] = Counter()

    def __init__(self) -> None:
        self._wait = WRITER_WAIT

    def share(self, subject: str, own: Admission | None, is_writer: bool) -> tuple[bool, Admission | None]:
        """Return whether the ranks have agreed, which all of them learn alike, and the verdict to go by."""
        self._calls[subject] += 1
        key = f"trackhub/checkpoint/{subject}/{self._calls[subject]}"
        store = distributed.key_value_store()
        deadline = time.monotonic() + self._wait
        while not is_writer and not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.005)
        verdict = store.compare_set(key, "", json.dumps(own, default=float) if is_writer else _APART).decode()
        if verdict == _APART:
            if self._wait:
                warn(
                    f"the writer of a checkpoint came over {self._wait:g} s late, so each rank judges scores by itself"
                )
            self._wait = 0
            return False, own
        if is_writer:
            return True, own
        admission = json.loads(verdict)
        if admission is None:
            return True, None
        new, ranked = admission
        return True, Admission(Item(*new), [Item(*item) for item in ranked])
