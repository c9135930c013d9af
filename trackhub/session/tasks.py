"""Which of a launcher's tasks records a run folder, while no process group says that they are ranks."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trackhub.distributed import undecided_task
from trackhub.journal.folder import RunFolder
from trackhub.mirror.bucket import Bucket
from trackhub.mirror.pieces import SCRATCH
from trackhub.support.launchers import Task
from trackhub.support.notices import tell, warn
from trackhub.support.urls import named
from trackhub.support.waiting import call_with_timeout, wait_until

FIRST_TASK_WAIT = 10.0
"""How long the other tasks leave task 0 to claim a folder, before they take it for their own."""
DISK_TIMEOUT = 5.0

_jobs_with_own_folders: set[str] = set()
"""Those in which this process has waited in vain, so that its later loggers need not."""


def records_here(run_dir: Path | None) -> bool:
    """Return whether this task is the one to record in the folder. Of those that share it, that is task 0."""
    task = undecided_task()
    if task is None or run_dir is None:
        return True
    try:
        owner = call_with_timeout(lambda: _owner(RunFolder(run_dir), task), FIRST_TASK_WAIT + DISK_TIMEOUT)
    except (OSError, ValueError):  # Opening the folder will say what is wrong with it.
        return True
    if owner == str(task.index):
        return True
    place = named(run_dir)
    if task.index == 0:
        warn(
            f"task 0 records nothing: it came over {FIRST_TASK_WAIT:g} s after task {owner}, which records {place} "
            "in its place; set RANK in each task, or make the logger after the process group"
        )
    elif task.index == 1:
        tell(f"the tasks that share {place} are one run, which task {owner} records")
    return False


def _owner(folder: RunFolder, task: Task) -> str:
    """Return the index of the task that has claimed the folder for this job, claiming it if none does in time."""
    job = hashlib.sha256(task.job.encode()).hexdigest()[:16]
    claim = _Claim(folder.inside("tasks", job)) if folder.mirror is None else _BucketClaim(folder.mirror.bucket, job)
    if task.index != 0 and task.job not in _jobs_with_own_folders:
        wait_until(lambda: claim.read() is not None, FIRST_TASK_WAIT)
    if claim.create(str(task.index)):
        _jobs_with_own_folders.add(task.job)
    return claim.read() or "0"  # It is empty while its task is writing it.


class _Claim(NamedTuple):
    path: Path

    def read(self) -> str | None:
        return self.path.read_text() if self.path.exists() else None

    def create(self, text: str) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), self.path.open("x") as file:
            return bool(file.write(text))
        return False


class _BucketClaim(NamedTuple):
    bucket: Bucket
    job: str

    def read(self) -> str | None:
        with suppress(FileNotFoundError):
            return self.bucket.get(f"{SCRATCH}{self.job}", 0, 20).decode()
        return None

    def create(self, text: str) -> bool:
        return self.bucket.create(f"{SCRATCH}{self.job}", text.encode())
