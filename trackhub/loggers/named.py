"""One logger per tracker: one backend, plus the way to its SDK."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from trackhub.backends.base import option_names
from trackhub.backends.discovery import BACKENDS
from trackhub.capture.configs import settings_in
from trackhub.capture.limits import MAX_KEY_LENGTH
from trackhub.delivery.configured import configured_target
from trackhub.loggers.base import BaseLogger, Opening
from trackhub.loggers.hub import RunOptions
from trackhub.session.session import Session
from trackhub.support.secrets import Masker


class _Ignored:
    """Stands for the SDK where there is none, as on ranks other than 0, so that a script needs no check.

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


class NamedLogger(BaseLogger):
    """Takes the keyword arguments of `BaseLogger`; all others are the backend's options.

    An attribute that the logger lacks is looked up on the SDK's own object. Such calls are not journaled.
    """

    _opening = Opening(uses_sdk=True)
    _backend_name: ClassVar[str]
    _sdk_labels: ClassVar[tuple[str, ...]] = ()
    """The labels that the SDK has as options of its own. It still gets them as they are, and they label the run too."""

    _bypasses: ClassVar[tuple[str, ...]] = ()
    """The SDK's calls that log what the run folder could have kept. They work, with one warning."""
    _drop_in: ClassVar[str | None] = None
    """The name in `trackhub.compat` that takes those calls as they are."""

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

    @property
    def _native(self) -> Any:
        if self._session is None or self._session.ticket().prefix:
            return _Ignored()
        backend = self._targets[0].built if self._targets else None
        native = backend.native() if backend else None
        if native is not None:
            return native
        if backend:  # Tracking never stops a run, not even through the SDK's own calls.
            self._warn(f"{self._backend_name} is not open, so calls on its SDK are skipped")
        else:
            self._warn(
                f"calls on the SDK of {self._backend_name} are skipped: only an owner with delivery='thread' has it"
            )
        return _Ignored()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._from_sdk(self._native, name)

    def _from_sdk(self, owner: Any, name: str) -> Any:
        """Return an attribute of one of the SDK's objects."""
        attribute = getattr(owner, name)
        if name not in self._bypasses or isinstance(attribute, _Ignored) or hasattr(attribute, "_warns_of_bypass"):
            return attribute

        @functools.wraps(attribute)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._warn_of_bypass(name)
            return attribute(*args, **kwargs)

        call.__dict__["_warns_of_bypass"] = True
        return call

    def _warn_of_bypass(self, name: str) -> None:
        drop_in = f", or keep such calls with `from trackhub.compat import {self._drop_in}`" if self._drop_in else ""
        self._warn(
            f"{name} goes straight to {self._backend_name}: the run folder, reports and other trackers do not get what "
            f"it logs. Use the logger's log_metrics and the like{drop_in}.",
            "bypass",
        )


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
    _bypasses = tuple(
        f"add_{kind}"
        for kind in ("scalar", "scalars", "hparams", "text", "histogram", "image", "images", "figure", "audio", "video")
    )
    _drop_in = "SummaryWriter"

    @property
    def writer(self) -> Any:
        """A `SummaryWriter` on the same folder."""
        writer = self._native
        if not isinstance(writer, _Ignored) and self._bypasses[0] not in vars(writer):
            vars(writer).update({name: self._from_sdk(writer, name) for name in self._bypasses})
        return writer


class MLflowLogger(NamedLogger):
    """Logs to MLflow: `MLflowLogger(tracking_uri, experiment_name=, run_name=, run_id=, tags=, nested=)`."""

    _backend_name = "mlflow"
    _bypasses = ("log_metric", "log_param", "log_batch")
    _sdk_labels = ("tags",)

    def _is_for_sdk(self, label: str, value: object) -> bool:
        return isinstance(value, Mapping)

    def log_table(self, *args: Any, **kwargs: Any) -> Any:
        """Log a table as every logger does. A call in MLflow's form, `log_table(data, artifact_file)`, goes there."""
        is_ours = "key" in kwargs or (args and isinstance(args[0], str))
        log = super().log_table if is_ours else self._native.log_table
        return log(*args, **kwargs)


class WandBLogger(NamedLogger):
    """Logs to Weights & Biases, with the arguments of `wandb.init`."""

    _backend_name = "wandb"
    _bypasses = ("log",)
    _drop_in = "wandb"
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
        return self._native

    def finish(self, exit_code: int | None = None) -> None:
        """`close` by W&B's name: finishing the SDK's run alone would cut off what is on its way."""
        self.close(status="failed" if exit_code else None)


class ClearMLLogger(NamedLogger):
    """Logs to ClearML: `ClearMLLogger(project_name=, task_name=)`."""

    _backend_name = "clearml"
    _bypasses = ("report_scalar", "report_single_value", "report_image", "report_table")
    _sdk_labels = ("tags",)

    def get_task(self) -> Any:
        """Return the `clearml.Task` that the run is delivered to."""
        return self._native

    @property
    def clearml_logger(self) -> Any:
        """That task's `clearml.Logger`. What it reports goes to ClearML alone, and not to the run folder."""
        return self._native.get_logger()

    def __getattr__(self, name: str) -> Any:
        return self._from_sdk(self.clearml_logger, name) if name.startswith("report_") else super().__getattr__(name)


class NeptuneLogger(NamedLogger):
    """Logs to Neptune through its 1.x client: `NeptuneLogger(api_token, project)`, or `NeptuneLogger(run=run)`."""

    _backend_name = "neptune"
    _sdk_labels = ("project", "tags")

    @property
    def experiment(self) -> Any:
        """The `neptune.Run`."""
        return self._native

    def stop(self, *, seconds: float | None = None) -> None:
        """`close` by Neptune's name."""
        self.close(seconds)

    def __getitem__(self, key: str) -> Any:
        return self._native[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._native[key] = value


class VisdomLogger(NamedLogger):
    """Logs to a Visdom server: `VisdomLogger(server, port, env=)`."""

    _backend_name = "visdom"


class PolyaxonLogger(NamedLogger):
    """Logs to Polyaxon: `PolyaxonLogger(owner, project)`, or with no arguments inside a managed job."""

    _backend_name = "polyaxon"
    _bypasses = ("log_metric", "log_inputs", "log_outputs")
    _sdk_labels = ("project", "tags")

    @property
    def experiment(self) -> Any:
        """The `traceml.tracking.Run`."""
        return self._native

    def log_audio(self, *args: Any, **kwargs: Any) -> Any:
        """Log audio as every logger does. A call in Polyaxon's form, `log_audio(data, name)`, goes there."""
        log = self._native.log_audio if _is_polyaxons_form(args, kwargs) else super().log_audio
        return log(*args, **kwargs)

    def log_video(self, *args: Any, **kwargs: Any) -> Any:
        """Log video as every logger does. A call in Polyaxon's form, `log_video(data, name)`, goes there."""
        log = self._native.log_video if _is_polyaxons_form(args, kwargs) else super().log_video
        return log(*args, **kwargs)

    def end(self) -> None:
        """`close` by Polyaxon's name."""
        self.close()


def _is_polyaxons_form(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether a call gives data and a name, not a key and data. Two strings are a path and a name."""
    if kwargs.keys() & {"key", "audio", "video"}:
        return False
    return len(args) < 2 or isinstance(args[1], str | None)
