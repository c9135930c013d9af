"""The datasets and loaders that options describe."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from trackhub.distributed import get_rank, get_world_size
from trackhub.experiment.factories import BoundFactory
from trackhub.experiment.imports import import_factory
from trackhub.options.checks import CheckedOptions
from trackhub.support.notices import warn
from trackhub.training.deterministic.passes import samplers_of


def make_datasets(options: CheckedOptions) -> dict[str, Any]:
    """Return a dataset for each of the modes "train" and "eval" that has a split."""
    named = {"train": options.known.dataset.train_split, "eval": options.known.dataset.eval_split}
    splits = {mode: split for mode, split in named.items() if split}
    factory = BoundFactory(import_factory(options, "dataset"), options, "dataset", offered=["split", "mode"])
    if factory.asks_for("split") or factory.asks_for("mode"):
        datasets = {mode: factory(split=split, mode=mode) for mode, split in splits.items()}
    else:
        datasets = factory()
    if not isinstance(datasets, Mapping):
        raise options.mistake("dataset.import", "the factory must take `split`, or return {'train': ..., 'eval': ...}")
    for mode, split in splits.items():
        if datasets.get(mode) is None:
            raise options.mistake(f"dataset.{mode}_split", f"the factory gave no {mode!r} dataset for {split!r}")
    return {mode: datasets[mode] for mode in splits}


def make_loader(options: CheckedOptions, mode: str, dataset: Any, device: torch.device) -> Iterable[Any]:
    """Return this rank's batches of a dataset. An iterable that is no dataset is taken to hold batches already."""
    if hasattr(dataset, "make_batch_loader") and get_world_size() == 1:  # As bootstrap's datasets have.
        dataset = dataset.make_batch_loader()
        is_stream = False
    else:
        is_stream = isinstance(dataset, IterableDataset)
    if not is_stream and not hasattr(dataset, "__getitem__"):
        return _own_loader(dataset, mode)

    wanted = options.known.dataset
    is_training = mode == "train"
    batch_size = wanted.batch_size
    if not is_training and wanted.eval_batch_size:
        batch_size = wanted.eval_batch_size
    drop_last = is_training and wanted.drop_last
    shuffle = is_training and wanted.shuffle and not is_stream
    sampler = None
    if not is_stream:
        fewest_for_a_batch = batch_size if drop_last else 1
        if len(dataset) < get_world_size() * fewest_for_a_batch:
            raise options.mistake(f"dataset.{mode}_split", f"{len(dataset)} examples do not give each rank a batch")
        sampler = _share_of_this_rank(dataset, is_training, shuffle, options.known.misc.seed)
    return DataLoader(
        dataset,
        batch_size,
        shuffle=shuffle and sampler is None,
        sampler=sampler,
        num_workers=wanted.nb_threads,
        collate_fn=getattr(dataset, "collate_fn", None),
        pin_memory=device.type == "cuda",
        drop_last=drop_last,
    )


def _own_loader(loader: Iterable[Any], mode: str) -> Iterable[Any]:
    samplers = samplers_of(loader)
    if get_world_size() > 1 and samplers and not any(hasattr(sampler, "set_epoch") for sampler in samplers):
        warn(f"the {mode} loader has no DistributedSampler, so every rank may see the same examples")
    return loader


def _share_of_this_rank(dataset: Any, is_training: bool, shuffle: bool, seed: int) -> Iterable[int] | None:
    if get_world_size() == 1:
        return None
    if is_training:
        return DistributedSampler(dataset, shuffle=shuffle, seed=seed)
    return range(get_rank(), len(dataset), get_world_size())  # DistributedSampler repeats examples to even out.
