"""The adapter for Weights & Biases."""

from trackhub.backends.wandb.backend import WandBBackend

__all__ = ["WandBBackend"]
