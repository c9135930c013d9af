"""The adapter for Neptune."""

from trackhub.backends.neptune.backend import NeptuneBackend

__all__ = ["NeptuneBackend"]
