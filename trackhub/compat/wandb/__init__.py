"""The drop-in for the `wandb` package: `from trackhub.compat import wandb`.

The run goes to the backends of the settings. With none there, it goes to W&B if that package is installed.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trackhub.compat.wandb import charts, errors, runs, util
from trackhub.compat.wandb.artifacts import Artifact
from trackhub.compat.wandb.data_types import Audio, Histogram, Image, Table, Video
from trackhub.compat.wandb.mappings import Config, Summary
from trackhub.compat.wandb.real import real_package, unsupported
from trackhub.compat.wandb.runs import AlertLevel, Run
from trackhub.compat.wandb.starting import Settings, init
from trackhub.support.paths import StrPath

__all__ = [
    "AlertLevel",
    "Artifact",
    "Audio",
    "Histogram",
    "Image",
    "Run",
    "Settings",
    "Table",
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


def _current_run(wanted: str) -> Run:
    if runs.current is None:
        raise errors.UsageError(f"wandb.{wanted} needs a run: call wandb.init() first")
    return runs.current


def log(data: Mapping[str, Any], step: int | None = None, commit: bool | None = None) -> None:
    """Log a row of numbers, texts and media to the current run. See `Run.log`."""
    _current_run("log").log(data, step, commit)


def define_metric(
    name: str,
    step_metric: Any = None,
    step_sync: bool | None = None,
    hidden: bool | None = None,
    summary: str | None = None,
    goal: str | None = None,
    overwrite: bool | None = None,
) -> str:
    """Choose the axis and the summary of some keys of the current run. See `Run.define_metric`."""
    return _current_run("define_metric").define_metric(name, step_metric, step_sync, hidden, summary, goal, overwrite)


def save(glob_str: StrPath, base_path: StrPath | None = None, policy: str = "live", glob: bool = True) -> list[str]:
    """Log the files that match a pattern to the current run. See `Run.save`."""
    return _current_run("save").save(glob_str, base_path, policy, glob)


def log_artifact(
    artifact_or_path: Artifact | StrPath,
    name: str | None = None,
    type: str | None = None,
    aliases: Sequence[str] | None = None,
    tags: Sequence[str] | None = None,
) -> Any:
    """Log a file, a folder or an `Artifact` to the current run. See `Run.log_artifact`."""
    return _current_run("log_artifact").log_artifact(artifact_or_path, name, type, aliases, tags)


def log_model(path: StrPath, name: str | None = None, aliases: Sequence[str] | None = None) -> None:
    """Log a model's file or folder to the current run."""
    _current_run("log_model").log_model(path, name, aliases)


def watch(
    models: Any,
    criterion: Any = None,
    log: str | None = "gradients",
    log_freq: int = 1000,
    idx: int | None = None,
    log_graph: bool = False,
) -> None:
    """Log histograms of a model's gradients or parameters to the current run. See `Run.watch`."""
    _current_run("watch").watch(models, criterion, log, log_freq, idx, log_graph)


def unwatch(models: Any = None) -> None:
    """Stop watching these models, or all."""
    _current_run("unwatch").unwatch(models)


def alert(title: str, text: str, level: Any = None, wait_duration: Any = None) -> None:
    """Log an alert to the current run. See `Run.alert`."""
    _current_run("alert").alert(title, text, level, wait_duration)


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
    if name in errors.NAMES:
        return getattr(errors, name)
    package = real_package() if name == "__version__" or not name.startswith("_") else None
    if package is not None:
        return getattr(package, name)
    if name in charts.NAMES:
        return charts.Maker(name)
    if name == "require":  # It only switches on features of the real package.
        return lambda *_, **__: None
    raise AttributeError(unsupported(f"wandb.{name}"))
