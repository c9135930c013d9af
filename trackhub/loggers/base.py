"""The one interface that every logger has."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from time import time as now
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self, get_args

import msgspec

from trackhub.backends.base import Backend
from trackhub.capture.limits import check_key
from trackhub.capture.params import ParamCapture
from trackhub.capture.scalars import ScalarCapture
from trackhub.delivery.modes import Mode
from trackhub.delivery.target import Target
from trackhub.distributed import get_rank, learn_from_engine
from trackhub.engine.events import RemovableEventHandle
from trackhub.journal.labels import LabelChange
from trackhub.journal.records import MAX_STEP, Axis, Goal, Params, Scalars, Summary
from trackhub.loggers import arguments
from trackhub.loggers.handlers.attach import attach
from trackhub.loggers.interface import LoggerInterface, keep_interface_only
from trackhub.loggers.media import MediaMethods
from trackhub.provenance.attempt import ProvenanceChoice, scope_of
from trackhub.session.guest import GuestSession, Invitation, new_ticket
from trackhub.session.labels import Tags, label_change
from trackhub.session.owner import OwnerSession
from trackhub.session.ranks import FolderExchange, guests_rank
from trackhub.session.requests import mark_in
from trackhub.session.session import Plan, Session, Ticket, sync_journals
from trackhub.session.writer import IfExists
from trackhub.settings import Sharing, read_settings
from trackhub.support.notices import WarnOnce
from trackhub.support.paths import StrPath
from trackhub.support.shutdown import Ending
from trackhub.support.urls import local_path

RecordsOn = Literal["rank 0", "any rank", "a guest rank", "no rank"]


class Opening(NamedTuple):
    """How a logger opens its session, beyond what users can choose."""

    records_on: RecordsOn = "rank 0"
    announces: bool = True
    """False for a run that this program has announced already."""
    uses_sdk: bool = False
    """Whether the script calls a tracker's SDK beside the logger."""
    prepare: Callable[[Session], None] = lambda session: None
    """Runs once the backends are built, before any is opened."""


class BaseLogger(LoggerInterface, MediaMethods):
    """Records a run in a folder, and delivers it from there to each backend.

    `run_dir` is the folder or a bucket's URL: by default `TRACKHUB_RUN_DIR`, or else a new one. A run that is there is
    resumed or added to, or set aside if training starts over. With `if_exists="continue"` it is never set aside, with
    "append" nothing of it is superseded either, and "error" refuses it. With "join" this logger is a guest of the run.
    `name`, `project`, `group`, `tags` and `notes` label the run, and `params` go to `log_params`.

    `delivery` is "thread", "process" for a child that outlives a crash, or "manual" for a later `trackhub sync`.
    `close_timeout` is the seconds without progress after which `flush` and `close` stop waiting.

    `system_metrics` samples the machine every 10 s, or every so many seconds. `provenance` records what made each
    attempt, and `console` what it prints. Both are on unless the settings say otherwise. The diff, the host and the
    output are for the run's owner alone; "shared" also sends them to the trackers.

    On ranks other than 0 a logger does nothing, or with `every_rank` records under `rank_<n>/`. The `log_*` methods
    raise for misuse; a value that cannot be logged costs itself and one warning. Any thread may call them, and so may
    any process that gets the logger by fork or pickle, also after `close`.

    A subclass with its own `_create_output_handler` is a logger as ignite has them: it gets `attach` and the two
    `attach_*` methods, and records nothing.
    """

    _opening = Opening()
    _invitation: Invitation | None = None
    """What a copy that was made by pickle has in place of a session."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_interface_only(cls, BaseLogger)

    def __init__(
        self,
        *backends: Backend | Target,
        run_dir: StrPath | None = None,
        name: str | None = None,
        params: object = None,
        delivery: Mode | None = None,
        close_timeout: float = 30.0,
        project: str | None = None,
        group: str | None = None,
        tags: Tags = None,
        notes: str | None = None,
        if_exists: IfExists | None = None,
        system_metrics: bool | float = False,
        provenance: ProvenanceChoice = None,
        console: Sharing | None = None,
        every_rank: bool = False,
    ) -> None:
        self._set_up(backends)
        flat_params = {} if params is None else self._params.flatten(params)
        settings = read_settings()
        labels = label_change(name, settings.project.value if project is None else project, group, notes, tags)
        scope = scope_of(provenance, console, settings)
        if if_exists not in (None, *get_args(IfExists)):
            raise ValueError(f"if_exists must be 'continue', 'append', 'join' or 'error', not {if_exists!r}")
        interval = arguments.check_system_metrics(system_metrics)
        opening = self._opening
        if opening.records_on == "no rank":
            return
        path = arguments.choose_run_dir(run_dir)
        root = settings.root_folder
        delivery = arguments.choose_mode(delivery, settings, self._targets)
        timeout = arguments.check_timeout(close_timeout)
        plan = Plan(self._targets, path, root, labels, delivery, timeout, if_exists, interval, opening.announces)
        self._every_rank = bool(every_rank) or opening.records_on != "rank 0"
        self._recipe = plan, flat_params, scope
        self._take_part(plan, flat_params, FolderExchange() if every_rank else None)

    def _set_up(self, backends: tuple[Backend | Target, ...]) -> None:
        self._session: Session | None = None
        self._attachments = ExitStack()  # Closing ends them, also on a rank that has no session.
        self._warn = WarnOnce()
        self._warn_of_value = WarnOnce()
        self._scalars = ScalarCapture()
        self._params = ParamCapture()
        self._targets = arguments.as_targets(backends)

    def _take_part(self, plan: Plan, params: dict[str, Any], exchange: FolderExchange | None) -> None:
        """Become the run's owner or a guest, or on a rank that is not to record, neither."""
        is_joining = plan.if_exists == "join"
        if is_joining and plan.run_dir is None:
            raise ValueError("if_exists='join' needs the run's folder: give run_dir, or set TRACKHUB_RUN_DIR")
        records_on = self._opening.records_on
        rank = guests_rank(plan.run_dir) if records_on == "rank 0" else None
        if records_on == "a guest rank":
            self._become_guest(plan, new_ticket(plan, "rank", get_rank()))
        elif rank is None and is_joining:
            self._become_guest(plan, new_ticket(plan, "job"))
            self.log_params(params)
        elif rank is None:
            self._start_session()
            if exchange is not None and self._session is not None:
                exchange.offer(self._session.path)
        elif exchange is not None:
            plan.run_dir = (not is_joining and exchange.take()) or plan.run_dir
            self._become_guest(plan, new_ticket(plan, "job" if is_joining else "rank", rank))

    def _become_guest(self, plan: Plan, ticket: Ticket) -> Session:
        self._session = GuestSession.open(plan, ticket)
        self._attachments = self._session.trainers.attachments
        return self._session

    def _start_session(self) -> None:
        plan, params, scope = self._recipe
        self._session = session = OwnerSession(plan)
        self._attachments = session.trainers.attachments
        self._prepare(session)
        session.start(uses_sdk=self._opening.uses_sdk)
        self.log_params(params)
        session.record_provenance(scope)

    def _prepare(self, session: Session) -> None:
        self._opening.prepare(session)

    @property
    def run_dir(self) -> Path | None:
        """The run folder, or the local copy of one in a bucket. It is None on ranks other than 0."""
        if self._session is not None:
            return self._session.path
        return self._invitation and local_path(self._invitation.ticket.path, "run_dir")

    def attach(
        self, engine: Any, log_handler: Callable[..., object], event_name: Any, *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Call `log_handler(engine, logger, event_name, ...)` on an event, after the event's ordinary handlers.

        It runs on rank 0 alone, unless it has an attribute `every_rank` that is true.
        """
        self._yield_to_rank_0(engine)
        session = self._open_session()
        return attach(self, session, self._attachments, engine, log_handler, event_name, args, kwargs)

    def _yield_to_rank_0(self, engine: Any) -> None:
        """End a run that a launcher's task began in a folder that nobody chose, if it turns out to be a rank of one."""
        learn_from_engine(engine)
        session = self._session
        if session is not None and session.is_open and session.has_automatic_folder and get_rank() != 0:
            session.close("finished")
            self._session = None
            self._warn(
                f"this task is rank {get_rank()} of one training, so its run {session.path} ends here; "
                "to make only one run, give all tasks the same run_dir, or make the logger after the process group"
            )

    def log_metrics(
        self, metrics: Mapping[Any, Any], step: int | None = None, time: float | datetime | None = None
    ) -> None:
        """Log numbers, tensors, short vectors and nested mappings of them. Does no I/O, and waits for no device.

        Without `step` it is the one after the run's highest, or 0. `time` is seconds since the epoch, by default now.
        """
        if step is not None and (type(step) is not int or not -MAX_STEP <= step <= MAX_STEP):
            step = arguments.check_step(step)
        if type(metrics) is not dict:
            arguments.check_mapping(metrics)
        wall_time = None if time is None else arguments.check_time(time)
        session = self._session
        if session is None or not session.is_open:
            session = self._open_session()
            if session is None:
                return
        steps = session.steps
        if step is None:
            highest = steps.highest_so_far
            step = 0 if highest is None else arguments.check_step(highest + 1)
        steps.note(step)
        session.last_logged_at = logged_at = now()
        if wall_time is None:
            wall_time = logged_at
        record = Scalars(wall_time, step, {}, at=session.trainers.iteration(), seq=session.next_seq())
        item = self._scalars.fill(record, metrics)
        if item is not None:
            session.recorder.put(item)
            if session.waits_for_trackers:
                session.wait_for_trackers()

    def log_summary(self, metrics: Mapping[Any, Any]) -> None:
        """Log final numbers, which belong to no step, in any form that `log_metrics` takes."""
        arguments.check_mapping(metrics)
        session = self._open_session()
        if session is not None:
            record = Summary(now(), {}, at=session.trainers.iteration(), seq=session.next_seq())
            item = self._scalars.fill(record, metrics)
            if item is not None:
                session.recorder.put(item)

    def log_params(self, params: object) -> None:
        """Log a mapping, or any object with settings in it, under dotted keys. Secrets are masked."""
        values = self._params.flatten(params)
        session = self._session_or_guest() if values else None  # Params are no sign that a job is still at work.
        if session is not None:
            session.recorder.put(Params(now(), values))

    def set_axis(self, keys: str, axis: str) -> None:
        """Have the curves whose keys match `keys`, such as "validation/*", plotted against the curve `axis`."""
        record = Axis(now(), check_key(keys), check_key(axis))
        session = self._open_session()
        if session is not None:
            session.recorder.put(record)

    def set_goal(self, key: str, mode: Literal["min", "max"]) -> None:
        """Say which curve or result the run is judged by, and whether "min" or "max" is better."""
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {mode!r}")
        record = Goal(now(), check_key(key), mode)
        session = self._open_session()
        if session is not None:
            session.recorder.put(record)

    def state_dict(self) -> dict[str, Any]:
        """Return the run's present place, for a plain loop's checkpoint. It waits until the curves so far are on disk.

        It is empty on ranks other than 0.
        """
        if self._session is None:
            return {}
        sync_journals()
        return self._session.mark()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Say that training goes on from where `state_dict` was called: all that was logged after it is superseded."""
        if not state_dict:
            return
        mark = mark_in(state_dict)
        session = self._open_session()
        if session is not None:
            session.go_back(mark.step, marks=[mark])

    def rewind(self, step: int, *, key: str | None = None, parent: StrPath | None = None) -> None:
        """Say that training goes on after `step`: all that was logged after that step is superseded, on every axis.

        This is for a checkpoint that has no `state_dict` of the logger. `key` names a curve that is logged at the
        loop's steps; without it, the first point that is logged again shows the place. `parent` is the folder of
        another run that made the checkpoint: this one then begins with that run's curves up to `step`.
        """
        step = arguments.check_step(step)
        key = None if key is None else check_key(key)
        session = self._open_session()
        if session is not None:
            session.go_back(step, key=key, parent=parent)

    def flush(self, timeout: float | None = None) -> bool:
        """Sync the journal and wait for delivery, except to a tracker that is failing.

        Returns whether every tracker has all that was logged, with nothing dropped or skipped.
        """
        if self._session is None:
            return True
        return self._session.flush(self._session.timeout if timeout is None else arguments.check_timeout(timeout))

    def close(self, timeout: float | None = None, *, status: Ending | None = None) -> None:
        """End the run. Waits while there is progress, and gives up after `timeout` seconds without any.

        The status is worked out unless it is given. What did not arrive is printed, with the command that sends it.
        A wrong setting is raised here if its tracker was too slow to name it at the start.
        """
        if status is not None and status not in get_args(Ending):
            raise ValueError(f"status must be 'finished', 'failed' or 'killed', not {status!r}")
        if self._session is not None:
            was_open = self._session.is_open
            self._session.close(status, None if timeout is None else arguments.check_timeout(timeout))
            error = self._session.wrong_setting()
            if error is not None and was_open and sys.exception() is None:
                raise error
        else:
            self._attachments.close()

    def __exit__(self, *exception: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._session is not None:
            errors = [item for item in exception if isinstance(item, BaseException)]
            self._session.lifetime.note_ending_error(errors[0] if errors else None)
        self.close()

    def __del__(self) -> None:
        session = vars(self).get("_session")
        if session is not None:
            session.lifetime.note_dropped(session)

    def __repr__(self) -> str:
        session = self._session
        if session is None:
            state = f"for {self.run_dir}" if self._invitation else "which records nothing in this process"
            return f"<{type(self).__name__}, {state}>"
        backends = ", ".join(target.name for target in self._targets) or "no tracker"
        state = "open" if session.is_open else "closed"
        return f"<{type(self).__name__} {session.name!r} in {self.run_dir}, for {backends}: {state}>"

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model that holds a logger goes on logging to the same run."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"invitation": msgspec.to_builtins(self._invite())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set_up(())
        self._invitation = msgspec.convert(state.get("invitation"), Invitation | None)

    def _invite(self) -> Invitation | None:
        session = self._session
        if session is None:
            return self._invitation
        every_rank = self._invitation.every_rank if self._invitation else self._every_rank
        return Invitation(session.ticket(), session.timeout, every_rank)

    def _open_session(self) -> Session | None:
        """Return the session to log to, unless this process records nothing."""
        session = self._session_or_guest()
        if session is not None:
            session.last_logged_at = now()
        return session

    def _session_or_guest(self) -> Session | None:
        """A logger that is closed, or has reached another process, becomes a guest when it is first used."""
        session = self._session
        if session is not None and session.is_open:
            return session
        invitation = self._invite()
        ticket = invitation and invitation.ticket_for(get_rank())
        if invitation is None or ticket is None:
            return None
        # A forked child must not share its parent's connections, and so builds backends of its own.
        is_own = session is not None and session.pid == os.getpid()
        targets, mode = (session.targets, session.delivery) if session and is_own else ([], "thread")
        plan = Plan(targets, Path(ticket.path), Path(), LabelChange(), mode, invitation.timeout, None, None)
        return self._become_guest(plan, ticket)
