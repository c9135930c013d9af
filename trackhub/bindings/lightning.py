"""Lightning's `Trainer`, from either `lightning.pytorch` or `pytorch_lightning`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from trackhub.bindings.base import MARKS_KEY, Binding
from trackhub.bindings.names import ShortNames
from trackhub.engine.events import Events
from trackhub.support.keys import Split, parse_key, without_split_prefix
from trackhub.support.shutdown import sigterm_exit

_shorten_training_name = partial(without_split_prefix, splits=[Split.TRAINING])
_shorten_evaluation_name = partial(without_split_prefix, splits=[Split.VALIDATION, Split.TEST])


class MarkedCheckpoints(Binding):
    """Keeps the marks under a key of their own, since Lightning warns of a callback's state that nobody takes."""

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(MARKS_KEY, []).extend(self.marks())

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: Mapping[str, Any]) -> None:
        self.load_marks(checkpoint.get(MARKS_KEY))


def monitored(trainer: Any) -> tuple[str, Literal["min", "max"], str] | None:
    """Return the goal of a trainer's best checkpoints, or else of its early stopping."""
    callbacks = [*getattr(trainer, "checkpoint_callbacks", ()), *getattr(trainer, "early_stopping_callbacks", ())]
    judges = [callback for callback in callbacks if getattr(callback, "monitor", None) not in (None, "step", "epoch")]
    return (judges[0].monitor, judges[0].mode, "Lightning's monitor") if judges else None


class LightningBinding(MarkedCheckpoints):
    """Follows a `Trainer`. An iteration is a training batch, whatever the accumulation and the optimizers.

    Steps, epochs and evaluations end where the trainer feeds its own loggers. A callback would run before the module's
    hooks and miss what they log, and the trainer's public metrics mix training with validation and may read the device.
    """

    def __init__(self, engine: Any) -> None:
        if hasattr(engine.strategy.launcher, "_start_method"):
            raise ValueError(
                "this Trainer spawns or forks its processes, where a logger made here cannot follow: "
                "use strategy='ddp', or Trainer(logger=trackhub.integrations.LightningLogger(...))"
            )
        super().__init__(engine)
        self._catch_up()
        self._has_other_weights = False
        """Whether a checkpoint from another iteration was loaded after training, as the best one may be."""
        self._step_names = ShortNames(_shorten_training_name)
        self._epoch_names = ShortNames(_shorten_training_name)
        self._validation_names = ShortNames(_shorten_evaluation_name)
        self._test_names = ShortNames(_shorten_evaluation_name)
        self._callback = callback_for(
            engine,
            self.on_train_start,
            self.on_train_epoch_start,
            self.on_train_batch_start,
            self.on_train_batch_end,
            self.on_train_end,
            self.on_exception,
            self.on_save_checkpoint,
            self.on_load_checkpoint,
        )
        engine.callbacks.append(self._callback)
        # Early versions tell callbacks of a checkpoint only when training.
        self.wrap(engine.strategy, "load_model_state_dict", self._load_weights)
        self.wrap(engine._logger_connector, "update_train_step_metrics", self._end_step)
        self.wrap(engine._logger_connector, "update_train_epoch_metrics", self._end_epoch)
        self.wrap(engine._logger_connector, "log_eval_end_metrics", self._end_evaluation)

    @classmethod
    def fits(cls, engine: object) -> bool:
        return hasattr(engine, "fit_loop")

    def optimizers(self) -> Sequence[Any]:
        return list(self.engine.optimizers)

    def params(self) -> object:
        return hyperparameters(self.engine)

    def _goal(self) -> tuple[str, Literal["min", "max"], str] | None:
        return monitored(self.engine)

    def _log_interval(self) -> int | None:
        return int(self.engine.log_every_n_steps * self.engine.accumulate_grad_batches)  # It counts updates.

    def _load_weights(
        self, original: Callable[..., None], checkpoint: Mapping[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        original(checkpoint, *args, **kwargs)
        if self._is_live():
            self._note_checkpoint(checkpoint)

    def _note_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        # A trainer that only evaluates restores no counter, and its results belong at the checkpoint's.
        loop = checkpoint.get("loops", {}).get("fit_loop")
        if loop and not self._batches_done():
            self.state.iteration = loop["epoch_loop.batch_progress"]["total"]["processed"]
            self.state.epoch = loop["epoch_progress"]["current"]["started"]
        saved_at = loop["epoch_loop.batch_progress"]["total"]["processed"] if loop else None
        self._has_other_weights = self._has_trained and saved_at != self.state.iteration

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._catch_up()
        self._has_other_weights = False
        self.fire(Events.STARTED)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        # A resumed run may skip this hook, so those after it set the epoch too.
        self.state.epoch = trainer.current_epoch + 1
        self.fire(Events.EPOCH_STARTED)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self.state.iteration = self._batches_done() + 1
        self.state.epoch = trainer.current_epoch + 1
        self.state.output = None  # Or its predictions would stay on the device through the next step.
        self.fire(Events.ITERATION_STARTED)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        output = dict(outputs or {})
        if trainer.accumulate_grad_batches > 1 and output.get("loss") is not None:
            output["loss"] = output["loss"] * trainer.accumulate_grad_batches  # Lightning has divided it.
        self.state.output = output

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.fire(Events.COMPLETED)

    def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
        if trainer.received_sigterm:  # Lightning ends such a run with exit code 0.
            self.fail(sigterm_exit())
        elif trainer.state.fn == "fit" or not isinstance(error, Exception):
            self.fail(error)

    def _end_step(self, original: Callable[[], None]) -> None:
        if self._is_live():
            state = self.state
            state.metrics = self._logged(on_step=True)
            state.output.update({name: value for name, value in state.metrics.items() if name in state.output})
            self.fire(Events.ITERATION_COMPLETED)
        original()

    def _end_epoch(self, original: Callable[[], None]) -> None:
        if self._is_live():
            self.state.epoch = self.engine.current_epoch + 1
            self.report("training", self._logged(on_step=False))
            self.fire(Events.EPOCH_COMPLETED)
        original()

    def _end_evaluation(self, original: Callable[..., None], metrics: Mapping[str, Any]) -> None:
        trainer = self.engine
        if self._is_live() and not trainer.sanity_checking:
            if trainer.state.fn == "fit":
                self.state.epoch = trainer.current_epoch + 1
            self._report_evaluation(metrics)
        original(metrics)

    def _report_evaluation(self, metrics: Mapping[str, Any]) -> None:
        # A test set is often watched as a further validation loader, where only the names tell it apart.
        is_testing = self.engine.testing
        test = {name: value for name, value in metrics.items() if is_testing or parse_key(name)[0] is Split.TEST}
        validation = {name: value for name, value in metrics.items() if name not in test}
        tag = "checkpoint/validation" if self._has_other_weights else "validation"
        self.report(tag, self._validation_names.rename(validation))
        self.report("test", self._test_names.rename(test))

    def _is_live(self) -> bool:
        """Return whether this is a real run. The tuner takes the callbacks away for its trial runs."""
        return self._callback in self.engine.callbacks

    def _catch_up(self) -> None:
        """Take the counters from the trainer, which may have been resumed."""
        self.state.iteration = self._batches_done()
        self.state.epoch = self.engine.current_epoch

    def _batches_done(self) -> int:
        return int(self.engine.fit_loop.epoch_loop.batch_progress.total.processed)

    def _logged(self, on_step: bool) -> dict[str, Any]:
        """Return what `self.log` has given for this step, or else for this epoch, without reading the device."""
        results = self.engine._results
        logged = {}
        for _, item in results.valid_items():
            if not item.meta.logger:
                continue
            value = results._get_cache(item, on_step)
            if value is not None:
                _, name = results._forked_name(item, on_step)
                logged[name] = value
        names = self._step_names if on_step else self._epoch_names
        return names.rename(logged)


def callback_for(trainer: Any, *hooks: Callable[..., None]) -> Any:
    """Return a `Callback` with these hooks, from the same of Lightning's two packages as the trainer."""
    package = type(trainer._logger_connector).__module__.partition(".trainer.")[0]
    callback = sys.modules[package].Callback()
    for hook in hooks:
        setattr(callback, hook.__name__, hook)
    return callback


def hyperparameters(trainer: Any) -> dict[str, Any]:
    """Return those of the module and the data module as they are now, after `setup` and the tuner."""
    params = _public_hyperparameters(trainer.lightning_module)
    for name, value in _public_hyperparameters(trainer.datamodule).items():
        is_taken = name in params and repr(params[name]) != repr(value)  # Arrays have no plain equality.
        params[f"datamodule.{name}" if is_taken else name] = value
    return params


def _public_hyperparameters(owner: Any) -> dict[str, Any]:
    if owner is None or not owner._log_hyperparams:
        return {}
    return {name: value for name, value in owner.hparams.items() if not str(name).startswith("_")}
