"""The loaders, model, optimizer and scheduler that options describe."""

import inspect
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.loss import _Loss
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from trackhub.distributed import get_rank, get_world_size
from trackhub.experiment.checks import criteria_at, require
from trackhub.experiment.factories import Factory, bound, built_in, imported
from trackhub.experiment.mistakes import hint
from trackhub.experiment.model import MODES, Loss, Model, TopK
from trackhub.experiment.options import Options
from trackhub.support.notices import warn
from trackhub.training.deterministic.replay import samplers_of

SCHEDULER = "optimizer.lr_scheduler"
Made = TypeVar("Made")


def make_datasets(options: Options) -> dict[str, Any]:
    """A dataset for each mode that has a split."""
    splits = {mode: split for mode in MODES if (split := options.get(f"dataset.{mode}_split"))}
    factory = imported(options, "dataset")
    make = bound(factory, options, "dataset", ["split", "mode"])
    if {"split", "mode"} & set(inspect.signature(factory).parameters):
        datasets = {mode: make(split=split, mode=mode) for mode, split in splits.items()}
    elif not isinstance(datasets := make(), Mapping):
        raise options._mistake("dataset.import", "the factory must take `split`, or return {'train': ..., 'eval': ...}")
    for mode, split in splits.items():
        if datasets.get(mode) is None:
            raise options._mistake(f"dataset.{mode}_split", f"the factory gave no {mode!r} dataset for {split!r}")
    return {mode: datasets[mode] for mode in splits}


def make_loader(options: Options, mode: str, dataset: Any, device: torch.device) -> Iterable[Any]:
    settings, ranks, training = options.dataset, get_world_size(), mode == "train"
    is_stream = isinstance(dataset, IterableDataset)
    if hasattr(dataset, "make_batch_loader") and ranks == 1:
        dataset = dataset.make_batch_loader()
        is_stream = False
    if not (is_stream or hasattr(dataset, "__getitem__")):
        samplers = samplers_of(dataset)
        if ranks > 1 and samplers and not any(hasattr(sampler, "set_epoch") for sampler in samplers):
            warn(f"the {mode} loader has no DistributedSampler, so every rank may see the same examples")
        return dataset  # type: ignore[no-any-return]
    size = settings.batch_size if training else settings.get("eval_batch_size") or settings.batch_size
    shuffle, drop_last = training and settings.shuffle and not is_stream, training and settings.drop_last
    sampler: Any = None
    if not is_stream and len(dataset) < ranks * (size if drop_last else 1):
        raise options._mistake(f"dataset.{mode}_split", f"{len(dataset)} examples do not give each rank a batch")
    if ranks > 1 and training and not is_stream:
        sampler = DistributedSampler(dataset, shuffle=shuffle, seed=options.misc.seed)
    elif ranks > 1 and not is_stream:  # DistributedSampler would repeat examples to even out the ranks.
        sampler = range(get_rank(), len(dataset), ranks)
    return DataLoader(
        dataset,
        size,
        shuffle and sampler is None,
        sampler,
        num_workers=settings.nb_threads,
        collate_fn=getattr(dataset, "collate_fn", None),
        pin_memory=device.type == "cuda",
        drop_last=drop_last,
    )


def make_model(options: Options, datasets: Mapping[str, Any]) -> nn.Module:
    if options.get("model.import"):
        return _expect(options, "model", nn.Module, _own(options, "model", datasets=datasets))
    require(options, "model.network.import")
    if (name := options.get("model.name") or "default") not in ("default", "simple"):
        raise options._mistake("model.name", f"it cannot be {name!r}{hint(name, ['default', 'simple'])}")
    if "train" in datasets and not options.get("model.criterion"):
        raise options._mistake("model.criterion", "training needs it, and it has no value")
    network = _expect(options, "model.network", nn.Module, _own(options, "model.network", datasets=datasets))
    # Both modes always, so that a checkpoint of a training run loads into an evaluation.
    criterions = {mode: _criterion(options, mode=mode, datasets=datasets) for mode in MODES}
    metrics = {mode: _metric(options, mode=mode, datasets=datasets) for mode in MODES}
    return Model(network, criterions, metrics, input_key="data" if name == "simple" else None)


def make_optimizer(options: Options, model: nn.Module) -> torch.optim.Optimizer:
    params = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if options.get("optimizer.import"):
        optimizer = _own(options, "optimizer", model=model, params=params)
    else:
        kind = built_in(options, "optimizer", _subclasses(torch.optim, torch.optim.Optimizer))
        optimizer = _build(kind, options, "optimizer", params=params)
    return _expect(options, "optimizer", torch.optim.Optimizer, optimizer)


def make_scheduler(options: Options, optimizer: torch.optim.Optimizer) -> Any:
    if not options.get(SCHEDULER):
        return None
    if options.get(f"{SCHEDULER}.import"):
        scheduler = _own(options, SCHEDULER, optimizer=optimizer)
    else:
        kind = built_in(options, SCHEDULER, _subclasses(torch.optim.lr_scheduler, LRScheduler), "lr")
        scheduler = _build(kind, options, SCHEDULER, optimizer=optimizer)
    if isinstance(scheduler, ReduceLROnPlateau):
        for key in (f"{SCHEDULER}.criterion", "dataset.eval_split"):
            require(options, key, "ReduceLROnPlateau needs it")
        scheduler.mode = criteria_at(options, f"{SCHEDULER}.criterion")[0].mode
        scheduler.best = scheduler.mode_worse = torch.inf if scheduler.mode == "min" else -torch.inf
    elif options.get(f"{SCHEDULER}.criterion"):
        raise options._mistake(f"{SCHEDULER}.criterion", "only ReduceLROnPlateau follows a criterion")
    return scheduler


def _criterion(options: Options, **offers: Any) -> Any:
    section = "model.criterion"
    if not options.get(section):
        return None
    if options.get(f"{section}.import"):
        return _own(options, section, **offers)
    kind = built_in(options, section, _subclasses(nn, _Loss), "loss")
    vectors = {
        name: torch.tensor(value, dtype=torch.float32)
        for name in ("weight", "pos_weight")
        if isinstance(value := options.get(f"{section}.{name}"), list | float | int)
    }
    loss = _build(kind, options, section, ("prediction", "target"), **vectors)
    return Loss(loss, options.get(f"{section}.prediction"), options.get(f"{section}.target"))


def _metric(options: Options, **offers: Any) -> Any:
    section = "model.metric"
    if not options.get(section):
        return None
    if options.get(f"{section}.import"):
        return _own(options, section, **offers)
    return _build(built_in(options, section, {"accuracy": TopK}), options, section)


def _own(options: Options, section: str, **offers: Any) -> Any:
    return bound(imported(options, section), options, section, offers)(**offers)


def _build(kind: Factory, options: Options, section: str, taken: tuple[str, ...] = (), **offers: Any) -> Any:
    """No code of the user's runs in a built-in, so what it refuses is a mistake in the options."""
    accepted = [name for name in offers if name in inspect.signature(kind).parameters]
    make = bound(kind, options, section, accepted, [*taken, *accepted])
    try:
        return make(**offers)
    except (ValueError, TypeError, RuntimeError, LookupError) as error:
        raise options._mistake(section, f"{kind.__name__} refuses these options: {error}") from None


def _expect(options: Options, section: str, kind: type[Made], made: object) -> Made:
    if not isinstance(made, kind):
        raise options._mistake(
            f"{section}.import", f"it must return a torch {kind.__name__}, not {type(made).__name__}"
        )
    return made


def _subclasses(module: ModuleType, base: type) -> dict[str, Factory]:
    classes = {name: item for name, item in vars(module).items() if isinstance(item, type) and name[0] != "_"}
    return {name: item for name, item in classes.items() if issubclass(item, base) and item is not base}
