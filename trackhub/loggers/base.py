"""The one interface that every logger has."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from time import time as now
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self, get_args

from trackhub.backends.base import Backend
from trackhub.capture.limits import check_key
from trackhub.capture.params import ParamCapture
from trackhub.capture.scalars import ScalarCapture
from trackhub.delivery.modes import Mode
from trackhub.delivery.target import Target
from trackhub.distributed import get_rank, learn_from_engine
from trackhub.engine.events import RemovableEventHandle
from trackhub.journal.records import MAX_STEP, Axis, Params, Scalars, Summary
from trackhub.loggers import arguments
from trackhub.loggers.handlers.attach import attach
from trackhub.loggers.handlers.output import OptimizerParamsHandler, OutputHandler
from trackhub.loggers.media import MediaMethods
from trackhub.provenance.attempt import ProvenanceChoice, scope_of
from trackhub.session.labels import Tags, label_change
from trackhub.session.requests import mark_in
from trackhub.session.session import Plan, Session, sync_journals
from trackhub.session.tasks import records_here
from trackhub.session.writer import IfExists
from trackhub.settings import Sharing, read_settings
from trackhub.support.notices import WarnOnce
from trackhub.support.paths import StrPath
from trackhub.support.shutdown import Ending


class Opening(NamedTuple):
    """How a logger opens its session, beyond what users can choose."""

    records_on: Literal["rank 0", "any rank", "no rank"] = "rank 0"
    announces: bool = True
    """False for a run that this program has announced already."""
    uses_sdk: bool = False
    """Whether the script calls a tracker's SDK beside the logger."""
    prepare: Callable[[Session], None] = lambda session: None
    """Runs once the backends are built, before any is opened."""


class BaseLogger(MediaMethods):
    """Records a run in a folder, and delivers it from there to each backend.

    `run_dir` is the folder: by default `TRACKHUB_RUN_DIR`, or else a new one. A run that is there is resumed or added
    to, or set aside if training starts over. With `if_exists="continue"` it is never set aside, with "append" nothing
    of it is superseded either, and "error" refuses it. `name`, `project`, `group`, `tags` and `notes` label the run,
    and `params` go to `log_params`.

    `delivery` is "thread", "process" for a child that outlives a crash, or "manual" for a later `trackhub sync`.
    `close_timeout` is the seconds without progress after which `flush` and `close` stop waiting.

    `system_metrics` samples the machine every 10 s, or every so many seconds. `provenance` records what made each
    attempt, and `console` what it prints. Both are on unless the settings say otherwise. The diff, the host and the
    output are for the run's owner alone; "shared" also sends them to the trackers.

    On ranks other than 0 a logger does nothing. The `log_*` methods raise for misuse; a value that cannot be logged
    costs itself and one warning. Any thread may call them.
    """

    _opening = Opening()
    _is_pickled_copy = False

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
    ) -> None:
        self._session: Session | None = None
        self._attachments = ExitStack()  # Closing ends them, also on a rank that has no session.
        self._warn = WarnOnce()
        self._warn_of_value = WarnOnce()
        self._scalars = ScalarCapture()
        self._params = ParamCapture()
        self._targets = arguments.as_targets(backends)
        flat_params = {} if params is None else self._params.flatten(params)
        settings = read_settings()
        labels = label_change(name, settings.project.value if project is None else project, group, notes, tags)
        scope = scope_of(provenance, console, settings)
        if if_exists not in (None, *get_args(IfExists)):
            raise ValueError(f"if_exists must be 'continue', 'append' or 'error', not {if_exists!r}")
        interval = arguments.check_system_metrics(system_metrics)
        opening = self._opening
        if opening.records_on == "no rank" or (opening.records_on == "rank 0" and get_rank() != 0):
            return
        path = arguments.choose_run_dir(run_dir)
        root = settings.root_folder
        delivery = arguments.choose_mode(delivery, settings, self._targets)
        timeout = arguments.check_timeout(close_timeout)
        plan = Plan(self._targets, path, root, labels, delivery, timeout, if_exists, interval, opening.announces)
        if opening.records_on == "rank 0" and not records_here(path):
            return
        self._recipe = plan, flat_params, scope
        self._start_session()

    def _start_session(self) -> None:
        plan, params, scope = self._recipe
        self._session = Session(plan, self)
        self._attachments = self._session.trainers.attachments
        self._prepare(self._session)
        self._session.start(uses_sdk=self._opening.uses_sdk)
        self.log_params(params)
        self._session.record_provenance(scope)

    def _prepare(self, session: Session) -> None:
        self._opening.prepare(session)

    @property
    def run_dir(self) -> Path | None:
        """The run folder. It is None on ranks other than 0, so build no path from it that every rank needs."""
        return self._session.path if self._session else None

    def attach(
        self, engine: Any, log_handler: Callable[..., object], event_name: Any, *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Call `log_handler(engine, logger, event_name, ...)` on an event, after the event's ordinary handlers.

        It runs on rank 0 alone, unless it has an attribute `every_rank` that is true.
        """
        self._yield_to_rank_0(engine)
        return attach(self, self._session, self._attachments, engine, log_handler, event_name, args, kwargs)

    def _yield_to_rank_0(self, engine: Any) -> None:
        """End a run that a launcher's task began in a folder that nobody chose, if it turns out to be a rank of one."""
        learn_from_engine(engine)
        session = self._session
        if session is not None and session.has_automatic_folder and get_rank() != 0:
            session.close("finished")
            self._session = None
            self._warn(
                f"this task is rank {get_rank()} of one training, so its run {session.path} ends here; "
                "to make only one run, give all tasks the same run_dir, or make the logger after the process group"
            )

    def attach_output_handler(self, engine: Any, event_name: Any, *args: Any, **kwargs: Any) -> RemovableEventHandle:
        """Attach an `OutputHandler` made of the remaining arguments."""
        return self.attach(engine, OutputHandler(*args, **kwargs), event_name)

    def attach_opt_params_handler(
        self, engine: Any, event_name: Any, *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Attach an `OptimizerParamsHandler` made of the remaining arguments."""
        return self.attach(engine, OptimizerParamsHandler(*args, **kwargs), event_name)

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
            self._warn_if_closed()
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
        if not values:
            return
        if self._session is not None and self._session.is_open:  # Params are no sign that a job is still at work.
            self._session.recorder.put(Params(now(), values))
        else:
            self._warn_if_closed()

    def set_axis(self, keys: str, axis: str) -> None:
        """Have the curves whose keys match `keys`, such as "validation/*", plotted against the curve `axis`."""
        record = Axis(now(), check_key(keys), check_key(axis))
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

    def rewind(self, step: int, *, key: str | None = None) -> None:
        """Say that training goes on after `step`: all that was logged after that step is superseded, on every axis.

        This is for a checkpoint that has no `state_dict` of the logger. `key` names a curve that is logged at the
        loop's steps; without it, the first point that is logged again shows the place.
        """
        step = arguments.check_step(step)
        key = None if key is None else check_key(key)
        session = self._open_session()
        if session is not None:
            session.go_back(step, key=key)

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
        """
        if status is not None and status not in get_args(Ending):
            raise ValueError(f"status must be 'finished', 'failed' or 'killed', not {status!r}")
        if self._session is not None:
            self._session.close(status, None if timeout is None else arguments.check_timeout(timeout))
        else:
            self._attachments.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: type[BaseException] | BaseException | TracebackType | None) -> None:
        if self._session is not None:
            errors = [item for item in exception if isinstance(item, BaseException)]
            self._session.note_ending_error(errors[0] if errors else None)
        self.close()

    def __repr__(self) -> str:
        session = self._session
        if session is None:
            return f"<{type(self).__name__}, which records nothing in this process>"
        backends = ", ".join(target.name for target in self._targets) or "no tracker"
        state = "open" if session.is_open else "closed"
        return f"<{type(self).__name__} {session.journal.labels.name!r} in {self.run_dir}, for {backends}: {state}>"

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model that holds a logger goes on logging to the same run."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        fresh = {"_warn": WarnOnce(), "_warn_of_value": WarnOnce(), "_params": ParamCapture()}
        has_recorded = self._session is not None or self._is_pickled_copy
        return {"_session": None, "_is_pickled_copy": has_recorded, "_attachments": ExitStack(), **fresh}

    def _open_session(self) -> Session | None:
        """Return the session to log to, if this process has one."""
        if self._session is not None and self._session.is_open:
            self._session.last_logged_at = now()
            return self._session
        self._warn_if_closed()
        return None

    def _warn_if_closed(self) -> None:
        is_closed = self._session is not None
        is_copy = self._is_pickled_copy and get_rank() == 0
        if is_closed or is_copy:
            self._warn("nothing is logged: this logger is closed, or is a copy made by pickle or fork")
