"""The drop-in for the `wandb` package: `from trackhub.compat import wandb`.

The run goes to the backends of the settings. With none there, it goes to W&B if that package is installed. `log`,
`define_metric`, `save`, `log_artifact`, `log_model`, `watch`, `unwatch` and `alert` are those of the current `Run`.
"""

import inspect
import sys
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from trackhub.compat.takeover import Module
from trackhub.compat.wandb import charts, errors, runs, starting, util
from trackhub.compat.wandb.artifacts import Artifact
from trackhub.compat.wandb.data_types import Audio, Histogram, Image, Table, Video
from trackhub.compat.wandb.mappings import Config, Summary
from trackhub.compat.wandb.real import is_installed, real_package, unsupported
from trackhub.compat.wandb.runs import AlertLevel, Run
from trackhub.compat.wandb.settings import Settings
from trackhub.compat.wandb.starting import init
from trackhub.support.notices import tell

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

FOLLOWED_VERSION = "0.32.0"
"""That of the real package whose interface this has."""
_OTHER_METHODS = ("use_artifact", "use_model", "link_model", "mark_preempting")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _current_run(wanted: str) -> Run:
    if runs.current is None:
        raise errors.UsageError(f"wandb.{wanted} needs a run: call wandb.init() first")
    return runs.current


def _of_current_run(method: Callable[Concatenate[Run, _Arguments], _Result]) -> Callable[_Arguments, _Result]:
    """Return a method of `Run` as a function of this module."""

    def function(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return method(_current_run(method.__name__), *args, **kwargs)

    function.__name__ = function.__qualname__ = method.__name__
    function.__doc__ = method.__doc__
    vars(function)["__signature__"] = inspect.signature(MethodType(method, Run))  # Without `self`.
    return function


log = _of_current_run(Run.log)
define_metric = _of_current_run(Run.define_metric)
save = _of_current_run(Run.save)
log_artifact = _of_current_run(Run.log_artifact)
log_model = _of_current_run(Run.log_model)
watch = _of_current_run(Run.watch)
unwatch = _of_current_run(Run.unwatch)
alert = _of_current_run(Run.alert)


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    """End the current run, if there is one."""
    if runs.current is not None:
        runs.current.finish(exit_code)


def login(*args: Any, **kwargs: Any) -> bool:
    """Log in to W&B, if runs go there. Otherwise there is nothing to do."""
    package = real_package()
    return package is None or bool(package.login(*args, **kwargs))


def teardown(exit_code: int | None = None) -> None:
    """End the current run, and the real package's helper process if there is one."""
    finish(exit_code)
    if is_installed() and "wandb" in sys.modules:
        sys.modules["wandb"].teardown(exit_code)


def _attach(attach_id: Run) -> Run:
    return attach_id


class _NoRun:
    """Stands for `config` or `summary` while there is no run."""

    def __init__(self, name: str) -> None:
        vars(self)["_name"] = name

    def _refuse(self, *_: object) -> Any:
        raise errors.UsageError(f"wandb.{self._name} needs a run: call wandb.init() first")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse()

    __getitem__ = __setitem__ = __setattr__ = __iter__ = _refuse


class _Module(Module):
    """Notices `wandb.config = ...`."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "config" and runs.current is not None:
            runs.current.config._follow(value)
        elif name == "config":
            starting.early_config[:] = [value]


sys.modules[__name__].__class__ = _Module


def __getattr__(name: str) -> Any:
    """Give the current run's parts. Any other name is the real package's, if runs go to W&B."""
    if name == "run":
        return runs.current
    if name in ("config", "summary"):
        return _NoRun(name) if runs.current is None else getattr(runs.current, name)
    if name in _OTHER_METHODS:
        return lambda *args, **kwargs: getattr(_current_run(name), name)(*args, **kwargs)
    if name in errors.NAMES:
        return getattr(errors, name)
    package = real_package() if name == "__version__" or not name.startswith("_") else None
    if package is not None:
        return getattr(package, name)
    if name in charts.NAMES:
        return charts.Maker(name)
    if name in ("require", "setup"):  # They only prepare the real package.
        return lambda *_, **__: None
    if name in ("termlog", "termwarn", "termerror"):
        return lambda string="", *_, **__: tell(string)
    if name in (facts := {"__version__": FOLLOWED_VERSION, "api": SimpleNamespace(api_key=None)}):
        return facts[name]
    raise AttributeError(unsupported(f"wandb.{name}"))
