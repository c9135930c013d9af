"""One `log_dir` for several runs. TensorBoard takes each folder for a run, so all but one are in folders below it."""

from pathlib import Path

from trackhub.backends.tensorboard.events import event_files, labels_in
from trackhub.journal.lock import Lock

ARTIFACTS = "artifacts"
LOCK_NAME = ".trackhub.lock"


def folder_below(log_dir: Path, label: str) -> Path:
    """Return where a run is that does not have `log_dir` itself."""
    return log_dir / f"run-{label}"


def take_folder(log_dir: Path, label: str, lock: Lock, *, is_latest: bool) -> Path:
    """Return the folder for a run's files. The latest gets `log_dir` and its lock, if the run there can move."""
    below = folder_below(log_dir, label)
    if below.exists():
        return below
    is_free = lock.is_held or lock.try_acquire()
    labels = labels_in(log_dir)
    if label in labels or (is_free and not labels):
        return log_dir
    if not (is_free and is_latest) or (log_dir / ARTIFACTS).exists():  # Texts name the artifacts by their paths.
        lock.release()
        below.mkdir(exist_ok=True)
        return below
    for path, other in event_files(log_dir).items():
        aside = folder_below(log_dir, other)
        aside.mkdir(exist_ok=True)
        path.rename(aside / path.name)
    return log_dir
