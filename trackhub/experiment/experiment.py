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
from trackhub.experiment import parts
from trackhub.experiment.checks import Criterion, all_criteria, criteria_at
from trackhub.experiment.meter import Meter
from trackhub.experiment.mistakes import hint
from trackhub.experiment.options import Options
from trackhub.training.handlers.nan import TerminateOnNan
from trackhub.training.selection import EarlyStopping
from trackhub.training.supervised.engines import StepEvents, create_supervised_evaluator, create_supervised_trainer

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
DEBUG_BATCHES = 4


class Experiment:
    """Making one writes nothing, so a mistake in the options leaves no folder behind."""

    def __init__(self, options: Options, device: torch.device) -> None:
        self.options = options
        self.datasets = parts.make_datasets(options)
        self.loaders = {mode: parts.make_loader(options, mode, data, device) for mode, data in self.datasets.items()}
        self.model = parts.make_model(options, self.datasets).to(device)
        self.optimizer: Any = None
        self.scheduler: Any = None
        self.stopper: EarlyStopping | None = None
        self.engines: dict[str, Engine] = {}
        self.meters: dict[str, Meter] = {}
        self._step: dict[str, Any] = {
            "prepare_batch": _whole_batch,
            "output_transform": _detached_output,
            "amp_dtype": PRECISIONS[options.engine.precision],
        }
        if "eval" in self.loaders:
            self._add_engine("eval", create_supervised_evaluator(self.model, **self._step))
        if "train" in self.loaders:
            self._make_trainer()

    @property
    def has_stopped_early(self) -> bool:
        return self.stopper is not None and self.stopper.counter >= self.stopper.patience

    def epoch_length(self, mode: str) -> int | None:
        length = length_of(self.loaders[mode])
        return min(length or DEBUG_BATCHES, DEBUG_BATCHES) if self.options.get("engine.debug") else length

    def score(self, criterion: Criterion) -> ScoreFunction:
        """Of the latest evaluation; higher is better."""
        sign = 1 if criterion.mode == "max" else -1
        return lambda _: sign * self.engines["eval"].state.metrics[criterion.name]

    def evaluate(self) -> None:
        if group_size() > 1:  # Each rank's last batch has moved its batch norm statistics; rank 0's are saved.
            for buffer in self.model.buffers():
                torch.distributed.broadcast(buffer, 0)
        self.engines["eval"].run(self.loaders["eval"], epoch_length=self.epoch_length("eval"))

    def try_outputs(self) -> list[str]:
        """The names of the model's scalars, from one batch: a slip should show now, and not after the first epoch."""
        if len(self.engines) < 2:
            return []
        Meter(bare := create_supervised_evaluator(self.model, **self._step))
        return self._try(bare)

    def check_criteria(self, outputs: list[str]) -> None:
        criteria = all_criteria(self.options) if len(self.engines) == 2 else []
        if any(criterion.name not in outputs for criterion in criteria):
            outputs = self._try(self.engines["eval"])  # It may be a metric that the user has attached.
        for name, _, key in criteria:
            if name not in outputs:
                raise self.options._mistake(key, f"the evaluation gives no {name!r}{hint(name, outputs)}")

    def _try(self, evaluator: Engine) -> list[str]:
        state = evaluator.run(self.loaders["eval"], epoch_length=1)
        names, state.epoch_length = list(state.metrics), None
        state.metrics.clear()
        return names

    def _add_engine(self, mode: str, engine: Engine) -> Engine:
        self.engines[mode], self.meters[mode] = engine, Meter(engine)
        return engine

    def _make_trainer(self) -> None:
        options = self.options
        self.optimizer = parts.make_optimizer(options, self.model)
        self.scheduler = parts.make_scheduler(options, self.optimizer)
        model: nn.Module = self.model
        if group_size() > 1:
            unused = bool(options.get("engine.find_unused_parameters"))
            model = DistributedDataParallel(model, find_unused_parameters=unused)
        norm, value = (max(options.get(f"optimizer.{key}") or 0, 0) or None for key in ("grad_clip", "grad_clip_value"))
        try:
            trainer = create_supervised_trainer(
                model,
                self.optimizer,
                self._loss_of,
                deterministic=True,
                scaler=options.engine.precision == "fp16",
                gradient_accumulation_steps=options.engine.accumulation_steps,
                max_grad_norm=norm,
                max_grad_value=value,
                **self._step,
            )
        except ValueError as error:
            raise options._mistake("optimizer", str(error)) from None
        self._add_engine("train", trainer)
        # The loss alone, since masked scores hold infinities in a healthy run.
        trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan(lambda output: output["loss"]))
        if "eval" in self.engines:
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self.evaluate)
        if self.scheduler is not None:
            self._schedule(trainer)
        for criterion in criteria_at(options, "engine.early_stopping.criterion"):
            rule = options.engine.early_stopping
            self.stopper = EarlyStopping(rule.patience, self.score(criterion), trainer, rule.get("threshold") or 0.0)
            trainer.add_event_handler(Events.EPOCH_COMPLETED, self.stopper)

    def _loss_of(self, output: Mapping[str, Tensor], _: None) -> Tensor:
        if "loss" not in output:
            raise self.options._mistake("model", f"training needs a 'loss', and the model gives {list(output)}")
        return output["loss"]

    def _schedule(self, trainer: Engine) -> None:
        scheduler = self.scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            name = criteria_at(self.options, f"{parts.SCHEDULER}.criterion")[0].name
            evaluator = self.engines["eval"]
            trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step(evaluator.state.metrics[name]))
        else:
            each_step = self.options.get(f"{parts.SCHEDULER}.interval") == "step"
            event = StepEvents.OPTIMIZER_STEP_COMPLETED if each_step else Events.EPOCH_COMPLETED
            trainer.add_event_handler(event, lambda: scheduler.step())


def _whole_batch(batch: Any, **_: object) -> tuple[Any, None]:
    """The model moves the batch and takes it apart."""
    return batch, None


def _detached_output(batch: Any, _: None, output: Any, *loss: Tensor) -> Any:
    return tree_map_only(Tensor, Tensor.detach, dict(output))
