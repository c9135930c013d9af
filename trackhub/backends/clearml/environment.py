"""What the process says of ClearML: its variables, and the task that is running."""

import os
import sys
from typing import Any


def variable(name: str) -> str:
    """Return `CLEARML_<name>`, or its older spelling `TRAINS_<name>`, or empty text."""
    return os.environ.get(f"CLEARML_{name}") or os.environ.get(f"TRAINS_{name}") or ""


def current_task() -> Any:
    """Return the `Task` that the user has started in this process, or None."""
    started_here = variable("PROC_MASTER_ID").startswith(f"{os.getpid()}:")
    if not started_here or "clearml" not in sys.modules:
        return None  # In a child of the process that started a task, `Task.current_task` would call `Task.init`.
    return sys.modules["clearml"].Task.current_task()


def ambient_task_id() -> str:
    """Return the id of the task that the user has started, here or in a parent process, or that an agent runs."""
    task = current_task()
    if task:
        return str(task.id)
    if variable("TASK_ID"):
        return variable("TASK_ID")
    process_id, _, task_id = variable("PROC_MASTER_ID").partition(":")
    return "" if process_id == str(os.getpid()) else task_id
