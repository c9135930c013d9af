"""Ranks and reductions over `torch.distributed`; in a single process each is the obvious no-op."""

import os
import sys


def _in_group() -> bool:
    # A process that has not imported torch has no group, and should not pay for the import.
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def get_rank() -> int:
    """This process's rank: the process group's, or before there is one, the launcher's `RANK`."""
    if _in_group():
        return int(sys.modules["torch.distributed"].get_rank())
    return int(os.environ.get("RANK") or 0)
