"""`wandb.util`, which scripts use to choose a run's id before they start it."""

import uuid


def generate_id(length: int = 8) -> str:
    """Return a new id for a run, of at most 32 characters."""
    return uuid.uuid4().hex[:length]
