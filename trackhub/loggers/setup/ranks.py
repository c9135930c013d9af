"""What a set-up does on each of several ranks, so that rank 0 logs the mean of their outputs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from time import time as now
from typing import TYPE_CHECKING, Any

from trackhub.bindings.base import Binding
from trackhub.capture.limits import check_key
from trackhub.capture.recorder import POINT_BYTES, RECORD_BYTES, Deferred
from trackhub.distributed import get_rank, group_size
from trackhub.engine.events import Events
from trackhub.journal.records import Scalars
from trackhub.loggers.base import BaseLogger
from trackhub.loggers.setup.outputs import scalars_of
from trackhub.loggers.setup.schedule import Schedule
from trackhub.session.session import Session

if TYPE_CHECKING:
    from trackhub.loggers.setup.means import Collector, Sender


class RankMeans:
    """Follows the trainer on one rank. It does nothing in a single process, and then loads no torch."""

    def __init__(self, trainer: Binding, schedule: Schedule, *, insists: bool) -> None:
        self._trainer = trainer
        self._schedule = schedule
        self._insists = insists
        self._starts = 0
        self._sender: Sender | None = None
        self.collector: Collector | None = None
        """Set on rank 0 of several."""

    def attach(self, attachments: ExitStack) -> None:
        """Subscribe to the trainer until `attachments` is closed."""
        self._attachments = attachments
        self._join_group()
        if self._trainer.offers(Events.STARTED):
            attachments.callback(self._trainer.subscribe(Events.STARTED, self._on_start))

    def _on_start(self) -> None:
        self._starts += 1
        self._schedule.start(self._trainer)
        self._join_group()  # A framework may have made the group only now.

    def _join_group(self) -> None:
        if group_size() == 1 or self._sender or self.collector:
            return
        from trackhub.loggers.setup import means

        if get_rank() == 0:
            self.collector = means.Collector(insists=self._insists)
            return
        sender = self._sender = means.Sender()
        self._attachments.callback(sender.finish)

        def send() -> None:
            step, values = self._trainer.state.iteration, {"training": scalars_of(self._trainer.state.output)}
            sender.add(self._place(step), values, is_regular=self._schedule.is_regular(step))

        endings = dict.fromkeys((Events.TERMINATE, Events.COMPLETED, Events.EXCEPTION_RAISED), sender.finish)
        for event, handler in {Events.ITERATION_COMPLETED: send, **endings}.items():
            if self._trainer.offers(event):
                self._attachments.callback(self._trainer.subscribe(event, handler))

    def _place(self, step: int) -> tuple[int, int]:
        return self._starts + 1, step

    def log(
        self, logger: BaseLogger, session: Session, collector: Collector, step: int, outputs: Mapping[str, Any]
    ) -> None:
        """On rank 0: queue the mean of a step's outputs, which the recorder's thread will wait for."""
        from trackhub.loggers.setup.means import Terms

        terms, place, is_regular = Terms(outputs), self._place(step), self._schedule.is_regular(step)
        if terms.refused:
            logger.log_metrics(terms.refused, step)  # This says why they cannot be logged.
        time, at, seq = now(), session.trainers.iteration(), session.next_seq()

        def resolve() -> list[Scalars]:
            values, own = collector.mean(place, terms, is_regular=is_regular)
            if not session.trainers.was_killed:  # They would be a curve of one point for each requeue.
                values |= {name.replace("training/", "training/rank_0/", 1): number for name, number in own.items()}
            values = {check_key(name): number for name, number in values.items()}
            return [Scalars(time, step, values, at=at, seq=seq)] if values else []

        if terms and session.is_open:
            session.recorder.put(Deferred(resolve, len(terms), RECORD_BYTES + POINT_BYTES * len(terms)))
