"""The source for MLflow's stores."""

from trackhub.sources.mlflow.source import MLflowSource

__all__ = ["MLflowSource"]
