"""The one interface that every logger has."""

import operator
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self, get_args

from trackhub.backends.base import Backend
from trackhub.capture.artifacts import copy_artifact
from trackhub.capture.limits import MAX_TEXT_LENGTH, check_key, shortened, storable_text
from trackhub.capture.params import ParamCapture
from trackhub.capture.recorder import Later
from trackhub.capture.scalars import ScalarCapture
from trackhub.delivery.modes import Mode
from trackhub.delivery.target import Target
from trackhub.distributed import get_rank
from trackhub.engine.events import RemovableEventHandle
from trackhub.journal.records import MAX_STEP, Artifact, Image, Params, Record, Scalars, Text
from trackhub.loggers.attach import attach
from trackhub.loggers.handlers import OptimizerParamsHandler, OutputHandler
from trackhub.loggers.session import Session
from trackhub.support.notices import WarnOnce, warn
from trackhub.support.paths import StrPath
from trackhub.support.secrets import Masker
from trackhub.support.shutdown import Ending

_used_from_environment: set[str] = set()


class BaseLogger:
    """Records a run in a folder, and delivers it from there to each backend.

    A run folder that exists is continued. On ranks other than 0 a logger does nothing. The `log_*` methods raise
    for misuse; a value that cannot be logged costs itself and one warning. Any thread may call them.
    """

    _unpickled = False

    def __init__(
        self,
        *backends: Backend | Target,
        run_dir: StrPath | None = None,
        name: str | None = None,
        params: object = None,
        delivery: Mode = "thread",
        close_timeout: float = 30.0,
    ) -> None:
        self._session: Session | None = None
        self._warn = WarnOnce()
        self._capture = ScalarCapture(self._warn)
        self._targets = _as_targets(backends)
        self._params = ParamCapture()
        flat_params = {} if params is None else self._params.flatten(params)
        name = None if name is None else Masker().text(check_key(name))
        if get_rank() == 0:
            run_dir = run_dir or _run_dir_from_environment()
            self._session = Session(self._targets, run_dir, name, delivery, _check_timeout(close_timeout))
            self._prepare(self._session)
            self._session.start()
            self.log_params(flat_params)

    def _prepare(self, session: Session) -> None:
        """For subclasses: runs once the backends are built, before any is opened."""

    @property
    def run_dir(self) -> Path | None:
        """The run folder; None on ranks other than 0."""
        return self._session.writer.folder.path if self._session else None

    def attach(
        self, engine: Any, log_handler: Callable[..., object], event_name: Any, *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Call `log_handler(engine, logger, event_name, ...)` on an event, after the event's ordinary handlers."""
        return attach(self, engine, log_handler, event_name, args, kwargs)

    def attach_output_handler(self, engine: Any, event_name: Any, *args: Any, **kwargs: Any) -> RemovableEventHandle:
        """Attach an `OutputHandler` made of the remaining arguments."""
        return self.attach(engine, OutputHandler(*args, **kwargs), event_name)

    def attach_opt_params_handler(
        self, engine: Any, event_name: Any, *args: Any, **kwargs: Any
    ) -> RemovableEventHandle:
        """Attach an `OptimizerParamsHandler` made of the remaining arguments."""
        return self.attach(engine, OptimizerParamsHandler(*args, **kwargs), event_name)

    def log_metrics(self, metrics: Mapping[Any, Any], step: int) -> None:
        """Log numbers, tensors, short vectors and nested mappings of them. Does no I/O, and waits for no device."""
        if type(step) is not int or not -MAX_STEP <= step <= MAX_STEP:
            step = _check_step(step)
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            raise TypeError(f"metrics must be a mapping of name to value, not {type(metrics).__name__}")
        if (session := self._live()) and (item := self._capture.take(metrics, step, time.time())) is not None:
            session.recorder.put(item, 300 + 60 * (len(item.values) if isinstance(item, Scalars) else item.points + 30))

    def log_params(self, params: object) -> None:
        """Log a mapping, or any object with settings in it, under dotted keys. Secrets are masked."""
        values = self._params.flatten(params)
        if values and (session := self._live()):
            session.recorder.put(Params(time.time(), values), 200 * len(values))

    def log_text(self, key: str, text: str, step: int) -> None:
        """Log plain text. Secrets are masked."""
        step, now = _check_step(step), time.time()
        if not isinstance(text, str):
            raise TypeError(f"text must be a string, not {type(text).__name__}")
        if session := self._live():
            with self._or_warn("text", key):
                if len(text) > MAX_TEXT_LENGTH:
                    raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_TEXT_LENGTH:,}")
                key = check_key(key)
                later = Later(lambda: [Text(now, key, step, Masker().text(storable_text(text)))])
                session.recorder.put(later, 500 + len(text))

    def log_histogram(self, key: str, values: Any, step: int, *, bins: int = 64) -> None:
        """Log the distribution of a tensor, array or sequence. It is counted on its own device."""
        self._log_histograms({key: values}, step, bins)

    def _log_histograms(self, tensors: Mapping[str, Any], step: int, bins: int = 64) -> None:
        from trackhub.capture.histograms import MAX_BINS, read_later, summarize

        step, summaries = _check_step(step), {}
        if not isinstance(bins, int) or not 1 <= bins <= MAX_BINS:
            raise ValueError(f"bins must be an integer from 1 to {MAX_BINS}, not {bins!r}")
        if session := self._live():
            for key, values in tensors.items():
                with self._or_warn("histogram", key):
                    summaries[check_key(key)] = summarize(values, bins)
            with self._or_warn("histogram", ", ".join(summaries)):
                session.recorder.put(read_later(summaries, step, time.time()), 2000 + 8 * bins * len(summaries))

    def log_image(self, key: str, image: Any, step: int, *, channels: Literal["first", "last"] | None = None) -> None:
        """Log a tensor, array, PIL image or matplotlib figure. `channels` is needed only where the shape is unclear."""
        from trackhub.capture.images import snapshot_image

        step, now = _check_step(step), time.time()
        if channels not in ("first", "last", None):
            raise ValueError(f"channels must be 'first', 'last' or None, not {channels!r}")
        if not (session := self._live()):
            return

        def store() -> list[Record]:
            picture = make_picture()
            path = session.writer.add_blob("image.png", picture.save)
            session.writer.sync_blob(path)
            return [Image(now, key, step, path, picture.width, picture.height)]

        with self._or_warn("image", key):
            key, (make_picture, size) = check_key(key), snapshot_image(image, channels)
            session.recorder.put(Later(store, is_ready=lambda: False), size)

    def log_artifact(self, path: StrPath, *, name: str | None = None, step: int | None = None) -> None:
        """Log a file or folder. It is copied before this returns, so it may then be changed or deleted."""
        step = None if step is None else _check_step(step)
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"log_artifact takes a path, not a {type(path).__name__}; give that to the SDK's own run")
        if not (session := self._live()):
            return
        source = Path(os.path.abspath(path))
        if not (source.is_file() or source.is_dir()):
            raise FileNotFoundError(f"there is no file or folder to log at {source}")

        def store() -> list[Record]:
            session.writer.sync_blob(record.path)
            return [record]

        with self._or_warn("artifact", name or source.name):
            record = Artifact(time.time(), check_key(name or source.name), step, copy_artifact(source, session.writer))
            session.recorder.put(Later(store, is_ready=lambda: False), 500)

    def flush(self, timeout: float | None = None) -> bool:
        """Sync the journal and wait for delivery, except to a tracker that is failing. Says whether all arrived."""
        session = self._session
        if not (session and session.is_open):
            return True
        return session.flush(session.timeout if timeout is None else _check_timeout(timeout))

    def close(self, timeout: float | None = None, *, status: Ending | None = None) -> None:
        """End the run. Waits while delivery makes progress, and gives up after `timeout` seconds without any.

        The status is worked out unless it is given. What did not arrive is printed, with the command that sends it.
        """
        if status is not None and status not in get_args(Ending):
            raise ValueError(f"status must be 'finished', 'failed' or 'killed', not {status!r}")
        if self._session:
            self._session.close(status, None if timeout is None else _check_timeout(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model that holds a logger goes on logging to the same run."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"_session": None, "_warn": WarnOnce(), "_params": ParamCapture(), "_unpickled": True}

    def _live(self) -> Session | None:
        session = self._session
        if (not session.is_open) if session else (self._unpickled and get_rank() == 0):
            self._warn("nothing is logged: this logger is closed, or is a copy made by pickle or fork")
            return None
        return session

    @contextmanager
    def _or_warn(self, kind: str, key: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(f"the {kind} {shortened(key)} cannot be logged: {error}", (kind, shortened(key)))


def _run_dir_from_environment() -> str | None:
    run_dir = os.environ.get("TRACKHUB_RUN_DIR")
    if run_dir in _used_from_environment:
        warn(f"a second logger continues the run in TRACKHUB_RUN_DIR ({run_dir}); for a run of its own, give run_dir")
    _used_from_environment.update([run_dir] if run_dir else [])
    return run_dir


def _as_targets(backends: tuple[Backend | Target, ...]) -> list[Target]:
    targets: list[Target] = []
    for backend in backends:
        if not isinstance(backend, Backend | Target):
            raise TypeError(f"BaseLogger takes Backend objects, not {backend!r}; HubLogger picks backends by name")
        target = backend if isinstance(backend, Target) else Target.of(backend)
        target.twin = sum((other.name, other.place) == (target.name, target.place) for other in targets)
        targets.append(target)
    return targets


def _check_step(step: Any) -> int:
    try:
        whole = operator.index(step)
    except TypeError:
        raise TypeError(f"step must be an integer, not {step!r}") from None
    if abs(whole) > MAX_STEP:
        raise ValueError(f"step must fit in 64 bits, which {whole} does not")
    return whole


def _check_timeout(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not timeout >= 0:
        raise ValueError(f"a timeout must be a number of seconds, 0 or more, not {timeout!r}")
    return timeout
