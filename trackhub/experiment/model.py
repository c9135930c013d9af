"""A network joined with its criteria and metrics, and the built-in ones."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss

from trackhub.experiment.mistakes import hint
from trackhub.training.supervised.forward import map_tensors

MODES = ("train", "eval")
TARGET_KEYS = ("class_id", "target", "label", "labels", "y")
PREDICTION_KEYS = ("logits", "output", "y_pred")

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
        self.network, self.input_key = network, input_key
        self.criterions = {
            mode: Loss(part) if _is_torch_loss(part) else part for mode, part in _per_mode(criterions).items()
        }
        self.metrics = _per_mode(metrics)
        # A ModuleDict cannot have the keys "train" and "eval".
        for kind, parts in (("criterion", self.criterions), ("metric", self.metrics)):
            for mode, part in parts.items():
                if isinstance(part, nn.Module):
                    self.add_module(f"{mode}_{kind}", part)
        self.register_buffer("_here", torch.empty(0), persistent=False)

    @property
    def mode(self) -> str:
        return "train" if self.training else "eval"

    def prepare_batch(self, batch: Any) -> Any:
        device = next(chain(self.parameters(), self.buffers())).device

        def move(part: Any) -> Any:
            return part.to(device, non_blocking=device.type == "cuda") if isinstance(part, Tensor) else part.to(device)

        return map_tensors(move, batch)

    def forward(self, batch: Any) -> dict[str, Any]:
        """A result that is not a mapping is named `output`, `loss` or `metric`."""
        batch = self.prepare_batch(batch)
        if isinstance(batch, Mapping):
            net_out = self.network(batch if self.input_key is None else batch[self.input_key])
        else:
            net_out = self.network(batch[0] if isinstance(batch, list | tuple) else batch)
        criterion, metric = self.criterions.get(self.mode), self.metrics.get(self.mode)
        cri_out = {} if criterion is None else _named(criterion(net_out, batch), "loss")
        with torch.no_grad():
            met_out = {} if metric is None else _named(metric(cri_out, net_out, batch), "metric")
        return {**(net_out if isinstance(net_out, Mapping) else {"output": net_out}), **cri_out, **met_out}


class Loss(nn.Module):
    """A torch loss as a criterion."""

    def __init__(self, loss: Part, prediction: str | None = None, target: str | None = None) -> None:
        super().__init__()
        self.loss, self.prediction, self.target = loss, prediction, target

    def forward(self, net_out: Any, batch: Any) -> dict[str, Tensor]:
        y_pred, y = _pair(net_out, batch, self.prediction, self.target)
        if isinstance(self.loss, nn.CrossEntropyLoss | nn.NLLLoss) and not y.is_floating_point():
            y = y.squeeze(1) if y.ndim == y_pred.ndim else y
        elif y.numel() == y_pred.numel() and y.squeeze().shape == y_pred.squeeze().shape:
            # A column against a row would be broadcast to a square, and give a wrong loss.
            is_for_classes = isinstance(self.loss, nn.MultiLabelMarginLoss)
            y = (y if y.is_floating_point() or is_for_classes else y.float()).reshape(y_pred.shape)
        return {"loss": self.loss(y_pred, y)}


class TopK:
    """`accuracy_top<k>` for each k: the share of the batch's targets that are among the k highest scores."""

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
        self.ignore_index, self.prediction, self.target = ignore_index, prediction, target

    def __call__(self, cri_out: Any, net_out: Any, batch: Any) -> dict[str, Tensor]:
        y_pred, y = _pair(net_out, batch, self.prediction, self.target)
        y_pred = y_pred[:, None] if y_pred.ndim == 1 else y_pred
        if y_pred.shape[1] == 1:  # One logit stands for two classes.
            y_pred = torch.cat([torch.zeros_like(y_pred), y_pred], 1)
        y = y if y.ndim == y_pred.ndim else y.unsqueeze(1)
        y = y if y.shape[1] == 1 else y.argmax(1, keepdim=True)
        hits = y_pred.topk(min(max(self.topk), y_pred.shape[1]), dim=1).indices == y
        count = y.numel() if self.ignore_index is None else (y != self.ignore_index).sum().clamp(min=1)
        hits = hits if self.ignore_index is None else hits & (y != self.ignore_index)
        return {f"accuracy_top{k}": hits[:, :k].sum() / count for k in self.topk}


def _is_torch_loss(part: Part) -> bool:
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
    values = {} if result is None else result if isinstance(result, Mapping) else {name: result}
    return {key: item[0] if isinstance(item, Tensor) and item.shape == (1,) else item for key, item in values.items()}


def _pair(net_out: Any, batch: Any, prediction: str | None, target: str | None) -> tuple[Tensor, Tensor]:
    y_pred = _pick(net_out, prediction, PREDICTION_KEYS, "prediction") if isinstance(net_out, Mapping) else net_out
    if isinstance(batch, Mapping):
        return y_pred, _pick(batch, target, TARGET_KEYS, "target")
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        raise ValueError("a built-in criterion or metric needs a batch of (input, target), or a dict with a target")
    return y_pred, batch[1]


def _pick(values: Mapping[str, Any], key: str | None, usual: Sequence[str], role: str) -> Any:
    for name in [key] if key else usual:
        if name in values:
            return values[name]
    raise KeyError(f"the {role} is not under {key or ' or '.join(usual)}; set `{role}` to one of {list(values)}")
