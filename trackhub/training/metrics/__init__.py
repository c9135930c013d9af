"""Metrics that are summed on the device of their inputs and reduced over the ranks."""

from trackhub.training.metrics.base import Metric, NotComputableError
from trackhub.training.metrics.means import Accuracy, Average, Loss, TopKCategoricalAccuracy
from trackhub.training.metrics.running import RunningAverage

__all__ = ["Accuracy", "Average", "Loss", "Metric", "NotComputableError", "RunningAverage", "TopKCategoricalAccuracy"]
