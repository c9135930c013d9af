"""Logging the mean over the ranks of a trainer's output."""

import zlib
from collections.abc import Mapping
from time import time as now
from typing import Any

from trackhub.capture.limits import check_key
from trackhub.capture.recorder import POINT_BYTES, RECORD_BYTES, Deferred
from trackhub.capture.scalars import text_of
from trackhub.device import RankSum
from trackhub.distributed import RollCall, group_size, whole
from trackhub.journal.records import Scalars
from trackhub.loggers.setup.iteration import IterationLog
from trackhub.support.trees import leaves

MAX_MEANS = 255
"""Every rank sends this many numbers, so that the exchange fits even if their outputs differ."""


class MeanIterationLog(IterationLog):
    """An `IterationLog` on every rank. The ranks add up their outputs in the background, and rank 0 logs the mean."""

    def attach(self) -> None:
        self._roll_call = RollCall("mean_over_ranks")
        self._latest_sum: RankSum | None = None
        self._is_alone = False
        super().attach()

    def log_last(self) -> None:
        super().log_last()
        if self._latest_sum is not None and not self._is_alone:
            self._latest_sum.wait()  # Or this rank might exit before it has sent its part.

    def _before_ending(self) -> None:
        self._is_alone = True  # After an error, the other ranks may never come.
        try:
            self.log_last()
        finally:
            self._is_alone = False

    def _log(self, step: int, values: dict[str, Any], rates: dict[str, Any], metrics: Mapping[str, Any]) -> None:
        if group_size() == 1:
            super()._log(step, values, rates, metrics)
            return
        outputs = {"/".join(str(text_of(key)) for key in keys): value for keys, value in leaves(values)}
        for name in [name for name, value in outputs.items() if _is_complex(value)]:
            self._logger.log_metrics({name: outputs.pop(name)}, step)  # This says why it cannot be logged.
        others = dict(values)
        self._add_metrics(others, metrics)
        self._logger.log_metrics({key: value for key, value in others.items() if key not in values} | rates, step)
        if self._session is not None and self._session.trainers.was_killed:
            return  # Rank 0's own values would be a curve of one point for each requeue. They help only with a failure.
        if self._is_alone or not self._roll_call.all_came():
            self._logger.log_metrics({_own_name(key): value for key, value in outputs.items()}, step)
        else:
            self._log_means(step, outputs)

    def _log_means(self, step: int, outputs: dict[str, Any]) -> None:
        names = sorted(outputs)[:MAX_MEANS]
        if len(outputs) > MAX_MEANS:
            self._warn(f"mean_over_ranks logs only the first {MAX_MEANS} values of a step's output, by name")
        checksum = zlib.crc32(repr(names).encode())
        total = self._latest_sum = RankSum([checksum, *(whole(outputs[name]) for name in names)], MAX_MEANS + 1)
        session, ranks, time = self._session, group_size(), now()
        if session is None or not session.is_open or not names:
            return
        at, seq = session.trainers.iteration(), session.next_seq()

        def resolve() -> list[Scalars]:
            own, sums = total.wait()
            if sums[0] == checksum * ranks:
                values = {name: value / ranks for name, value in zip(names, sums[1:], strict=False)}
            else:
                self._warn("the ranks' outputs have different names, so such steps are logged as training/rank_0/...")
                values = dict(zip(map(_own_name, names), own[1:], strict=False))
            return [Scalars(time, step, {check_key(name): value for name, value in values.items()}, at=at, seq=seq)]

        session.recorder.put(Deferred(resolve, len(names), RECORD_BYTES + POINT_BYTES * MAX_MEANS, total.is_ready))


def _is_complex(value: Any) -> bool:
    return isinstance(value, complex) or "complex" in str(getattr(value, "dtype", ""))


def _own_name(name: str) -> str:
    """Return the key for rank 0's own value, which must not pass for a mean."""
    return name.replace("training/", "training/rank_0/", 1)
