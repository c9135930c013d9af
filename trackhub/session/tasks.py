"""Which of a launcher's tasks records a run folder, while no process group says that they are ranks."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from trackhub.distributed import undecided_task
from trackhub.journal.folder import RunFolder
from trackhub.support.launchers import Task
from trackhub.support.notices import tell, warn
from trackhub.support.waiting import call_with_timeout

FIRST_TASK_WAIT = 10.0
"""How long the other tasks leave task 0 to claim a folder, before they take it for their own."""
DISK_TIMEOUT = 5.0
POLL = 0.05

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
    if task.index == 0:
        warn(
            f"task 0 records nothing: it came over {FIRST_TASK_WAIT:g} s after task {owner}, which records {run_dir} "
            "in its place; set RANK in each task, or make the logger after the process group"
        )
    elif task.index == 1:
        tell(f"the tasks that share {run_dir} are one run, which task {owner} records")
    return False


def _owner(folder: RunFolder, task: Task) -> str:
    """Return the index of the task that has claimed the folder for this job, claiming it if none does in time."""
    claim = folder.inside("tasks", hashlib.sha256(task.job.encode()).hexdigest()[:16])
    if task.index != 0 and task.job not in _jobs_with_own_folders:
        deadline = time.monotonic() + FIRST_TASK_WAIT
        while not claim.exists() and time.monotonic() < deadline:
            time.sleep(POLL)
    claim.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), claim.open("x") as file:
        file.write(str(task.index))
        _jobs_with_own_folders.add(task.job)
    return claim.read_text() or "0"  # It is empty while its task is writing it.
