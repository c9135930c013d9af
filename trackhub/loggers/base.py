"""The one interface that every logger has."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from time import time as now
from types import TracebackType
from typing import Any, Literal, Self, get_args

from trackhub.backends.base import Backend
from trackhub.capture.limits import check_key, shortened, storable_text
from trackhub.capture.media.artifacts import Copier, MissingSourceError
from trackhub.capture.media.jobs import Stamp, file_job, image_job, queue_text, stored_job
from trackhub.capture.params import ParamCapture
from trackhub.capture.scalars import ScalarCapture
from trackhub.delivery.modes import Mode
from trackhub.delivery.target import Target
from trackhub.distributed import get_rank, learn_from_engine
from trackhub.engine.events import RemovableEventHandle
from trackhub.journal.records import MAX_STEP, Artifact, Audio, Axis, Params, Scalars, Summary, Video
from trackhub.loggers import arguments
from trackhub.loggers.handlers.attach import attach
from trackhub.loggers.handlers.output import OptimizerParamsHandler, OutputHandler
from trackhub.loggers.session.identity import IfExists, Tags, label_change
from trackhub.loggers.session.session import Plan, Session
from trackhub.loggers.session.tasks import records_here
from trackhub.provenance.attempt import ProvenanceChoice, scope_of
from trackhub.settings import read_settings
from trackhub.support.notices import WarnOnce
from trackhub.support.paths import StrPath, user_path
from trackhub.support.shutdown import Ending


class BaseLogger:
    """Records a run in a folder, and delivers it from there to each backend.

    A run folder that exists is continued; `if_exists` may instead be "append", which supersedes nothing, or "error".
    `provenance` records what made each attempt; "shared" also sends that to the trackers, with the diff and the host.
    On ranks other than 0 a logger does nothing. The `log_*` methods raise for misuse; a value that cannot be logged
    costs itself and one warning. Any thread may call them.
    """

    _is_pickled_copy = False
    _announces = True
    _records_on_any_rank = False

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
        provenance: ProvenanceChoice = True,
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
        scope = scope_of(provenance, settings)
        if if_exists not in (None, *get_args(IfExists)):
            raise ValueError(f"if_exists must be 'continue', 'append' or 'error', not {if_exists!r}")
        interval = arguments.check_system_metrics(system_metrics)
        if get_rank() != 0 and not self._records_on_any_rank:
            return
        path = arguments.choose_run_dir(run_dir)
        root = settings.root_folder
        delivery = arguments.choose_mode(delivery, settings, self._targets)
        timeout = arguments.check_timeout(close_timeout)
        plan = Plan(self._targets, path, root, labels, flat_params, delivery, timeout, if_exists, interval)
        if not (self._records_on_any_rank or records_here(path)):
            return
        self._session = Session(plan, self)
        self._attachments = self._session.trainers.attachments
        self._prepare(self._session)
        self._session.start(announces=self._announces)
        self.log_params(flat_params)
        if scope is not None:
            self._session.record_provenance(scope)

    def _prepare(self, session: Session) -> None:
        """For subclasses: runs once the backends are built, before any is opened."""

    @property
    def run_dir(self) -> Path | None:
        """The run folder; None on ranks other than 0."""
        return self._session.writer.folder.path if self._session else None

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
                f"this task is rank {get_rank()} of one training, so its run {session.writer.folder.path} ends here; "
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
        highest = session.trainers.highest_step
        if step is None:
            step = 0 if highest is None else arguments.check_step(highest + 1)
        if highest is None or step > highest:
            session.trainers.highest_step = step
        session.last_logged_at = logged_at = now()
        record = Scalars(logged_at if wall_time is None else wall_time, step, {}, at=session.trainers.iteration())
        item = self._scalars.fill(record, metrics)
        if item is not None:
            session.recorder.put(item)

    def log_summary(self, metrics: Mapping[Any, Any]) -> None:
        """Log final numbers, which belong to no step, in any form that `log_metrics` takes."""
        arguments.check_mapping(metrics)
        session = self._open_session()
        if session is not None:
            item = self._scalars.fill(Summary(now(), {}, at=session.trainers.iteration()), metrics)
            if item is not None:
                session.recorder.put(item)

    def log_params(self, params: object) -> None:
        """Log a mapping, or any object with settings in it, under dotted keys. Secrets are masked."""
        values = self._params.flatten(params)
        if values and self._session is not None and self._session.is_open:
            self._session.recorder.put(Params(now(), values))
        elif values:
            self._warn_if_closed()

    def log_text(self, key: str, text: str, step: int, *, markdown: bool = False) -> None:
        """Log text, which is shown as it is unless `markdown`. Secrets are masked."""
        step = arguments.check_step(step)
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        with self._capturing("text", key) as session:
            if session is not None:
                queue_text(self._stamp(session, key, step), text, bool(markdown), session.recorder, session.media)

    def log_histogram(self, key: str, values: Any, step: int, *, bins: int = 64) -> None:
        """Log the distribution of a tensor, array or sequence. It is counted on its own device."""
        self._log_histograms({key: values}, step, bins)

    def _log_histograms(self, tensors: Mapping[str, Any], step: int, bins: int = 64) -> None:
        from trackhub.capture.histograms import MAX_BINS, count_values, read_later

        step = arguments.check_step(step)
        if not isinstance(bins, int) or not 1 <= bins <= MAX_BINS:
            raise ValueError(f"bins must be an integer from 1 to {MAX_BINS}, not {bins!r}")
        counted = {}
        for key, values in tensors.items():
            with self._capturing("histogram", key) as session:
                if session is not None:
                    counted[check_key(key)] = count_values(values, bins)
        with self._capturing("histogram", ", ".join(counted)) as session:
            if session is not None and counted:
                session.recorder.put(read_later(counted, step, now(), session.trainers.iteration()))

    def log_image(
        self,
        key: str,
        image: Any,
        step: int,
        caption: str | Sequence[str] | None = None,
        value_range: tuple[float, float] | None = None,
        *,
        channels: Literal["first", "last"] | None = None,
    ) -> None:
        """Log a tensor, array, PIL image or matplotlib figure; or a batch or a list of them, as a grid.

        `caption` is one text, or one for each image. `value_range` gives the values of black and white: by default 0
        to 1 for floats, and 0 to 255 for integers. `channels` is needed only where the shape is unclear.
        """
        step = arguments.check_step(step)
        arguments.check_channels(channels)
        value_range = arguments.check_value_range(value_range)
        with self._capturing("image", key) as session:
            if session is not None and session.media.has_room(key):
                stamp = self._stamp(session, key, step)
                session.media.put(image_job(stamp, image, channels, caption, value_range, self._warn_of_value))

    def log_table(self, key: str, table: Any, step: int, *, columns: Sequence[str] | None = None) -> None:
        """Log a DataFrame, a list of mappings, a mapping of columns, or a list of lists with their `columns`."""
        from trackhub.capture.media.tables import table_job

        step = arguments.check_step(step)
        with self._capturing("table", key) as session:
            if session is not None and session.media.has_room(key):
                session.media.put(table_job(self._stamp(session, key, step), table, columns, self._warn_of_value))

    def log_audio(self, key: str, audio: Any, step: int, sample_rate: int = 16_000) -> None:
        """Log samples from -1 to 1, or integer ones, of one or several channels; or the path of a sound file."""
        from trackhub.capture.media.recordings import audio_job

        step = arguments.check_step(step)
        rate = round(arguments.check_rate("sample_rate", sample_rate, arguments.MAX_SAMPLE_RATE))
        if isinstance(audio, str | os.PathLike):
            self._log_file(Audio, key, audio, step)
            return
        with self._capturing("audio", key) as session:
            if session is not None and session.media.has_room(key):
                session.media.put(audio_job(self._stamp(session, key, step), audio, rate, self._warn_of_value))

    def log_video(
        self,
        key: str,
        video: Any,
        step: int,
        fps: float = 30,
        *,
        value_range: tuple[float, float] | None = None,
        channels: Literal["first", "last"] | None = None,
    ) -> None:
        """Log frames, each an image as `log_image` takes it, with time first; or the path of a video file.

        Frames need the `video` extra.
        """
        from trackhub.capture.media.recordings import video_job

        step = arguments.check_step(step)
        fps = arguments.check_rate("fps", fps, arguments.MAX_FPS)
        arguments.check_channels(channels)
        value_range = arguments.check_value_range(value_range)
        if isinstance(video, str | os.PathLike):
            self._log_file(Video, key, video, step)
            return
        with self._capturing("video", key) as session:
            if session is not None and session.media.has_room(key):
                stamp = self._stamp(session, key, step)
                session.media.put(video_job(stamp, video, fps, channels, value_range, self._warn_of_value))

    def log_artifact(self, path: StrPath, *, name: str | None = None, step: int | None = None) -> None:
        """Log a file or folder. It is copied before this returns, so it may then be changed or deleted."""
        step = None if step is None else arguments.check_step(step)
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"log_artifact takes a path, not a {type(path).__name__}; give that to the SDK's own run")
        self._log_file(Artifact, name, path, step)

    def _log_stored(self, name: str, step: int | None, store: Callable[[Copier], str]) -> None:
        """Log as an artifact the blob that `store` puts into the run folder. What that raises is not caught."""
        step = None if step is None else arguments.check_step(step)
        session = self._open_session()
        if session is not None:
            record = Artifact(now(), check_key(name), step, "", at=session.trainers.iteration())
            try:
                session.media.put(stored_job(record, store(session.copier)))
            except OSError:
                session.recorder.lost_points += 1
                raise

    def _log_file(self, record_class: Any, key: str | None, path: StrPath, step: int | None) -> None:
        source = Path(os.path.abspath(user_path(path, f"the {record_class.kind}")))
        key = key or source.name
        with self._capturing(record_class.kind, key) as session:
            if session is not None:
                record = record_class(now(), check_key(key), step, "", at=session.trainers.iteration())
                session.media.put(file_job(record, source, session.copier))

    def set_axis(self, keys: str, axis: str) -> None:
        """Have the curves whose keys match `keys`, such as "validation/*", plotted against the curve `axis`."""
        record = Axis(now(), check_key(keys), check_key(axis))
        session = self._open_session()
        if session is not None:
            session.recorder.put(record)

    def rewind(self, step: int, *, key: str | None = None) -> None:
        """Say that training goes on after `step`: all that was logged after that step is superseded, on every axis.

        A plain loop calls this when it has loaded a checkpoint. `key` names a curve that is logged at the loop's steps;
        by default that is the one with the most points.
        """
        step = arguments.check_step(step)
        key = None if key is None else check_key(key)
        session = self._open_session()
        if session is not None:
            session.trainers.rewind(step, key)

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
        return f"<{type(self).__name__} {session.writer.labels.name!r} in {self.run_dir}, for {backends}: {state}>"

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model that holds a logger goes on logging to the same run."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        fresh = {"_warn": WarnOnce(), "_warn_of_value": WarnOnce(), "_params": ParamCapture()}
        return {"_session": None, "_is_pickled_copy": True, "_attachments": ExitStack(), **fresh}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(BaseLogger.__getstate__(self) | state)  # An earlier version's pickle has fewer attributes.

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

    def _stamp(self, session: Session, key: str, step: int) -> Stamp:
        return Stamp(now(), check_key(key), step, session.trainers.iteration())

    @contextmanager
    def _capturing(self, kind: str, key: object) -> Iterator[Session | None]:
        """Give the open session, and turn what the block raises into one warning. A disk's error counts as a loss."""
        session = self._open_session()
        try:
            yield session
        except MissingSourceError as error:
            raise FileNotFoundError(str(error)) from None
        except Exception as error:
            if session is not None and isinstance(error, OSError):
                session.recorder.lost_points += 1
            message = storable_text(f"the {kind} {shortened(key)} cannot be logged: {error}")
            self._warn_of_value(message, (kind, shortened(key)))
