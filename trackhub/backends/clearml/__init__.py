"""The adapter for ClearML."""

from trackhub.backends.clearml.backend import ClearMLBackend

__all__ = ["ClearMLBackend"]
