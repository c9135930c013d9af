"""Scores that rank models: reading them, and noticing one that is ranked upside down."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import torch

from trackhub.engine.engine import Engine, running_engines
from trackhub.session.session import offer_goal
from trackhub.support.keys import better_direction, goal_direction
from trackhub.support.notices import warn

ScoreFunction = Callable[[Engine], Any]


@dataclass(frozen=True)
class MetricScore:
    """The score function that reads one of an engine's metrics."""

    metric_name: str
    sign: float | None
    """None leaves the metric as it is, and its direction to its name."""

    def __call__(self, engine: Engine) -> Any:
        metrics = engine.state.metrics
        if self.metric_name not in metrics:
            raise KeyError(f"there is no metric {self.metric_name!r} to score by; the engine has {list(metrics)}")
        return float(self.sign or 1) * metrics[self.metric_name]


def sign_from_name(function: ScoreFunction | None) -> int:
    """Return -1 for a function that reads a metric which is named like a loss, and was given no sign. Otherwise 1."""
    is_open = isinstance(function, MetricScore) and function.sign is None
    return -1 if is_open and _named_like_a_loss(getattr(function, "metric_name", "")) else 1


def _named_like_a_loss(name: object) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
    words = re.sub(r"cross[_ -]?entropy|(?<![a-z])(b?ce|xent)(?![a-z])", "loss", words)
    return (goal_direction(words) or better_direction(words)) == "min"


def _as_number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, Integral):
        return int(value)
    return float(value) if isinstance(value, Real) else None


class ScoreReader:
    """Turns a score function's result into a Python number, and tells the loggers of `source` what it goes by.

    It warns once if a loss is being maximised.
    """

    def __init__(self, function: ScoreFunction | None, source: str, *, maximising: bool) -> None:
        self._source = source
        self._direction = 1 if maximising else -1
        self._has_looked = False
        if isinstance(function, MetricScore) and function.sign == self._direction:
            self._warn_if_loss(function.metric_name)

    def __call__(self, function: ScoreFunction, engine: Engine) -> float:
        result = function(engine)
        score = _as_number(result)
        if score is None:
            raise ValueError(f"score_function must return one number, not {result!r}")
        signs = {function.metric_name: function.sign or 1} if isinstance(function, MetricScore) else {}
        if not (signs or self._has_looked) and score:  # Zero has no sign to go by.
            self._has_looked = True
            signs = self._metrics_behind(engine, score)
        for name, sign in signs.items() if len(signs) == 1 else ():
            mode: Literal["min", "max"] = "max" if sign * self._direction > 0 else "min"
            offer_goal([engine, *running_engines()], str(name), mode, self._source)
        return score

    def _metrics_behind(self, engine: Engine, score: float) -> dict[str, float]:
        """Return the metrics that the user's own function may have read, which show only by their values."""
        metrics = getattr(getattr(engine, "state", None), "metrics", {})
        signs = {
            name: sign for name, value in metrics.items() for sign in (1.0, -1.0) if _as_number(value) == sign * score
        }
        for name, sign in signs.items():
            if sign == self._direction:
                self._warn_if_loss(name)
        return signs

    @staticmethod
    def _warn_if_loss(name: str) -> None:
        if _named_like_a_loss(name):
            warn(
                f"{name!r} is named like a loss, but higher values count as better here; "
                "if lower is better, pass score_sign=-1 or negate the score"
            )
