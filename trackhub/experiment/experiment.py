"""One experiment's parts, wired together on the bundled engines."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils._pytree import tree_map_only

from trackhub.checkpoints.scores import ScoreFunction
from trackhub.distributed import group_size
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.engine.plan import length_of
from trackhub.experiment import data, parts, sharded
from trackhub.experiment.meter import Meter
from trackhub.options.checks import CheckedOptions
from trackhub.options.criteria import SCHEDULING, STOPPING, Criterion, all_criteria, criteria_at
from trackhub.session.session import offer_goal
from trackhub.support.suggestions import hint
from trackhub.training.handlers.nan import TerminateOnNan
from trackhub.training.selection import EarlyStopping
from trackhub.training.supervised.engines import StepEvents, create_supervised_evaluator, create_supervised_trainer

AMP_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
DEBUG_BATCHES = 4


class Experiment:
    """The data, model, optimizer and engines that options describe.

    The dicts have the keys "train" and "eval", for the modes that have a split. Making an experiment writes nothing,
    so a mistake in the options leaves no folder behind.
    """

    def __init__(self, options: CheckedOptions, device: torch.device) -> None:
        self.options = options
        self.datasets = data.make_datasets(options)
        self.loaders = {mode: data.make_loader(options, mode, item, device) for mode, item in self.datasets.items()}
        self.model = parts.make_model(options, self.datasets).to(device)
        self._is_sharded = sharded.is_sharded(options, self.model)
        self.optimizer: Any = None
        self.scheduler: Any = None
        self.stopper: EarlyStopping | None = None
        self.engines: dict[str, Engine] = {}
        self.meters: dict[str, Meter] = {}
        self._step_arguments: dict[str, Any] = {
            "prepare_batch": _whole_batch,
            "output_transform": _detached_output,
            "amp_dtype": AMP_DTYPES[options.known.engine.precision],
        }
        if "eval" in self.loaders:
            self._add_engine("eval", create_supervised_evaluator(self.model, **self._step_arguments))
            if self._is_sharded:
                sharded.even_out(self.engines["eval"])
        if "train" in self.loaders:
            self.optimizer = parts.make_optimizer(options, self.model)
            self.scheduler = parts.make_scheduler(options, self.optimizer)
            self._add_engine("train", self._make_trainer())
            self._attach_training_handlers(self.engines["train"])

    @property
    def validates(self) -> bool:
        """Whether the experiment both trains and evaluates."""
        return "train" in self.engines and "eval" in self.engines

    def epoch_length(self, mode: str) -> int | None:
        """Return the number of batches in an epoch, or None if the loader does not tell."""
        length = length_of(self.loaders[mode])
        if self.options.known.engine.debug:
            return min(length or DEBUG_BATCHES, DEBUG_BATCHES)
        return length

    def score_function(self, criterion: Criterion) -> ScoreFunction:
        """Return a function that scores the latest evaluation by a criterion, so that higher is better."""
        sign = 1 if criterion.mode == "max" else -1

        def score(_: object) -> Any:
            offer_goal(list(self.engines.values()), criterion.name, "max" if sign > 0 else "min", criterion.key)
            return sign * self.engines["eval"].state.metrics[criterion.name]

        return score

    def train(self) -> None:
        """Run the trainer from where it stands, and raise the error that stopped it, if one did."""
        trainer = self.engines["train"]
        epochs = self.options.known.engine.nb_epochs
        trainer.run(self.loaders["train"], max_epochs=epochs, epoch_length=self.epoch_length("train"))
        if trainer.failure:
            raise trainer.failure

    def evaluate(self) -> None:
        """Run the evaluator over its data."""
        if group_size() > 1:  # Each rank's last batch has moved its batch norm statistics; rank 0's are saved.
            for buffer in self.model.buffers():
                packed = buffer.contiguous()  # NCCL takes no other.
                torch.distributed.broadcast(packed, 0)
                if packed is not buffer:
                    buffer.copy_(packed)
        self.engines["eval"].run(self.loaders["eval"], epoch_length=self.epoch_length("eval"))

    def find_output_names(self) -> list[str]:
        """Return the names of the model's scalars, from one batch, so that a slip shows before the first epoch."""
        if not self.validates:
            return []
        without_handlers = create_supervised_evaluator(self.model, **self._step_arguments)
        Meter(without_handlers)
        return self._metric_names_from_one_batch(without_handlers)

    def check_criteria(self, output_names: list[str]) -> None:
        """Raise unless the evaluation gives every value that a criterion names."""
        if not self.validates:
            return
        criteria = all_criteria(self.options)
        names = output_names
        if any(criterion.name not in names for criterion in criteria):
            names = self._metric_names_from_one_batch(self.engines["eval"])  # The user may have attached a metric.
        for name, _, key in criteria:
            if name not in names:
                raise self.options.mistake(key, f"the evaluation gives no {name!r}{hint(name, names)}")

    def _metric_names_from_one_batch(self, evaluator: Engine) -> list[str]:
        state = evaluator.run(self.loaders["eval"], epoch_length=1)
        names = list(state.metrics)
        state.epoch_length = None  # Or the next run would have one batch too.
        state.metrics.clear()
        return names

    def _add_engine(self, mode: str, engine: Engine) -> None:
        self.engines[mode] = engine
        self.meters[mode] = Meter(engine)

    def _make_trainer(self) -> Engine:
        known = self.options.known
        model: nn.Module = self.model
        if group_size() > 1 and not self._is_sharded:
            model = DistributedDataParallel(model, find_unused_parameters=bool(known.engine.find_unused_parameters))
        try:
            return create_supervised_trainer(
                model,
                self.optimizer,
                self._loss_of,
                deterministic=True,
                scaler=known.engine.precision == "fp16",
                gradient_accumulation_steps=known.engine.accumulation_steps,
                max_grad_norm=_limit(known.optimizer.grad_clip),
                max_grad_value=_limit(known.optimizer.grad_clip_value),
                **self._step_arguments,
            )
        except ValueError as error:
            raise self.options.mistake("optimizer", str(error)) from None

    def _loss_of(self, output: Mapping[str, Tensor], target: None) -> Tensor:
        if "loss" not in output:
            raise self.options.mistake("model", f"training needs a 'loss', and the model gives {list(output)}")
        return output["loss"]

    def _attach_training_handlers(self, trainer: Engine) -> None:
        # The loss alone, since masked scores hold infinities in a healthy run.
        trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan(lambda output: output["loss"]))
        if self.validates:
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self.evaluate)
        if self.scheduler is not None:
            self._attach_scheduler(trainer)
        rule = self.options.known.engine.early_stopping
        if rule.patience is not None:
            score = self.score_function(criteria_at(self.options, STOPPING)[0])
            self.stopper = EarlyStopping(rule.patience, score, trainer, rule.threshold or 0.0)
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self.stopper)

    def _attach_scheduler(self, trainer: Engine) -> None:
        scheduler = self.scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            name = criteria_at(self.options, SCHEDULING)[0].name
            evaluator = self.engines["eval"]
            trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step(evaluator.state.metrics[name]))
        elif self.options.known.optimizer.lr_scheduler.interval == "step":
            trainer.add_event_handler(StepEvents.OPTIMIZER_STEP_COMPLETED, lambda: scheduler.step())
        else:
            trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())


def _limit(given: float | None) -> float | None:
    """Return a limit for clipping. In options, zero or less means that there is none."""
    return given if given is not None and given > 0 else None


def _whole_batch(batch: Any, **_: object) -> tuple[Any, None]:
    """Return the batch as the input, with no target: the model moves it and takes it apart."""
    return batch, None


def _detached_output(batch: Any, target: None, output: Any, *loss: Tensor) -> Any:
    return tree_map_only(Tensor, Tensor.detach, dict(output))
