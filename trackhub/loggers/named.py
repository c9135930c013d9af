"""One logger per tracker: one backend, plus the way to its SDK."""

import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from trackhub.backends.base import option_names
from trackhub.backends.discovery import BACKENDS
from trackhub.capture.configs import settings_in
from trackhub.capture.limits import MAX_KEY_LENGTH
from trackhub.delivery.configured import configured_target
from trackhub.engine.events import accepts
from trackhub.loggers import sdk_calls
from trackhub.loggers.base import BaseLogger, Opening
from trackhub.loggers.hub import RunOptions
from trackhub.session.session import Session
from trackhub.support.secrets import Masker


class _Ignored:
    """Stands for the SDK on ranks other than 0, so that a script needs no check.

    Every call and attribute gives the same stand-in, which is empty and false.
    """

    def __getattr__(self, name: str) -> Any:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self

    __getitem__ = __setitem__ = __enter__ = __call__

    def __exit__(self, *exception: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __len__(self) -> int:
        return 0


class _NoSdkError(RuntimeError, AttributeError):
    """The SDK's object is not there. It is an `AttributeError` too, so that `hasattr` answers."""


class NamedLogger(BaseLogger):
    """Takes the keyword arguments of `BaseLogger`; all others are the backend's options.

    The SDK's common calls are recorded. Any other attribute that the logger lacks is looked up on the SDK's own object.
    """

    _opening = Opening(uses_sdk=True)
    _backend_name: ClassVar[str]
    _sdk_labels: ClassVar[tuple[str, ...]] = ()
    """The labels that the SDK has as options of its own. It still gets them as they are, and they label the run too."""
    _calls: ClassVar[object] = None
    """Has the SDK's calls that are recorded, as functions of the logger."""

    def __init__(self, *args: Any, **options: Any) -> None:
        names = option_names(BACKENDS.named(self._backend_name))
        if len(args) > len(names) or set(names[: len(args)]) & set(options):
            raise TypeError(f"{type(self).__name__} takes each of {', '.join(names)} once")
        given = dict(zip(names, args, strict=False)) | options
        run_options = {key: value for key, value in given.items() if key in RunOptions.__annotations__}
        backend_options = {key: value for key, value in given.items() if key not in run_options}
        for label in self._sdk_labels:
            if self._is_for_sdk(label, given.get(label)):
                backend_options[label] = given[label]
                run_options[label] = _as_label(label, given[label])
        super().__init__(configured_target(self._backend_name, backend_options), **run_options)

    def _is_for_sdk(self, label: str, value: object) -> bool:
        return value is not None

    def _prepare(self, session: Session) -> None:
        backend = self._targets[0].built
        if backend is not None:
            session.on_close.enter_context(backend.as_current_run())

    def _native(self) -> Any:
        invitation = self._invite()
        if invitation is None or invitation.ticket.prefix:
            return _Ignored()
        backend = self._targets[0].built if self._targets else None
        native = backend.native() if backend else None
        if native is not None:
            return native
        reason = "it is not connected" if backend else "only the run's owner has it, with delivery='thread'"
        raise _NoSdkError(f"the SDK of {self._backend_name} cannot be called, since {reason}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        record = getattr(self._calls, name, None)
        if record is None:
            return self._from_sdk(name)

        def call(*args: Any, **kwargs: Any) -> Any:
            with suppress(sdk_calls.NoRecordError):
                if accepts(record, self, *args, **kwargs):
                    return record(self, *args, **kwargs)
            return self._from_sdk(name)(*args, **kwargs)

        return call

    def _from_sdk(self, name: str) -> Any:
        return getattr(self._native(), name)


def _as_label(label: str, value: Any) -> Any:
    """Return an SDK's option as our label. What the SDK takes must not be refused here."""
    if label != "tags":
        return str(value)
    if isinstance(value, Mapping):
        return [f"{key}={item}"[:MAX_KEY_LENGTH] for key, item in Masker().value(value).items()]
    return value if isinstance(value, str) else [str(tag) for tag in value]


class TensorboardLogger(NamedLogger):
    """Logs to TensorBoard event files: `TensorboardLogger(log_dir)`."""

    _backend_name = "tensorboard"

    def _prepare(self, session: Session) -> None:
        backend: Any = self._targets[0].built
        if backend is not None:
            logger = weakref.ref(self)  # Until it has a writer, a logger that is dropped can be closed.
            backend.make_writer = lambda log_dir, **options: _writer_of(logger(), log_dir, **options)

    @property
    def writer(self) -> Any:
        """A `SummaryWriter` on the same folder."""
        try:
            return self._native()
        except _NoSdkError:
            return self._own_writer

    @functools.cached_property
    def _own_writer(self) -> Any:
        """Event files need no connection, so the writer is there in every delivery mode."""
        session = self._open_session()
        if session is None:
            return _Ignored()
        log_dir = self._targets[0].location.get("log_dir") if self._targets else None
        writer = _writer_of(self, str(log_dir or session.path / "tensorboard"))
        session.on_close.callback(writer.close)
        return writer

    def _from_sdk(self, name: str) -> Any:
        return getattr(self.writer, name)


def _writer_of(logger: object, log_dir: str, **options: Any) -> Any:
    from trackhub.compat.named import writer_of

    return writer_of(logger, log_dir, **options)


class MLflowLogger(NamedLogger):
    """Logs to MLflow: `MLflowLogger(tracking_uri, experiment_name=, run_name=, run_id=, tags=, nested=)`."""

    _backend_name = "mlflow"
    _calls = sdk_calls.MLflow
    _sdk_labels = ("tags",)

    def _is_for_sdk(self, label: str, value: object) -> bool:
        return isinstance(value, Mapping)

    def log_table(self, *args: Any, **kwargs: Any) -> Any:
        """Log a table as every logger does. A call in MLflow's form, `log_table(data, artifact_file)`, goes there."""
        is_ours = "key" in kwargs or (args and isinstance(args[0], str))
        log = super().log_table if is_ours else self._native().log_table
        return log(*args, **kwargs)


class WandBLogger(NamedLogger):
    """Logs to Weights & Biases, with the arguments of `wandb.init`."""

    _backend_name = "wandb"
    _sdk_labels = ("project", "group", "tags", "notes")

    def __init__(self, *args: Any, config: object = None, **options: Any) -> None:
        self._config = {} if config is None else settings_in(config)
        super().__init__(*args, **options)
        params = self._params.flatten(self._config)
        backend = self._targets[0].built
        sdk_run = backend.native() if backend else None
        if sdk_run is not None and sdk_run.sweep_id:  # The trial's values have replaced the script's defaults.
            params |= self._params.flatten(dict(sdk_run.config))
        self.log_params(params)

    def _prepare(self, session: Session) -> None:
        from trackhub.backends.wandb import WandBBackend
        from trackhub.backends.wandb.config import nested

        super()._prepare(session)
        backend = self._targets[0].built
        if isinstance(backend, WandBBackend) and self._config:
            backend.start_with_config(nested(self._params.flatten(self._config), set(self._config)))

    @property
    def run(self) -> Any:
        """The `wandb.Run`."""
        return self._native()

    @functools.cached_property
    def _drop_in(self) -> Any:
        from trackhub.compat.named import run_of

        return run_of(self)

    def _from_sdk(self, name: str) -> Any:
        return getattr(self._drop_in if name in ("log", "define_metric") else self._native(), name)

    def finish(self, exit_code: int | None = None) -> None:
        """`close` by W&B's name: finishing the SDK's run alone would cut off what is on its way."""
        self.close(status="failed" if exit_code else None)


class ClearMLLogger(NamedLogger):
    """Logs to ClearML: `ClearMLLogger(project_name=, task_name=)`."""

    _backend_name = "clearml"
    _calls = sdk_calls.ClearML
    _sdk_labels = ("tags",)

    def get_task(self) -> Any:
        """Return the `clearml.Task` that the run is delivered to."""
        return self._native()

    @property
    def clearml_logger(self) -> Any:
        """That task's `clearml.Logger`. What it reports goes to ClearML alone, and not to the run folder."""
        return self._native().get_logger()

    def _from_sdk(self, name: str) -> Any:
        return getattr(self.clearml_logger if name.startswith("report_") else self._native(), name)


class NeptuneLogger(NamedLogger):
    """Logs to Neptune through its 1.x client: `NeptuneLogger(api_token, project)`, or `NeptuneLogger(run=run)`."""

    _backend_name = "neptune"
    _sdk_labels = ("project", "tags")

    @property
    def experiment(self) -> Any:
        """The `neptune.Run`."""
        return self._native()

    def stop(self, *, seconds: float | None = None) -> None:
        """`close` by Neptune's name."""
        self.close(seconds)

    def __getitem__(self, key: str) -> Any:
        return self._native()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._native()[key] = value


class VisdomLogger(NamedLogger):
    """Logs to a Visdom server: `VisdomLogger(server, port, env=)`."""

    _backend_name = "visdom"


class PolyaxonLogger(NamedLogger):
    """Logs to Polyaxon: `PolyaxonLogger(owner, project)`, or with no arguments inside a managed job."""

    _backend_name = "polyaxon"
    _calls = sdk_calls.Polyaxon
    _sdk_labels = ("project", "tags")

    @property
    def experiment(self) -> Any:
        """The `traceml.tracking.Run`."""
        return self._native()

    def log_audio(self, *args: Any, **kwargs: Any) -> Any:
        """Log audio as every logger does. A call in Polyaxon's form, `log_audio(data, name)`, goes there."""
        log = self._native().log_audio if _is_polyaxons_form(args, kwargs) else super().log_audio
        return log(*args, **kwargs)

    def log_video(self, *args: Any, **kwargs: Any) -> Any:
        """Log video as every logger does. A call in Polyaxon's form, `log_video(data, name)`, goes there."""
        log = self._native().log_video if _is_polyaxons_form(args, kwargs) else super().log_video
        return log(*args, **kwargs)

    def end(self) -> None:
        """`close` by Polyaxon's name."""
        self.close()


def _is_polyaxons_form(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether a call gives data and a name, not a key and data. Two strings are a path and a name."""
    if kwargs.keys() & {"key", "audio", "video"}:
        return False
    return len(args) < 2 or isinstance(args[1], str | None)
