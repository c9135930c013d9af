"""A session that logs into a run which it does not own."""

import math
import os
import time
import uuid
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from msgspec.structs import asdict, replace

from trackhub.delivery.guests import Courier
from trackhub.distributed import get_rank
from trackhub.journal.folder import OwnersPlace, Role, RunFolder, fetched
from trackhub.journal.guests import GuestLogWriter, owners_place
from trackhub.journal.labels import change_labels
from trackhub.journal.lineage import LAST_SEQ
from trackhub.journal.records import Axis, End, Entry, Logged, Lost, Params, SystemMetrics
from trackhub.runs.overview_reader import read_overview
from trackhub.session.counter import CounterView
from trackhub.session.endings import Verdict
from trackhub.session.lifetime import close_abandoned, open_sessions
from trackhub.session.requests import GoBack, Mark, Publish, Relabel
from trackhub.session.session import LEAST_OPEN_TIMEOUT, Plan, Session, Ticket
from trackhub.session.steps import Steps
from trackhub.support import supervisor
from trackhub.support.files import explain_disk_errors
from trackhub.support.launchers import is_first_on_its_node
from trackhub.support.notices import tell, warn
from trackhub.support.paths import StrPath
from trackhub.support.urls import named, shown_path
from trackhub.support.waiting import call_with_timeout, wait_until

OWNER_WAIT = 30.0
"""For this long, a rank keeps its records in memory while rank 0 has yet to open the run."""
GO_BACK_WAIT = 1.0


class Invitation(NamedTuple):
    """What a logger takes along into another process."""

    ticket: Ticket
    timeout: float
    every_rank: bool

    def ticket_for(self, rank: int) -> Ticket | None:
        """Return the ticket of a process of this rank, unless that is to record nothing."""
        if rank in (0, self.ticket.rank):
            return self.ticket
        return self.ticket._replace(rank=rank, prefix=_prefix_of(rank)) if self.every_rank else None


def new_ticket(plan: Plan, role: Role, rank: int | None = None) -> Ticket:
    """Return the ticket of a guest that is no copy of the owner's logger. With a `rank`, its keys go under that."""
    if plan.run_dir is None:
        raise ValueError(
            "every_rank=True finds no folder of rank 0: give each rank the same run_dir, "
            "or make the logger on every rank after the process group"
        )
    name = plan.labels.name or plan.run_dir.name
    prefix = "" if rank is None else _prefix_of(rank)
    return Ticket(named(os.path.abspath(plan.run_dir)), uuid.uuid4().hex, name, role, get_rank(), prefix)


def _prefix_of(rank: int) -> str:
    return f"rank_{rank}/"


class GuestWriter:
    """Takes a guest's records to its log, under its rank and with the owner's place. One thread calls `write`."""

    def __init__(self, journal: GuestLogWriter, ticket: Ticket, role: Role) -> None:
        self.journal = journal
        self.waiting: deque[Entry] = deque()
        self.ends: dict[str, int] = {}
        """Where the records end that are for the trackers, by log."""
        self._ticket = ticket
        self._role = role
        self._place: OwnersPlace | None = None
        self._first_place: OwnersPlace | None = None
        self._waits_until = time.monotonic() + OWNER_WAIT if role == "rank" else -math.inf

    @property
    def has_work(self) -> bool:
        """Whether `write` has something to do without new records."""
        return bool(self.waiting or self.journal.unwritten)

    def write(self, records: Iterable[Entry]) -> None:
        """Write records and act on requests, in order. After an OSError nothing is lost: call it again."""
        self.waiting += records
        if self._awaits_owner():
            return
        self._waits_until = -math.inf
        # A rank goes back when the owner does, so what it has logged until then keeps the earlier place.
        while goes_back := next((index + 1 for index, item in enumerate(self.waiting) if type(item) is GoBack), 0):
            before = self._place or replace(self._owners_place(), seq=1)
            self._append(goes_back, before)
            wait_until(lambda: self._latest_place() != before, self._go_back_wait)  # noqa: B023
            self._place = self._owners_place()
        self._append(len(self.waiting), self._owners_place())

    def _awaits_owner(self) -> bool:
        """A rank that is ahead of rank 0 must not write into the attempt before."""
        if time.monotonic() > self._waits_until or any(isinstance(item, Publish | End) for item in self.waiting):
            return False
        place = self._latest_place()
        self._first_place = self._first_place or place
        return place == self._first_place and not self.journal.folder.has_writer()

    @property
    def _go_back_wait(self) -> float:
        mirror = self.journal.folder.mirror
        return GO_BACK_WAIT if mirror is None or mirror.has_local_owner else OWNER_WAIT

    def _latest_place(self) -> OwnersPlace:
        """Return the owner's place, and have news of it fetched if it is on another machine."""
        mirror = self.journal.folder.mirror
        if mirror is not None and not mirror.has_local_owner:
            mirror.hurry()
        return self._owners_place()

    def _owners_place(self) -> OwnersPlace:
        own_attempt = self._ticket.attempt and self.journal.attempt_key
        place = owners_place(self.journal.folder)
        return place if own_attempt in (None, place.attempt) else OwnersPlace(str(own_attempt), LAST_SEQ - 1)

    def _append(self, count: int, place: OwnersPlace) -> None:
        items: list[Any] = list(self.waiting)[:count]
        records = [self._placed(item, place) for item in items if isinstance(item, _KINDS) and type(item) is not End]
        if records or self._role == "child":
            self.journal.follow(place.attempt)
            self._place = place
        for item in items:
            if type(item) is Relabel:
                change_labels(self.journal.folder, item.change)
        for _ in items:
            self.waiting.popleft()
        self.waiting.extendleft(item for item in items if type(item) is End)
        if records or self.journal.unwritten:
            self.journal.append(records)
            self.ends = self.ends | self.journal.ends
        if self.waiting and type(self.waiting[0]) is End:
            self.journal.append([self.waiting.popleft()])

    def _placed(self, record: Any, place: OwnersPlace) -> Entry:
        changes: dict[str, Any] = {}
        if isinstance(record, Logged) and self._role != "child":
            changes |= {"seq": place.seq, "at": record.at if self._role == "rank" else None}
        prefix = self._ticket.prefix
        if prefix and type(record) is Axis:
            changes |= {"pattern": prefix + record.pattern, "axis": prefix + record.axis}
        elif prefix and record._collection:
            changes["key"] = prefix + record.key
        elif prefix and record._has_values and type(record) is not SystemMetrics:
            changes["values"] = {prefix + key: value for key, value in record.values.items()}
        placed: Entry = replace(record, **changes)
        return placed


_KINDS = (Logged, Params, Axis, SystemMetrics, Lost)
"""What a guest may write. It has no say in the status, and hides nothing."""


class GuestSession(Session):
    """What a child process, another rank, a job that joins, or a logger that was closed has open.

    Only a job that joins touches the run folder before it logs, so that a wrong place is an error at once.
    """

    def __init__(self, plan: Plan, ticket: Ticket) -> None:
        super().__init__(plan)
        close_abandoned()
        self._ticket = ticket
        self._role: Role = ticket.role
        self.next_seq = lambda: 1
        if ticket.counter is not None:
            try:
                self.next_seq = CounterView(ticket.counter).latest
            except OSError:
                self._role = "job"
        attempt = ticket.attempt and ticket.attempt[:8]
        journal = GuestLogWriter(RunFolder(ticket.path), self._role, ticket.run_id, ticket.name, attempt)
        if journal.folder.mirror is not None and not journal.folder.mirror.has_local_owner:
            fetched(ticket.path, or_nothing=True)
        self._writer = GuestWriter(journal, ticket, self._role)
        highest = self._join(journal) if plan.if_exists == "join" else ticket.highest_step
        self._connect(self._writer, highest, on_rebuilt=lambda: None)
        targets = [] if plan.delivery == "manual" else plan.targets
        self._courier = Courier(journal.folder, lambda: self._writer.ends, targets, plan.timeout)
        self.mirror = self._courier.mirror
        self.lifetime.begin(uses_sdk=False)
        if self._role != "child":
            supervisor.report({"guest": self._role})
        self._sample_own_machine()
        if self._role == "child":  # Its log shows the owner that there is a guest to wait for.
            self.recorder.put(Publish(time.time()))
            self.recorder.hurry()

    @classmethod
    def open(cls, plan: Plan, ticket: Ticket) -> Self:
        """Return a new session, or one whose logger was just dropped: a pool's worker gets a copy with every task."""
        for session in open_sessions():
            if isinstance(session, cls) and session._suits(plan, ticket) and session.lifetime.take_back():
                session.steps = Steps(ticket.highest_step)
                return session
        return cls(plan, ticket)

    def _suits(self, plan: Plan, ticket: Ticket) -> bool:
        is_same_guest = self._ticket._replace(highest_step=ticket.highest_step) == ticket
        return is_same_guest and not (plan.targets or self.targets) and self.trainers.trainer is None

    @property
    def name(self) -> str:
        return self._ticket.name

    def ticket(self) -> Ticket:
        return self._ticket._replace(highest_step=self.steps.highest_so_far)

    def mark(self) -> dict[str, Any]:
        ticket = self._ticket
        if self._role != "child" or ticket.attempt is None or ticket.prefix:
            return {}
        return asdict(Mark(ticket.run_id, ticket.attempt, self.next_seq() + 1, self.steps.highest_so_far))

    def go_back(
        self,
        step: int | None,
        *,
        key: str | None = None,
        marks: Sequence[Mark] = (),
        by_trainer: bool = False,
        parent: StrPath | None = None,
    ) -> None:
        if step is not None:
            self.steps.go_back(step)
        if self._role == "rank":
            self.recorder.put(GoBack(time.time(), 0, step or 0))
        elif not by_trainer and not self._ticket.prefix:
            warn("only the logger that owns a run can rewind it, and this one is a guest, so nothing is superseded")

    def offer_name(self, name: str) -> None:
        """The owner names the run."""

    def _join(self, journal: GuestLogWriter) -> int | None:
        """Check that the run can be written to, and return its highest step."""

        def join() -> int | None:
            journal.follow(journal.attempt_key)
            run = read_overview(journal.folder)
            if self._plan.announces:
                state = f"{run.status} run {run.name!r}" if run.attempts else "run whose owner has yet to come"
                tell(f"joining the {state} in {shown_path(run.path)}")
            return run.step

        with explain_disk_errors(Path(self._ticket.path), "run_dir"):
            return call_with_timeout(join, self._reading_timeout(journal.folder, LEAST_OPEN_TIMEOUT))

    def _sample_own_machine(self) -> None:
        """A job's machines are each sampled once, by their first rank."""
        log, prefix = self._writer.journal.log, self._ticket.prefix
        if log is not None:
            self._sample_system(f"guest_{log.id.partition('-')[2]}/")
        elif self._role == "rank" and is_first_on_its_node():
            self._sample_system(prefix)

    def _note_reason(self, verdict: Verdict) -> None:
        """A guest's failure is not the run's."""

    def _deliver(self, timeout: float) -> bool:
        return self.recorder.trouble is None and self._courier.flush(timeout)

    def _close_delivery(self, end: End, timeout: float, *, is_recorded: bool, report: bool) -> bool:
        self._courier.stop()
        with suppress(OSError, ValueError):
            return is_recorded and self._courier.close(timeout, report=report)
        return False
