"""The adapter for Trackio."""

from trackhub.backends.trackio.backend import TrackioBackend

__all__ = ["TrackioBackend"]
