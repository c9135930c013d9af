"""The source for TensorBoard's event files."""

from trackhub.sources.tensorboard.source import TensorboardSource

__all__ = ["TensorboardSource"]
