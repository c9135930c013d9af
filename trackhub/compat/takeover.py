"""Leading the calls that libraries make on the real `wandb` and `SummaryWriter` to the drop-ins.

The real modules stay in place, so all else in them works, and they behave as ever while no drop-in wants their calls.
A drop-in is imported only when it is first called.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

hook: Any = importlib.import_module("trackhub.compat.startup.sitecustomize")

TAKEN_NAMES = (
    *("init", "finish", "teardown", "login", "_attach", "run", "config", "summary", "Artifact"),
    *("log", "define_metric", "save", "log_artifact", "log_model", "watch", "unwatch", "alert"),
    *("use_artifact", "use_model", "link_model", "mark_preempting"),
)
_DROP_IN = "trackhub.compat.wandb"
_INSIDERS = ("wandb.", "trackhub.")
_WANDBS_OWN_USERS = ("wandb.integration", "wandb.agents", "wandb.sklearn", "wandb.sdk.integration_utils")


def install() -> None:
    """Send `wandb` and the `SummaryWriter` of torch and tensorboardX to the drop-ins, here and in child processes.

    They may be imported before or after. A W&B run or a writer that is open already stays what it is.
    """
    if getattr(sys.modules.get("wandb"), "run", None) is not None and current_run() is None:
        from trackhub.support.notices import warn

        warn("a run of the real wandb package is open, and gets every call until you finish it")
    hook.is_installed = True
    os.environ.update(hook.variables_for_children(os.environ))
    take_all()


def take_all() -> None:
    """Take over the modules that are imported, and the others when they are."""
    hook.watch_imports()
    for module in filter(None, map(sys.modules.get, hook.MODULES)):
        take(module)


def take(module: ModuleType) -> None:
    """Take over one of the hook's modules."""
    is_real = getattr(module.__spec__, "origin", None) is not None
    if module.__name__ not in hook.MODULES or not is_real or "_is_taken" in vars(module):
        return
    vars(module)["_is_taken"] = True
    if module.__name__ != "wandb":
        _take_writer(module.SummaryWriter)
    elif "Image" in vars(module):  # A script's own wandb.py is another thing.
        module.__class__ = _TakenWandB
        _mend_input(module.Image, "data_or_path", "visible_picture")
        _mend_input(module.Histogram, "sequence", "finite_numbers")


def stand_in_for(name: str) -> ModuleSpec | None:
    """Return what is imported in place of a module that is not installed."""
    spec: ModuleSpec | None = importlib.import_module(f"{_DROP_IN}.stand_in").StandIn.find_spec(name)
    return spec


def current_run() -> Any:
    """Return the W&B drop-in's current run, or None."""
    return getattr(sys.modules.get(f"{_DROP_IN}.runs"), "current", None)


def _is_diverted(module: ModuleType) -> bool:
    """Whether the caller's caller is to get the drop-in. The SDK, and the backend that calls it, need the real one."""
    if current_run() is None and not (hook.is_installed and vars(module)["run"] is None):
        return False
    user = sys._getframe(2).f_globals.get("__name__", "")
    return not user.startswith(_INSIDERS) or user.startswith(_WANDBS_OWN_USERS)


class _TakenName:
    """A name of the real package. The SDK's own value stays in the module's namespace."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: ModuleType, kind: type) -> Any:
        if _is_diverted(module):
            return getattr(sys.modules.get(_DROP_IN) or importlib.import_module(_DROP_IN), self._name)
        if self._name not in vars(module):
            raise AttributeError(self._name)
        return vars(module)[self._name]

    def __set__(self, module: ModuleType, value: Any) -> None:
        if _is_diverted(module):
            setattr(importlib.import_module(_DROP_IN), self._name, value)
        else:
            vars(module)[self._name] = value


class Module(ModuleType):
    """A base for a module's own class. cloudpickle and dill know by themselves only how to pickle a plain one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


_TakenWandB: Any = type("module", (Module,), {name: _TakenName(name) for name in TAKEN_NAMES})


def _mend_input(kind: Any, parameter: str, function: str) -> None:
    """Have a real class's data prepared as the drop-in's is, so that it gives no black picture and no error."""
    initialize: Callable[..., None] = kind.__init__

    @functools.wraps(initialize)
    def mended(self: Any, *args: Any, **kwargs: Any) -> None:
        if hook.is_installed or current_run() is not None:
            mend = getattr(importlib.import_module(f"{_DROP_IN}.inputs"), function)
            if args:
                args = (mend(args[0]), *args[1:])
            elif parameter in kwargs:
                kwargs[parameter] = mend(kwargs[parameter])
        initialize(self, *args, **kwargs)

    kind.__init__ = mended


def _take_writer(kind: Any) -> None:
    """Have each new writer become a drop-in. Changing the class itself reaches subclasses, and earlier imports."""
    initialize: Callable[..., None] = kind.__init__

    @functools.wraps(initialize)
    def taken(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        run = current_run()
        is_wanted = hook.is_installed or (run is not None and run._start.syncs_tensorboard)
        # A writer makes another for each `add_hparams`.
        is_users = not sys._getframe(1).f_globals.get("__name__", "").startswith(("trackhub.", kind.__module__))
        if is_wanted and is_users:
            is_torchs = kind.__module__.startswith("torch.")
            drop_in = importlib.import_module(f"trackhub.compat.{'summary_writer' if is_torchs else 'tensorboardx'}")
            drop_in.SummaryWriter._adopt(self, args[2] if len(args) > 2 else kwargs.get("purge_step"))

    kind.__init__ = taken
