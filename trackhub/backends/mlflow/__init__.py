"""The adapter for MLflow."""

from trackhub.backends.mlflow.backend import MLflowBackend

__all__ = ["MLflowBackend"]
