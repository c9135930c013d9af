"""The folder that a job script names for its run."""

import os
from pathlib import Path

from trackhub.session.lifetime import open_sessions
from trackhub.support.urls import local_path


def free_named_folder() -> Path | None:
    """Return `TRACKHUB_RUN_DIR`, unless this process has a run open there: it may use both W&B and TensorBoard."""
    named = os.environ.get("TRACKHUB_RUN_DIR")
    folder = Path(os.path.realpath(local_path(named, "TRACKHUB_RUN_DIR"))) if named else None
    return None if any(session.path == folder for session in open_sessions()) else folder
