"""The source for W&B's local run folders."""

from trackhub.sources.wandb.source import WandBSource

__all__ = ["WandBSource"]
