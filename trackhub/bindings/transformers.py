"""Transformers' `Trainer`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from trackhub.bindings.base import MARKS_KEY, Binding
from trackhub.bindings.names import ShortNames
from trackhub.engine.events import Events
from trackhub.support.notices import WarnOnce

_LABEL_TABLES = ("id2label", "label2id")  # They may have thousands of entries.


def metric_for_best_model(args: Any) -> tuple[str, Literal["min", "max"], str] | None:
    """Return the goal that the training arguments name."""
    if not args.metric_for_best_model:
        return None
    key = f"eval_{args.metric_for_best_model.removeprefix('eval_')}"
    return key, "max" if args.greater_is_better else "min", "metric_for_best_model"


class TransformersBinding(Binding):
    """Follows a `Trainer` through a callback. An iteration is an optimizer step, the trainer's `global_step`."""

    events = (*Binding.events, Binding._NEW_MODEL)
    _marks_entry = "setup"
    """Keeps this binding's marks apart from those of `report_to`, which may follow the same trainer."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._logs_of_step: dict[str, Any] = {}
        self._catch_up(engine.state)
        self._loss: Any = None
        self._has_best_weights = False
        self._is_evaluating = False
        self._evaluates_other_data = False
        self._names: dict[str, ShortNames] = {}
        self._warn = WarnOnce()
        self._hook_into(engine)

    def _hook_into(self, engine: Any) -> None:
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
        self.wrap(engine, "evaluate", self._evaluate)
        self.watch("train")

    @classmethod
    def fits(cls, engine: object) -> bool:
        return hasattr(engine, "callback_handler")

    def optimizers(self) -> Sequence[Any]:
        return [self.engine.optimizer]

    def params(self) -> object:
        args = self.engine.args
        params = dict(args.to_dict())
        if args.auto_find_batch_size:
            params["per_device_train_batch_size"] = self.engine._train_batch_size // max(1, args.n_gpu)
        config: Any = getattr(self.engine.model, "config", None)
        if hasattr(config, "to_dict"):
            for name, value in config.to_dict().items():
                if name not in _LABEL_TABLES:
                    params[f"model.{name}"] = value
        return params

    def run_name(self) -> str | None:
        args = self.engine.args
        return None if args.run_name == args.output_dir else args.run_name  # The default, before Transformers 5.

    def _goal(self) -> tuple[str, Literal["min", "max"], str] | None:
        return metric_for_best_model(self.engine.args)

    def _log_interval(self) -> int | None:
        # The state has it in steps, where the arguments may have a share of the training.
        return int(self.engine.state.logging_steps or 0) if self.engine.args.logging_strategy == "steps" else None

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self._has_trained and not state.global_step and getattr(self.engine, "model_init", None):
            self.fire(self._NEW_MODEL)
        self._catch_up(state)
        self._has_best_weights = False
        self._logs_of_step.clear()
        entries = state.stateful_callbacks.get(MARKS_KEY, {})
        self.load_marks([mark for marks in entries.values() for mark in marks])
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
        self._logs_of_step.clear()
        self.fire(Events.ITERATION_COMPLETED)
        # Callbacks hear of a checkpoint only after it is written, and a mark serves for all of its iteration.
        state.stateful_callbacks.setdefault(MARKS_KEY, {})[self._marks_entry] = self.marks()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.fire(Events.EPOCH_COMPLETED)

    def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        best = state.best_model_checkpoint if args.load_best_model_at_end else None
        self._has_best_weights = best is not None and not best.endswith(f"-{state.global_step}")
        self.fire(Events.COMPLETED)

    def on_log(self, *_: Any, logs: Mapping[str, Any], **__: Any) -> None:
        others = self._report_evaluation(logs)
        is_closing_summary = _evaluation_name(logs) == "train" and not self._is_evaluating
        self.report("training", self._without_repeats(others, is_closing_summary))

    def _without_repeats(self, logs: Mapping[str, Any], is_closing_summary: bool) -> dict[str, Any]:
        """Leave out what this step has already, such as `epoch`, which every log of the trainer holds."""
        fresh = {}
        for name, value in logs.items():
            if name not in self._logs_of_step:
                fresh[name] = value
            elif repr(value) != repr(self._logs_of_step[name]):
                fresh[f"final/{name}" if is_closing_summary else name] = value
        self._logs_of_step.update(logs)
        return fresh

    def on_predict(self, *_: Any, metrics: Mapping[str, Any], **__: Any) -> None:
        self._report_evaluation(metrics)

    def _catch_up(self, state: Any) -> None:
        """Take the counters from the trainer's state, which may have been resumed."""
        self.state.iteration = state.global_step
        self.state.epoch = int(state.epoch or 0)

    def _report_evaluation(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """Report the names that have an evaluation's prefix, and return the others."""
        evaluation = _evaluation_name(logs)
        if evaluation == "train" and not self._is_evaluating:  # The closing summary.
            evaluation = "eval"
        prefixes = (f"{evaluation}_", "eval_")  # TRL adds figures as `eval_<name>`, whichever set is evaluated.
        # The set's own names come first, so they get the short keys.
        results = {name: logs[name] for prefix in prefixes for name in logs if name.startswith(prefix)}
        if results:
            names = self._names.setdefault(evaluation, ShortNames(partial(_without_prefix, prefixes)))
            self.report(self._tag_for(evaluation), names.rename(results))
        return {name: value for name, value in logs.items() if name not in results}

    def _tag_for(self, evaluation: str) -> str:
        """Return `validation` for `eval`, `validation/squad` for `eval_squad`, and any other name as it is."""
        first_word, _, dataset = evaluation.partition("_")
        if first_word != "eval":
            return evaluation
        if self._evaluates_other_data and not dataset:
            self._warn(
                "evaluate() was given other data than the trainer's eval_dataset, so its results are under "
                "'other_data', not 'validation'. Name them with metric_key_prefix, such as 'test'."
            )
            return "other_data"
        tag = f"validation/{dataset}" if dataset else "validation"
        return f"checkpoint/{tag}" if self._has_best_weights else tag

    def _evaluate(self, evaluate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Note whether the data is the validation set, which callbacks are not told."""
        given = args[0] if args else kwargs.get("eval_dataset")
        own = self.engine.eval_dataset
        self._evaluates_other_data = given is not None and own is not None and given is not own
        self._is_evaluating = True
        try:
            return evaluate(*args, **kwargs)
        finally:
            self._is_evaluating = self._evaluates_other_data = False

    def _add_loss(self, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Add one batch's share to the step's loss. The trainer has already divided it for accumulation."""
        share = training_step(*args, **kwargs)
        self._loss = share.detach() if self._loss is None else self._loss + share.detach()
        return share


def _evaluation_name(logs: Mapping[str, Any]) -> str:
    """Return the prefix of an evaluation's results, such as `eval_squad`. Each evaluation logs its speed."""
    for name in logs:
        prefix = name.removesuffix("_samples_per_second")
        if prefix != name and f"{prefix}_runtime" in logs:
            return prefix
    return "eval"


def _without_prefix(prefixes: Sequence[str], name: str) -> str:
    return next(name.removeprefix(prefix) for prefix in prefixes if name.startswith(prefix))
