"""A network joined with its criteria and metrics, and the built-in ones."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss

from trackhub.support.suggestions import hint
from trackhub.training.metrics.means import counted_targets
from trackhub.training.supervised.forward import moved

MODES = ("train", "eval")
TARGET_KEYS = ("class_id", "target", "label", "labels", "y")
PREDICTION_KEYS = ("logits", "output", "y_pred")
COUNTS = "_counts"
"""In an output: over how many targets each of some means was taken, since padding makes that differ from the batch."""

Part = Callable[..., Any]
PerMode = Part | Mapping[str, Part | None] | None


class Model(nn.Module):
    """Moves a batch to its own device, and returns the outputs of its network, criterion and metric as one dict.

    The calls are `network(inputs)`, `criterion(net_out, batch)` and `metric(cri_out, net_out, batch)`. `inputs` is
    the first item of a tuple or list, or else the batch, or with `input_key` that item of it. `criterions` and
    `metrics` are one for both modes, or a mapping with the keys "train" and "eval". A torch loss works as it is.
    """

    def __init__(
        self, network: nn.Module, criterions: PerMode = None, metrics: PerMode = None, *, input_key: str | None = None
    ) -> None:
        super().__init__()
        self.network = network
        """The module that makes the predictions."""
        self.input_key = input_key
        """The item of a batch that the network gets, if batches are mappings; None for the whole batch."""
        self.criterions = {
            mode: LossCriterion(part) if _is_torch_loss(part) else part for mode, part in _per_mode(criterions).items()
        }
        """The criterion of each mode that has one."""
        self.metrics = _per_mode(metrics)
        """The metric of each mode that has one."""
        # A ModuleDict cannot have the keys "train" and "eval".
        for kind, parts in (("criterion", self.criterions), ("metric", self.metrics)):
            for mode, part in parts.items():
                if isinstance(part, nn.Module):
                    self.add_module(f"{mode}_{kind}", part)
        # Tells the device of a model that has no parameters.
        self.register_buffer("_here", torch.empty(0), persistent=False)

    @property
    def mode(self) -> str:
        """Either "train" or "eval"."""
        return "train" if self.training else "eval"

    def prepare_batch(self, batch: Any) -> Any:
        """Return the batch with its tensors on the model's device."""
        device = next(chain(self.parameters(), self.buffers())).device
        return moved(batch, device, non_blocking=device.type == "cuda")

    def forward(self, batch: Any) -> dict[str, Any]:
        """Return all three results in one dict. One that is not a mapping is named `output`, `loss` or `metric`."""
        batch = self.prepare_batch(batch)
        net_out = self.network(self._inputs_of(batch))
        criterion, metric = self.criterions.get(self.mode), self.metrics.get(self.mode)
        cri_out = {} if criterion is None else _named(criterion(net_out, batch), "loss")
        with torch.no_grad():
            met_out = {} if metric is None else _named(metric(cri_out, net_out, batch), "metric")
        outputs = net_out if isinstance(net_out, Mapping) else {"output": net_out}
        return {**outputs, **cri_out, **met_out}

    def _inputs_of(self, batch: Any) -> Any:
        if isinstance(batch, Mapping) and self.input_key is not None:
            return batch[self.input_key]
        if isinstance(batch, list | tuple):
            return batch[0]
        return batch


class LossCriterion(nn.Module):
    """A torch loss as a criterion. `prediction` and `target` are keys in the network's output and in the batch."""

    def __init__(self, loss: Part, prediction: str | None = None, target: str | None = None) -> None:
        super().__init__()
        self.loss = loss
        self.prediction = prediction
        self.target = target

    def forward(self, net_out: Any, batch: Any) -> dict[str, Tensor]:
        y_pred, y = _pair(net_out, batch, self.prediction, self.target)
        return {"loss": self.loss(y_pred, self._fitted(y, y_pred))}

    def _fitted(self, y: Tensor, y_pred: Tensor) -> Tensor:
        """Return the target in the shape and type that the loss expects."""
        if isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss) and not y.is_floating_point():
            return y.squeeze(1) if y.ndim == y_pred.ndim else y
        if y.squeeze().shape != y_pred.squeeze().shape:
            return y
        if not y.is_floating_point() and not isinstance(self.loss, nn.MultiLabelMarginLoss):
            y = y.float()
        return y.reshape(y_pred.shape)  # A column against a row would be broadcast to a square, and give a wrong loss.


class TopK:
    """The built-in metric. `accuracy_top<k>` is the share of a batch's targets among the k highest scores."""

    def __init__(
        self,
        topk: int | Sequence[int] = (1,),
        ignore_index: int | None = None,
        prediction: str | None = None,
        target: str | None = None,
    ) -> None:
        self.topk = list(topk) if isinstance(topk, Sequence) else [topk]
        if not self.topk or not all(type(k) is int and k > 0 for k in self.topk):
            raise ValueError(f"topk must hold whole numbers from 1 up, not {topk!r}")
        self.ignore_index = ignore_index
        self.prediction = prediction
        self.target = target

    def __call__(self, cri_out: Any, net_out: Any, batch: Any) -> dict[str, Any]:
        y_pred, y = _pair(net_out, batch, self.prediction, self.target)
        if y_pred.ndim == 1:
            y_pred = y_pred[:, None]
        if y_pred.shape[1] == 1:  # One logit stands for two classes.
            y_pred = torch.cat([torch.zeros_like(y_pred), y_pred], 1)
        if y.ndim != y_pred.ndim:
            y = y.unsqueeze(1)
        if y.shape[1] != 1:  # One-hot or soft targets.
            y = y.argmax(1, keepdim=True)
        largest_k = min(max(self.topk), y_pred.shape[1])
        counted = counted_targets(y, self.ignore_index)
        hits = (y_pred.topk(largest_k, dim=1).indices == y) & counted
        count = counted.sum()
        shares = {f"accuracy_top{k}": hits[:, :k].sum() / count.clamp(min=1) for k in self.topk}
        return {**shares, COUNTS: dict.fromkeys(shares, count)}


def _is_torch_loss(part: Part) -> bool:
    """Return whether a criterion takes a prediction and a target. A subclass with its own `forward` may not."""
    return isinstance(part, _Loss) and type(part).forward.__module__ == _Loss.__module__


def _per_mode(given: PerMode) -> dict[str, Part]:
    parts = given if isinstance(given, Mapping) else dict.fromkeys(MODES, given)
    for mode, part in parts.items():
        if mode not in MODES:
            raise ValueError(f"there is no mode {mode!r}{hint(mode, MODES)}")
        if part is not None and not callable(part):
            raise TypeError(f"a criterion or metric must be callable, and a {type(part).__name__} is not")
    return {mode: part for mode, part in parts.items() if part is not None}


def _named(result: Any, name: str) -> dict[str, Any]:
    """Return the result of a criterion or metric as a dict, in which a vector of one element is a scalar."""
    if result is None:
        return {}
    values = result if isinstance(result, Mapping) else {name: result}
    return {key: item[0] if isinstance(item, Tensor) and item.shape == (1,) else item for key, item in values.items()}


def _pair(net_out: Any, batch: Any, prediction: str | None, target: str | None) -> tuple[Tensor, Tensor]:
    """Return the prediction and the target, which are under the given keys or else under the usual ones."""
    y_pred = _pick(net_out, prediction, PREDICTION_KEYS, "prediction") if isinstance(net_out, Mapping) else net_out
    if isinstance(batch, Mapping):
        return y_pred, _pick(batch, target, TARGET_KEYS, "target")
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise ValueError("a built-in criterion or metric needs a batch of (input, target), or a dict with a target")
    return y_pred, batch[1]


def _pick(values: Mapping[str, Any], key: str | None, usual: Sequence[str], role: str) -> Any:
    names = [key] if key else usual
    for name in names:
        if name in values:
            return values[name]
    raise KeyError(f"the {role} is not under {' or '.join(names)}; set `{role}` to one of {list(values)}")
