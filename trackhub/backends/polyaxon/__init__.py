"""The adapter for Polyaxon."""

from trackhub.backends.polyaxon.backend import PolyaxonBackend

__all__ = ["PolyaxonBackend"]
