"""The model, optimizer and scheduler that options describe."""

import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trackhub.experiment.factories import BoundFactory, built_in
from trackhub.experiment.imports import Factory, import_factory
from trackhub.experiment.model import MODES, LossCriterion, Model, TopK
from trackhub.options.checks import CheckedOptions
from trackhub.options.conversion import NotUnderstood, convert, to_numbers
from trackhub.options.criteria import SCHEDULING, criteria_at
from trackhub.support.suggestions import hint

SCHEDULER = "optimizer.lr_scheduler"
_INPUT_KEY_BY_MODEL_NAME = {"default": None, "simple": "data"}
_TENSOR_ARGUMENTS_OF_LOSSES = ("weight", "pos_weight")

Made = TypeVar("Made")


def make_model(options: CheckedOptions, datasets: Mapping[str, Any]) -> nn.Module:
    """Return the user's whole model, or a `Model` of the network, criterion and metric."""
    if options.get("model.import"):
        return _expect(options, "model", nn.Module, _call_own(options, "model", datasets=datasets))
    options.require("model.network.import")
    name = options.known.model.name or "default"
    if name not in _INPUT_KEY_BY_MODEL_NAME:
        raise options.mistake("model.name", f"it cannot be {name!r}{hint(name, _INPUT_KEY_BY_MODEL_NAME)}")
    if "train" in datasets and not options.get("model.criterion"):
        raise options.mistake("model.criterion", "training needs it, and it has no value")
    network = _expect(options, "model.network", nn.Module, _call_own(options, "model.network", datasets=datasets))
    # Both modes always, so that a checkpoint of a training run loads into an evaluation.
    criterions = {mode: _make_criterion(options, mode=mode, datasets=datasets) for mode in MODES}
    metrics = {mode: _make_metric(options, mode=mode, datasets=datasets) for mode in MODES}
    return Model(network, criterions, metrics, input_key=_INPUT_KEY_BY_MODEL_NAME[name])


def make_optimizer(options: CheckedOptions, model: nn.Module) -> torch.optim.Optimizer:
    """Return the optimizer of the model's trainable parameters."""
    params = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if options.get("optimizer.import"):
        optimizer = _call_own(options, "optimizer", model=model, params=params)
    else:
        factory = built_in(options, "optimizer", _subclasses(torch.optim, torch.optim.Optimizer))
        optimizer = _call_built_in(factory, options, "optimizer", params=params)
    return _expect(options, "optimizer", torch.optim.Optimizer, optimizer)


def make_scheduler(options: CheckedOptions, optimizer: torch.optim.Optimizer) -> Any:
    """Return the learning rate's scheduler, or None if there is none."""
    if not options.get(SCHEDULER):
        return None
    if options.get(f"{SCHEDULER}.import"):
        scheduler = _call_own(options, SCHEDULER, optimizer=optimizer)
    else:
        factory = built_in(options, SCHEDULER, _subclasses(torch.optim.lr_scheduler, LRScheduler), suffix="lr")
        scheduler = _call_built_in(factory, options, SCHEDULER, optimizer=optimizer)
    if isinstance(scheduler, ReduceLROnPlateau):
        _follow_criterion(options, scheduler)
    elif options.get(SCHEDULING):
        raise options.mistake(SCHEDULING, "only ReduceLROnPlateau follows a criterion")
    return scheduler


def _follow_criterion(options: CheckedOptions, scheduler: ReduceLROnPlateau) -> None:
    for key in (SCHEDULING, "dataset.eval_split"):
        options.require(key, "ReduceLROnPlateau needs it")
    scheduler.mode = criteria_at(options, SCHEDULING)[0].mode
    scheduler.mode_worse = torch.inf if scheduler.mode == "min" else -torch.inf
    scheduler.best = scheduler.mode_worse


def _make_criterion(options: CheckedOptions, **offers: Any) -> Any:
    section = "model.criterion"
    given = options.get(section)
    if not given:
        return None
    if given.get("import"):
        return _call_own(options, section, **offers)
    factory = built_in(options, section, _subclasses(nn, _Loss), suffix="loss")
    tensors = {
        name: _tensor_at(options, f"{section}.{name}")
        for name in _TENSOR_ARGUMENTS_OF_LOSSES
        if given.get(name) is not None
    }
    loss = _call_built_in(factory, options, section, taken=("prediction", "target"), **tensors)
    return LossCriterion(loss, given.get("prediction"), given.get("target"))


def _tensor_at(options: CheckedOptions, key: str) -> Tensor:
    given = options.get(key)
    try:
        numbers = to_numbers(given) if isinstance(given, str | list) else convert(given, float)
        return torch.tensor(numbers, dtype=torch.float32)
    except (NotUnderstood, TypeError, ValueError):
        raise options.mistake(key, f"expected a number or a list of them, such as [1, 2], not {given!r}") from None


def _make_metric(options: CheckedOptions, **offers: Any) -> Any:
    section = "model.metric"
    if not options.get(section):
        return None
    if options.get(f"{section}.import"):
        return _call_own(options, section, **offers)
    return _call_built_in(built_in(options, section, {"accuracy": TopK}), options, section)


def _call_own(options: CheckedOptions, section: str, **offers: Any) -> Any:
    """Call the factory that a section imports. Its errors are the user's own, and keep their traceback."""
    return BoundFactory(import_factory(options, section), options, section, offers)(**offers)


def _call_built_in(
    factory: Factory, options: CheckedOptions, section: str, taken: tuple[str, ...] = (), **offers: Any
) -> Any:
    """Call a built-in. No code of the user's runs in it, so what it refuses is a mistake in the options."""
    accepted = [name for name in offers if name in inspect.signature(factory).parameters]
    bound = BoundFactory(factory, options, section, offered=accepted, taken=[*taken, *accepted])
    try:
        return bound(**offers)
    except (ValueError, TypeError, RuntimeError, LookupError) as error:
        raise options.mistake(section, f"{factory.__name__} refuses these options: {error}") from None


def _expect(options: CheckedOptions, section: str, wanted: type[Made], made: object) -> Made:
    if not isinstance(made, wanted):
        problem = f"it must return a torch {wanted.__name__}, not {type(made).__name__}"
        raise options.mistake(f"{section}.import", problem)
    return made


def _subclasses(module: ModuleType, base: type) -> dict[str, Factory]:
    """Return the public classes of a module that derive from `base`, by name."""
    classes = {name: item for name, item in vars(module).items() if isinstance(item, type) and name[0] != "_"}
    return {name: item for name, item in classes.items() if issubclass(item, base) and item is not base}
