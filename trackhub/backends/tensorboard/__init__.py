"""The adapter for TensorBoard."""

from trackhub.backends.tensorboard.backend import TensorboardBackend

__all__ = ["TensorboardBackend"]
