"""Choosing by a validation score: stopping early, and keeping the best models."""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch import nn

from trackhub import distributed
from trackhub.checkpoints.checkpoint import Checkpoint
from trackhub.checkpoints.ending import mark_stopped_early
from trackhub.checkpoints.savers import OptionDiskSaver
from trackhub.checkpoints.scores import ScoreFunction, ScoreReader, sign_from_name
from trackhub.checkpoints.stateful import require_keys
from trackhub.engine.engine import Engine
from trackhub.engine.events import Events
from trackhub.engine.extensions import StatePart
from trackhub.support.arguments import refuse_text
from trackhub.support.paths import StrPath


class EarlyStopping:
    """Terminates `trainer` after `patience` calls in a row without a better score. NaN is never better.

    Better means by more than `threshold`, which with `threshold_mode="rel"` is a share of the best score's size. With
    `cumulative`, smaller gains add up towards it. The last three arguments are older names of those three. Without a
    `mode`, higher is better, except for `get_default_score_fn` of a metric that is named like a loss. With several
    ranks, attach it on all of them: they stop together.
    """

    def __init__(
        self,
        patience: int,
        score_function: ScoreFunction,
        trainer: Engine,
        threshold: float = 0.0,
        cumulative: bool = False,
        threshold_mode: Literal["abs", "rel"] = "abs",
        mode: Literal["min", "max"] | None = None,
        min_delta: float | None = None,
        min_delta_mode: Literal["abs", "rel"] | None = None,
        cumulative_delta: bool | None = None,
    ) -> None:
        refuse_text(patience=patience, threshold=threshold, min_delta=min_delta)
        self.threshold = threshold if min_delta is None else min_delta
        self.threshold_mode = min_delta_mode or threshold_mode
        self.cumulative = cumulative if cumulative_delta is None else cumulative_delta
        if not callable(score_function):
            raise TypeError(f"score_function must be callable, not {score_function!r}")
        if patience < 1:
            raise ValueError(f"patience must be at least 1, not {patience}")
        if not hasattr(trainer, "terminate"):
            raise TypeError(f"trainer must be an engine, not {type(trainer).__name__}")
        if self.threshold < 0:
            raise ValueError(f"threshold cannot be negative, but is {self.threshold}")
        if self.threshold_mode not in ("abs", "rel"):
            raise ValueError(f"threshold_mode must be 'abs' or 'rel', not {self.threshold_mode!r}")
        if mode is None:
            mode = "min" if sign_from_name(score_function) < 0 else "max"
        if mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {mode!r}")
        self.patience = patience
        self.score_function = score_function
        self.trainer = trainer
        self.mode = mode
        self.counter = 0
        """How many scores in a row have not been better."""
        self.best_score: float | None = None
        """The score to beat, or None before the first."""
        self.logger = logging.getLogger(f"{__name__}.{type(self).__name__}")
        """A standard logger, which reports the stop at level INFO."""
        self._read_score = ScoreReader(score_function, "early stopping", maximising=mode == "max")

    def __call__(self, engine: Engine) -> None:
        """Score `engine`, and terminate the trainer if that uses up the patience."""
        self._count(self._read_score(self.score_function, engine))
        # Scores that are not reduced differ by rank, and a rank that stopped alone would hang the others.
        if distributed.all_reduce(int(self.counter >= self.patience), "MAX"):
            self.logger.info("No better score than %s in %d calls: stopping", self.best_score, self.counter)
            self.trainer.terminate()
            mark_stopped_early(self.trainer)

    def _count(self, score: float) -> None:
        best = self.best_score
        if math.isnan(score):
            self.counter += 1
            return
        if best is None or math.isnan(best):
            self.best_score = score
            self.counter = 0
            return
        margin = self.threshold
        if self.threshold_mode == "rel" and math.isfinite(best):
            margin = self.threshold * abs(best)
        sign = 1 if self.mode == "max" else -1
        if sign * score > sign * best + margin:
            self.best_score = score
            self.counter = 0
            return
        self.counter += 1
        if sign * score > sign * best and not self.cumulative:
            self.best_score = score

    def reset(self) -> None:
        """Forget the scores so far."""
        self.counter = 0
        self.best_score = None

    def attach(
        self,
        engine: Engine,
        event: Any = Events.COMPLETED,
        reset_engine: Engine | None = None,
        reset_event: Any = Events.STARTED,
    ) -> None:
        """Score on `engine`'s `event`, and reset on `reset_event` of `reset_engine`, by default the trainer.

        The STARTED of a resumed run resets nothing.
        """

        def reset_unless_resumed(source: Engine) -> None:
            if reset_event != Events.STARTED or source.state.iteration == 0:
                self.reset()

        engine.add_event_handler(event, self)
        (reset_engine or self.trainer).add_event_handler(reset_event, reset_unless_resumed)

    def state_dict(self) -> OrderedDict[str, Any]:
        """Return the count and the best score."""
        return OrderedDict(counter=self.counter, best_score=self.best_score, threshold_mode=self.threshold_mode)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a count and a best score."""
        require_keys(state_dict, "counter", "best_score")
        self.counter = state_dict["counter"]
        self.best_score = state_dict["best_score"]
        self.threshold_mode = state_dict.get("threshold_mode", self.threshold_mode)


def gen_save_best_models_by_val_score(
    save_handler: Callable[..., Any],
    evaluator: Engine,
    models: nn.Module | Mapping[str, nn.Module],
    metric_name: str,
    n_saved: int = 3,
    trainer: Engine | None = None,
    tag: str = "val",
    score_sign: float | None = None,
    **kwargs: Any,
) -> Checkpoint:
    """Keep the `n_saved` best models by a metric of `evaluator`.

    Lower is better with `score_sign=-1`, and without a sign if the metric is named like a loss.
    Names are like `best_model_3_val_accuracy=0.9100.pt`, with the trainer's epoch. `kwargs` go to `Checkpoint`.
    """
    options: dict[str, Any] = {
        "filename_prefix": "best",
        "score_function": Checkpoint.get_default_score_fn(metric_name, score_sign),
        "score_name": f"{tag}_{metric_name.lower()}",
        "global_step_transform": None if trainer is None else lambda *_: trainer.state.epoch,
    }
    to_save = {"model": models} if isinstance(models, nn.Module) else models
    handler = Checkpoint(to_save, save_handler, n_saved=n_saved, **options | kwargs)
    evaluator.add_event_handler(Events.COMPLETED, handler)
    return handler


def save_best_model_by_val_score(
    output_path: StrPath,
    evaluator: Engine,
    model: nn.Module,
    metric_name: str,
    n_saved: int = 3,
    trainer: Engine | None = None,
    tag: str = "val",
    score_sign: float | None = None,
    **kwargs: Any,
) -> Checkpoint:
    """`gen_save_best_models_by_val_score` into a folder. After a resume, the models in it stay in the contest."""
    saver = OptionDiskSaver(output_path, "output_path", require_empty=False, save_on_rank=kwargs.get("save_on_rank", 0))
    return gen_save_best_models_by_val_score(
        saver, evaluator, model, metric_name, n_saved, trainer, tag, score_sign, **kwargs
    )


def add_early_stopping_by_val_score(
    patience: int, evaluator: Engine, trainer: Engine, metric_name: str, score_sign: float | None = None
) -> EarlyStopping:
    """Stop `trainer` after `patience` evaluations without a better metric.

    Lower is better with `score_sign=-1`, and without a sign if the metric is named like a loss. The count and the best
    score are saved with the trainer.
    """
    handler = EarlyStopping(patience, Checkpoint.get_default_score_fn(metric_name, score_sign), trainer)
    evaluator.add_event_handler(Events.COMPLETED, handler)

    def load(saved: Mapping[str, Any]) -> None:
        if saved:
            handler.load_state_dict(saved)

    if isinstance(trainer, Engine):
        key = f"early_stopping/{metric_name}"
        trainer.add_state_part(key, handler.state_dict, load)
        trainer._evaluation_parts[key] = StatePart(handler.state_dict, load)
    return handler
