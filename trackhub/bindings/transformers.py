"""Transformers' `Trainer`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trackhub.bindings.base import Binding
from trackhub.engine.events import Events

_LABEL_TABLES = ("id2label", "label2id")  # They may have thousands of entries.


class TransformersBinding(Binding):
    """Follows a `Trainer` through a callback. An iteration is an optimizer step, the trainer's `global_step`."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._catch_up(engine.state)
        self._loss: Any = None
        callback = sys.modules["transformers"].TrainerCallback()
        for hook in (
            self.on_train_begin,
            self.on_epoch_begin,
            self.on_step_begin,
            self.on_step_end,
            self.on_epoch_end,
            self.on_train_end,
            self.on_log,
            self.on_predict,
        ):
            setattr(callback, hook.__name__, hook)
        engine.add_callback(callback)
        # Callbacks are told neither of a step's loss nor of an exception.
        self.wrap(engine, "training_step", self._add_loss)
        self.watch("train")

    @classmethod
    def fits(cls, engine: object) -> bool:
        return hasattr(engine, "callback_handler")

    def optimizers(self) -> Sequence[Any]:
        return [self.engine.optimizer]

    def params(self) -> object:
        params = dict(self.engine.args.to_dict())
        config: Any = getattr(self.engine.model, "config", None)
        if hasattr(config, "to_dict"):
            for name, value in config.to_dict().items():
                if name not in _LABEL_TABLES:
                    params[f"model.{name}"] = value
        return params

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._catch_up(state)
        self.fire(Events.STARTED)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.state.epoch += 1
        self.fire(Events.EPOCH_STARTED)

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.state.iteration = state.global_step + 1
        self._loss = None
        self.fire(Events.ITERATION_STARTED)

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.state.iteration = state.global_step
        self.state.output = {"loss": self._loss}
        self._loss = None
        self.fire(Events.ITERATION_COMPLETED)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.fire(Events.EPOCH_COMPLETED)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.fire(Events.COMPLETED)

    def on_log(self, *_: Any, logs: Mapping[str, Any], **__: Any) -> None:
        others = self._report_evaluation(logs)
        self.report("training", others)

    def on_predict(self, *_: Any, metrics: Mapping[str, Any], **__: Any) -> None:
        self._report_evaluation(metrics)

    def _catch_up(self, state: Any) -> None:
        """Take the counters from the trainer's state, which may have been resumed."""
        self.state.iteration = state.global_step
        self.state.epoch = int(state.epoch or 0)

    def _report_evaluation(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """Report the names that have an evaluation's prefix, and return the others."""
        evaluation = _evaluation_name(logs)
        prefix = f"{evaluation}_"
        results = {name.removeprefix(prefix): value for name, value in logs.items() if name.startswith(prefix)}
        self.report(_tag_for(evaluation), results)
        return {name: value for name, value in logs.items() if not name.startswith(prefix)}

    def _add_loss(self, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Add one batch's share to the step's loss. The trainer has already divided it for accumulation."""
        share = training_step(*args, **kwargs)
        self._loss = share.detach() if self._loss is None else self._loss + share.detach()
        return share


def _evaluation_name(logs: Mapping[str, Any]) -> str:
    """Return the prefix of an evaluation's results, such as `eval_squad`. Each evaluation logs its `_runtime`."""
    for name in logs:
        if name.endswith("_runtime") and name != "train_runtime":
            return name.removesuffix("_runtime")
    return "eval"


def _tag_for(evaluation: str) -> str:
    """Return `validation` for `eval`, `validation/squad` for `eval_squad`, and any other name as it is."""
    first_word, _, dataset = evaluation.partition("_")
    if first_word != "eval":
        return evaluation
    return f"validation/{dataset}" if dataset else "validation"
