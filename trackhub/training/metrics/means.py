"""Metrics that are a sum divided by a count."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trackhub.device import widest_float
from trackhub.distributed import all_reduce, gather_objects, group_size
from trackhub.engine.engine import Engine
from trackhub.support.arguments import refuse_text
from trackhub.training.metrics.base import Metric, NotComputableError, on_host, unchanged

PADDING_TARGET = -100
"""The target that torch's losses leave out."""


class Mean(Metric):
    """Keeps the sums on the device of the batches; only `compute` waits for it. Every rank must call `compute`."""

    _state_dict_all_req_keys = ("_sum", "_num_examples")

    def reset(self) -> None:
        """Forget every batch."""
        self._sum: Any = 0.0
        self._num_examples: Any = 0

    def compute(self) -> Any:
        """Return the mean over the examples of all ranks since `reset`. With none, raise `NotComputableError`."""
        total = _as_cpu_tensor(self._sum)
        count = _as_cpu_tensor(self._num_examples)
        if group_size() > 1:
            total = self._sum_ranks(total.double())
            count = all_reduce(count.double())
        if count == 0:
            raise NotComputableError(f"{type(self).__name__} has seen no example since it was reset")
        mean = total / count
        return mean if mean.ndim else mean.item()

    def _compute_in_step(self) -> Any:
        if not isinstance(self._sum, Tensor) or self._sum.is_cpu:
            return self.compute()
        return all_reduce(self._sum) / all_reduce(self._sum.new_zeros(()) + self._num_examples)

    def _sum_ranks(self, total: Tensor) -> Tensor:
        return all_reduce(total)

    def _load_own_state(self, state: Mapping[str, Any]) -> None:
        super()._load_own_state(tree_map_only(Tensor, on_host, state))

    def _add(self, total: float | Tensor, count: int | Tensor) -> None:
        if isinstance(total, Tensor):
            total = total.detach().to(widest_float(total.device))
            if isinstance(self._sum, Tensor) and self._sum.is_cpu:  # A loaded vector starts on the host.
                self._sum = self._sum.to(total)
        self._sum = self._sum + total
        self._num_examples = self._num_examples + count


class Average(Mean):
    """The mean of numbers or vectors. A tensor of two or more dimensions is a batch of them."""

    required_output_keys = None

    def update(self, output: float | Tensor) -> None:
        """Take in a number, a vector, or a batch of vectors."""
        if isinstance(output, Tensor) and output.ndim > 1:
            self._add(output.sum(0, dtype=widest_float(output.device)), len(output))
        elif isinstance(output, Tensor):
            self._add(output, 1)
        elif isinstance(output, Real):
            self._add(float(output), 1)
        else:
            raise TypeError(f"Average takes a number or a tensor, not {type(output).__name__}; use output_transform")

    def _sum_ranks(self, total: Tensor) -> Tensor:
        # A rank that saw no batch holds a plain zero, where the others may hold vectors.
        shapes = gather_objects(total.shape)
        return all_reduce(total.expand(max(shapes, key=len)))


loss_contexts: WeakKeyDictionary[Engine, Callable[[], AbstractContextManager[Any]]] = WeakKeyDictionary()
"""For an evaluator with mixed precision, its autocast, under which a trainer would compute the loss."""


class Loss(Mean):
    """The mean of `loss_fn(y_pred, y, **kwargs)`, with each batch weighted by `batch_size(y)`."""

    def __init__(
        self,
        loss_fn: Callable[..., Tensor],
        output_transform: Callable[[Any], Any] = unchanged,
        batch_size: Callable[[Any], int | Tensor] = len,
        device: str | torch.device = "cpu",
        skip_unrolling: bool = False,
    ) -> None:
        super().__init__(output_transform, device, skip_unrolling)
        self._loss_fn = loss_fn
        self._batch_size = batch_size

    def iteration_completed(self, engine: Engine) -> None:
        """The handler that takes in the step's output, under the evaluator's autocast if it has one."""
        with loss_contexts.get(engine, nullcontext)():
            super().iteration_completed(engine)

    def update(self, output: Sequence[Any]) -> None:
        """Take in `(y_pred, y)`, or `(y_pred, y, kwargs)` with keywords for `loss_fn`."""
        y_pred, y, kwargs = output if len(output) == 3 else (*output, {})
        loss = self._loss_fn(y_pred, y, **kwargs)
        if loss.ndim:
            raise ValueError(f"loss_fn must return the batch's mean, not a tensor of shape {tuple(loss.shape)}")
        size = self._batch_size(y)
        self._add(loss.to(widest_float(loss.device)) * size, size)

    def _by_keys(self, output: Mapping[str, Any]) -> tuple[Any, ...]:
        pair = super()._by_keys(output)
        return (*pair, output.get("criterion_kwargs", {})) if len(pair) == 2 else pair


class _ShareOfHits(Mean):
    """The share of right predictions. Bad input raises at once on the host, and from a device at the end."""

    def reset(self) -> None:
        """Forget every batch."""
        super().reset()
        self._refusals: dict[str, Tensor] = {}  # For each message, whether there was such input.

    def compute(self) -> Any:
        """Return the share of right predictions on all ranks since `reset`, from 0 to 1."""
        refusals, self._refusals = self._refusals, {}
        for message, found in refusals.items():
            if found:
                raise ValueError(message)
        return super().compute()

    def _compute_in_step(self) -> Any:
        share = super()._compute_in_step()
        for found in self._refusals.values():
            share = share.masked_fill(found, torch.nan)
        return share

    def _check_classes(self, y: Tensor, counted: Tensor, classes: int) -> None:
        is_other = (y.long() != y) | (y.long() < 0) | (y.long() >= classes)
        message = f"y must hold classes from 0 to {classes - 1}, or {PADDING_TARGET}; leave out others by ignore_index"
        self._refuse(is_other & counted, message)

    def _refuse(self, is_wrong: Tensor, message: str) -> None:
        found = is_wrong.any()
        if not found.is_cpu:
            self._refusals[message] = found | self._refusals.get(message, False)
        elif found:
            raise ValueError(message)


class Accuracy(_ShareOfHits):
    """The share of right predictions, leaving out targets that are -100 or `ignore_index`.

    `y_pred` holds class scores, shaped (batch, classes, ...), or zeros and ones shaped like `y`. With `is_multilabel`
    an example is right when all its labels, along dimension 1, are.
    """

    def __init__(
        self,
        output_transform: Callable[[Any], Any] = unchanged,
        is_multilabel: bool = False,
        device: str | torch.device = "cpu",
        skip_unrolling: bool = False,
        *,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(output_transform, device, skip_unrolling)
        refuse_text(ignore_index=ignore_index)
        self._is_multilabel = is_multilabel
        self._ignore_index = ignore_index

    def reset(self) -> None:
        """Forget every batch, and the number of classes."""
        super().reset()
        self._classes: int | None = None

    def update(self, output: Sequence[Tensor]) -> None:
        """Take in `(y_pred, y)`."""
        y_pred, y = output
        if self._is_multilabel and not (y_pred.shape == y.shape and y.ndim > 1 and y.shape[1] > 1):
            raise ValueError(f"multilabel y_pred and y must both be (batch, 2 or more labels, ...), {_shapes(output)}")
        classes = 1 if y_pred.shape == y.shape else _count_classes(y_pred, y)
        self._check_columns(y.shape[1] if self._is_multilabel else classes)
        counted = counted_targets(y, self._ignore_index)
        if classes > 1:
            self._check_classes(y, counted, classes)
            hits = y_pred.argmax(1) == y
        else:
            y_pred = y_pred.reshape(y.shape)
            is_other = ((y_pred != 0) & (y_pred != 1)) | ((y != 0) & (y != 1))
            message = "binary y_pred and y must hold only 0 and 1; apply a threshold in output_transform"
            self._refuse(is_other & counted, message)
            hits = y_pred == y
        if self._is_multilabel:
            hits = (hits | ~counted).all(1)
            counted = counted.any(1)
        self._add((hits & counted).sum(), counted.sum())

    def _check_columns(self, classes: int) -> None:
        if self._classes not in (None, classes):
            error = RuntimeError if 1 in (self._classes, classes) else ValueError
            raise error(f"y_pred had {self._classes} columns in earlier batches, and now has {classes}")
        self._classes = classes


class TopKCategoricalAccuracy(_ShareOfHits):
    """The share of targets among the `k` highest scores, leaving out those that are -100 or `ignore_index`."""

    def __init__(
        self,
        k: int = 5,
        output_transform: Callable[[Any], Any] = unchanged,
        device: str | torch.device = "cpu",
        skip_unrolling: bool = False,
        *,
        ignore_index: int | None = None,
    ) -> None:
        refuse_text(k=k, ignore_index=ignore_index)
        if k < 1:
            raise ValueError(f"k must be 1 or more, not {k}")
        super().__init__(output_transform, device, skip_unrolling)
        self._k = k
        self._ignore_index = ignore_index

    def update(self, output: Sequence[Tensor]) -> None:
        """Take in `(y_pred, y)`: scores of the shape (batch, classes, ...), and class indices."""
        y_pred, y = output
        y = y.squeeze(1) if y.ndim == y_pred.ndim else y
        if self._k > _count_classes(y_pred, y):
            raise RuntimeError(f"k is {self._k}, but y_pred has only {y_pred.shape[1]} classes")
        hits = (y_pred.topk(self._k, dim=1).indices == y.unsqueeze(1)).any(1)
        counted = counted_targets(y, self._ignore_index)
        self._check_classes(y, counted, y_pred.shape[1])
        self._add((hits & counted).sum(), counted.sum())


def counted_targets(y: Tensor, ignore_index: int | None) -> Tensor:
    """Return which of the targets count."""
    wide = y if y.is_floating_point() else y.long()  # In 8 bits without a sign, -100 would be 156.
    counted = wide != PADDING_TARGET
    return counted if ignore_index is None else counted & (wide != ignore_index)


def _count_classes(y_pred: Tensor, y: Tensor) -> int:
    if y_pred.ndim < 2 or (y_pred.shape[0], *y_pred.shape[2:]) != y.shape:
        raise ValueError(f"expected y_pred of (batch, classes, ...) and y of (batch, ...), {_shapes([y_pred, y])}")
    return y_pred.shape[1]


def _shapes(pair: Sequence[Tensor]) -> str:
    return f"not {tuple(pair[0].shape)} and {tuple(pair[1].shape)}"


def _as_cpu_tensor(value: float | Tensor) -> Tensor:
    return value.cpu() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
