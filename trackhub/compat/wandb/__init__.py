"""The drop-in for the `wandb` package: `from trackhub.compat import wandb`.

The run goes to the backends of the settings. With none there, it goes to W&B if that package is installed.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trackhub.compat.wandb import runs, util
from trackhub.compat.wandb.artifacts import Artifact
from trackhub.compat.wandb.data_types import Audio, Histogram, Image, Table, Video
from trackhub.compat.wandb.errors import CommError, Error, UsageError, unsupported
from trackhub.compat.wandb.mappings import Config, Summary
from trackhub.compat.wandb.runs import AlertLevel, Run
from trackhub.compat.wandb.sdk import real_package
from trackhub.compat.wandb.starting import Settings, init

__all__ = [
    "AlertLevel",
    "Artifact",
    "Audio",
    "CommError",
    "Error",
    "Histogram",
    "Image",
    "Run",
    "Settings",
    "Table",
    "UsageError",
    "Video",
    "alert",
    "define_metric",
    "finish",
    "init",
    "log",
    "log_artifact",
    "log_model",
    "login",
    "save",
    "unwatch",
    "util",
    "watch",
]

if TYPE_CHECKING:
    run: Run | None
    config: Config
    summary: Summary


def _on_current_run(name: str) -> Callable[..., Any]:
    """Return a function that calls this method of the current run."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(_current_run(name), name)(*args, **kwargs)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"Call `Run.{name}` on the current run."
    return call


def _current_run(wanted: str) -> Run:
    if runs.current is None:
        raise Error(f"wandb.{wanted} needs a run: call wandb.init() first")
    return runs.current


log = _on_current_run("log")
define_metric = _on_current_run("define_metric")
save = _on_current_run("save")
log_artifact = _on_current_run("log_artifact")
log_model = _on_current_run("log_model")
watch = _on_current_run("watch")
unwatch = _on_current_run("unwatch")
alert = _on_current_run("alert")


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    """End the current run, if there is one."""
    if runs.current is not None:
        runs.current.finish(exit_code)


def login(*args: Any, **kwargs: Any) -> bool:
    """Log in to W&B, if runs go there. Otherwise there is nothing to do."""
    package = real_package()
    return package is None or bool(package.login(*args, **kwargs))


def __getattr__(name: str) -> Any:
    """Give the current run's parts. Any other name is the real package's, if runs go to W&B."""
    if name == "run":
        return runs.current
    if name in ("config", "summary"):
        return getattr(_current_run(name), name)
    package = real_package() if name == "__version__" or not name.startswith("_") else None
    if package is not None:
        return getattr(package, name)
    if name == "require":  # It only switches on features of the real package.
        return lambda *_, **__: None
    raise AttributeError(unsupported(f"wandb.{name}"))
