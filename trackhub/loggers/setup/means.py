"""The mean over the ranks of a trainer's output.

The numbers go through the process group's key-value store, on background threads. A collective would hang unless every
rank had called the helper, and had chosen the same steps. The other ranks send the regular steps unasked, and keep
their latest ones in case rank 0 asks for one.
"""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from trackhub.capture.scalars import text_of
from trackhub.device import Snapshot
from trackhub.distributed import get_rank, group_size, is_dtensor, is_split, key_value_store, next_key
from trackhub.support.notices import BackgroundThread
from trackhub.support.trees import leaves

Place = tuple[int, int]
"""How often the trainer has started, and its iteration."""

SEND_INTERVAL = 0.1
KEPT_STEPS = 256
ARRIVAL_WAIT = 2.0
"""For the other ranks to call the helper, after rank 0's first step. Ranks that train together have done so by then."""
RANK_WAIT = 20.0
"""For another rank's numbers."""
ENDING_WAIT = 1.0


class Terms:
    """One rank's numbers of a step, by name, taken without waiting for a device."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        self._on_host: dict[str, float] = {}
        self._tensors: dict[str, Tensor] = {}
        self.parts: set[str] = set()
        """The names of those that mean nothing by themselves, being terms of a `DTensor`."""
        self.refused: dict[str, Any] = {}
        """What is no real number."""
        for keys, value in leaves(values):
            name = "/".join(str(text_of(key)) for key in keys)
            try:
                self._add(name, value)
            except (TypeError, ValueError, OverflowError):
                self.refused[name] = value
        self._snapshot = Snapshot(list(self._tensors.values()))

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, complex) or "complex" in str(getattr(value, "dtype", "")):
            raise TypeError("a complex number has no place on a curve")
        if is_dtensor(value) and is_split(value):
            value = _term_of(value)
            self.parts.add(name)
        if isinstance(value, Tensor):
            self._tensors[name] = value
        else:
            self._on_host[name] = float(value if isinstance(value, int | float) else np.ravel(value)[0])

    def __len__(self) -> int:
        return len(self._on_host) + len(self._tensors)

    def wait(self) -> dict[str, float]:
        """Return the numbers. Blocks until those of a device have arrived."""
        return self._on_host | {name: n for name, (n,) in zip(self._tensors, self._snapshot.wait(), strict=True)}


def _term_of(dtensor: Any) -> Any:
    """Return the number whose mean over the ranks is the value of a `DTensor` that is a pending sum or mean."""
    term = dtensor.detach().to_local()
    for placement, ranks in zip(dtensor.placements, dtensor.device_mesh.shape, strict=True):
        operation = getattr(placement, "reduce_op", None) if type(placement).__name__ == "Partial" else None
        if operation == "sum":
            term = term * ranks
        elif operation != "avg" and not placement.is_replicate():
            raise ValueError("this DTensor's value is no mean of its parts")
    return term


class Sender:
    """The side of a rank other than 0. The training thread calls its methods, and a thread of its own sends."""

    def __init__(self) -> None:
        self._key, self._store = next_key("means"), key_value_store()
        while self._store.check([f"{self._key}/closed"]):  # Rank 0 has had a helper that this rank had not.
            self._key = next_key("means")
        self._inbox = f"{self._key}/{get_rank()}"
        self._unsent: deque[tuple[Place, Terms]] = deque()
        self._kept: deque[tuple[Place, Terms]] = deque(maxlen=KEPT_STEPS)
        self._reached: Place = (0, 0)
        self._messages = self._requests = 0
        self._is_wanted = True
        self._thread: threading.Thread | None = None
        self._pause = threading.Event()
        self._store.add(f"{self._key}/present", 1)

    def add(self, place: Place, values: Mapping[Any, Any], *, is_regular: bool) -> None:
        """Take a step's numbers."""
        if not self._is_wanted:
            return
        (self._unsent if is_regular else self._kept).append((place, Terms(values)))
        self._reached = place
        if self._thread is None:
            self._pause.clear()
            self._thread = BackgroundThread("means", self._keep_sending)
            self._thread.start()

    def finish(self) -> None:
        """Send all that rank 0 may yet ask for, since this rank may exit before it does."""
        thread, self._thread = self._thread, None
        if thread is not None:
            self._pause.set()
            thread.join(RANK_WAIT)

    def _keep_sending(self) -> None:
        with suppress(RuntimeError):  # The store has gone with rank 0, or the device has failed.
            while self._is_wanted and not self._pause.wait(SEND_INTERVAL):
                self._send(self._answers(), is_last=False)
            if self._is_wanted:
                self._send(list(self._kept), is_last=True)
                self._kept.clear()
                return
        self._is_wanted = False

    def _answers(self) -> list[tuple[Place, Terms]]:
        answers = []
        self._is_wanted = not self._store.check([f"{self._key}/closed"])
        while self._store.check([key := f"{self._key}/request/{self._requests}"]):
            place: Place = tuple(json.loads(self._store.get(key)))
            if place > self._reached:
                break
            answers.append((place, dict(self._kept.copy()).get(place) or Terms({})))
            self._requests += 1
        return answers

    def _send(self, others: list[tuple[Place, Terms]], *, is_last: bool) -> None:
        steps = [self._unsent.popleft() for _ in range(len(self._unsent))] + others
        if steps or is_last:
            message = [[[place, terms.wait()] for place, terms in steps], self._reached if is_last else None]
            self._store.set(f"{self._inbox}/{self._messages}", json.dumps(message))
            self._messages += 1


class _Inbox:
    """What has come from one rank."""

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key = store, key
        self._messages = 0
        self._steps: dict[Place, dict[str, float]] = {}
        self._ended_run = 0
        self.is_silent = False
        """Set once it has been waited for in vain, until it is heard from again."""

    def has_answered(self, place: Place) -> bool:
        """Return whether the step's numbers have come, or never will."""
        while place not in self._steps and self._store.check([key := f"{self._key}/{self._messages}"]):
            steps, ended_at = json.loads(self._store.get(key))
            self._store.delete_key(key)
            self._messages += 1
            self._steps.update({(run, step): numbers for (run, step), numbers in steps})
            self._ended_run = ended_at[0] if ended_at else 0
            self.is_silent = False
        return place in self._steps or place[0] <= self._ended_run or self.is_silent

    def take(self, place: Place) -> dict[str, float]:
        """Return a step's numbers, if any, and forget the steps up to it."""
        numbers = self._steps.get(place, {})
        self._steps = {other: kept for other, kept in self._steps.items() if other > place}
        return numbers


class Collector:
    """Rank 0's side. The recorder's thread calls `mean`, and any thread `hurry`.

    With `insists`, the other ranks get longer to call the helper, and rank 0's own numbers never pass for the mean.
    """

    def __init__(self, *, insists: bool) -> None:
        self._key, self._store = next_key("means"), key_value_store()
        self._inboxes = [_Inbox(self._store, f"{self._key}/{rank}") for rank in range(1, group_size())]
        self._insists = insists
        self._all_came: bool | None = None
        self._requests = 0
        self._gives_up_at = math.inf

    def hurry(self) -> None:
        """Hear that the run ends, which after an error the other ranks may never come to."""
        self._gives_up_at = time.monotonic() + ENDING_WAIT

    def mean(self, place: Place, terms: Terms, *, is_regular: bool) -> tuple[dict[str, float], dict[str, float]]:
        """Return a step's means, and rank 0's own numbers for the names that have none."""
        own = terms.wait()
        alone = {name: number for name, number in own.items() if name not in terms.parts}
        others: list[dict[str, float]] = [{}]
        with suppress(RuntimeError):  # The store has gone.
            if self._have_all_come():
                others = self._numbers_of_others(place, is_regular)
            elif not self._insists:
                return alone, {}
        means = {}
        for name, number in own.items():
            plain_name = name.replace("training/trainer/", "training/", 1)
            numbers = [number, *(of_rank.get(name, of_rank.get(plain_name)) for of_rank in others)]
            if None not in numbers:
                means[name] = sum(filter(None, numbers)) / len(numbers)
        return means, {name: number for name, number in alone.items() if name not in means}

    def _have_all_come(self) -> bool:
        if self._all_came is None:
            deadline = time.monotonic() + (RANK_WAIT if self._insists else ARRIVAL_WAIT)
            while self._missing_ranks() and time.monotonic() < deadline:
                time.sleep(0.01)
            self._all_came = not self._missing_ranks()
            if not self._all_came:
                self._store.set(f"{self._key}/closed", "alone")
        return self._all_came

    def _missing_ranks(self) -> int:
        return len(self._inboxes) - int(self._store.add(f"{self._key}/present", 0))

    def _numbers_of_others(self, place: Place, is_regular: bool) -> list[dict[str, float]]:
        if not is_regular:
            self._request(place)
        deadline = time.monotonic() + RANK_WAIT
        for inbox in self._inboxes:
            while not inbox.has_answered(place):
                inbox.is_silent = time.monotonic() >= min(deadline, self._gives_up_at)
                time.sleep(0.01)
        return [inbox.take(place) for inbox in self._inboxes]

    def _request(self, place: Place) -> None:
        self._store.set(f"{self._key}/request/{self._requests}", json.dumps(place))
        self._requests += 1
