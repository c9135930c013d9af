"""Transformers' `Trainer`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trackhub.bindings.base import Binding
from trackhub.engine.events import Events


class TransformersBinding(Binding):
    """An iteration is an optimizer step, the trainer's `global_step`."""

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
        config = getattr(self.engine.model, "config", None)
        model = config.to_dict() if config is not None and hasattr(config, "to_dict") else {}
        model = {f"model.{name}": value for name, value in model.items() if name not in ("id2label", "label2id")}
        return {**self.engine.args.to_dict(), **model}

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._catch_up(state)
        self.fire(Events.STARTED)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.state.epoch += 1
        self.fire(Events.EPOCH_STARTED)

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.state.iteration, self._loss = state.global_step + 1, None
        self.fire(Events.ITERATION_STARTED)

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.state.iteration, self.state.output, self._loss = state.global_step, {"loss": self._loss}, None
        self.fire(Events.ITERATION_COMPLETED)

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.fire(Events.EPOCH_COMPLETED)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.fire(Events.COMPLETED)

    def on_log(self, *_: Any, logs: Mapping[str, Any], **__: Any) -> None:
        self.report("training", self._report_evaluation(logs))

    def on_predict(self, *_: Any, metrics: Mapping[str, Any], **__: Any) -> None:
        self._report_evaluation(metrics)

    def _catch_up(self, state: Any) -> None:
        self.state.iteration, self.state.epoch = state.global_step, int(state.epoch or 0)

    def _report_evaluation(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """Report the names that have an evaluation's prefix, and return the others."""
        timed = (name.removesuffix("_runtime") for name in logs if name.endswith("_runtime"))
        prefix = next((name for name in timed if name != "train"), "eval") + "_"
        head, _, dataset = prefix[:-1].partition("_")
        tag = f"validation/{dataset}".rstrip("/") if head == "eval" else prefix[:-1]
        self.report(tag, {name.removeprefix(prefix): value for name, value in logs.items() if name.startswith(prefix)})
        return {name: value for name, value in logs.items() if not name.startswith(prefix)}

    def _add_loss(self, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        share = training_step(*args, **kwargs)  # Of the step's loss: it is divided for accumulation already.
        self._loss = share.detach() if self._loss is None else self._loss + share.detach()
        return share
