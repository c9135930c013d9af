"""The adapter for Visdom."""

from trackhub.backends.visdom.backend import VisdomBackend

__all__ = ["VisdomBackend"]
