"""The tasks that `srun`, `mpirun` and `torch.multiprocessing.spawn` start, which may be one training or several."""

import os
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    """One of several processes that were started together."""

    job: str
    """The same in all of them, and different in any other launch."""
    index: int


@dataclass(frozen=True)
class _Launcher:
    """The environment variables by which a launcher tells a task about itself."""

    index: str
    count: str
    job: tuple[str, ...]


_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
_LAUNCHERS = (  # MPI comes first, since inside a Slurm job its tasks inherit the variables of their node's daemon.
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")),
    _Launcher("PMI_RANK", "PMI_SIZE", ("PMI_KVSNAME", "PMI_JOBID", *_SLURM_STEP)),
    _Launcher("SLURM_PROCID", "SLURM_NTASKS", _SLURM_STEP),
)
_TASKS_PER_SPAWN = 10_000


def current_task() -> Task | None:
    """Return which task this process is, or None if no launcher has started several."""
    launched, spawned = _launched_task(), _spawned_task()
    if launched is None or spawned is None:
        return launched or spawned
    return Task(f"{launched.job}/{_spawn_number(spawned.index)}", launched.index * _TASKS_PER_SPAWN + spawned.index)


def is_first_on_its_node() -> bool:
    """Return whether a launcher says that this process is the first of its job on this machine."""
    places = (os.environ.get(name) for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"))
    return next(filter(None, places), None) == "0"


def _launched_task() -> Task | None:
    for launcher in _LAUNCHERS:
        index, count = _number(launcher.index), _number(launcher.count)
        if index > 0 or count > 1:
            job = "/".join(os.environ.get(name, "") for name in launcher.job)
            return Task(job if job.strip("/") else _parent(), index)
    return None


def _spawned_task() -> Task | None:
    if "torch.multiprocessing.spawn" not in sys.modules:
        return None
    process = sys.modules["multiprocessing"].current_process()
    # torch sets no variable; it passes the index as the second argument of the process's function.
    if getattr(getattr(process, "_target", None), "__module__", None) != "torch.multiprocessing.spawn":
        return None
    index = process._args[1]
    return Task(f"{_parent()}/{_spawn_number(index)}", index)


def _spawn_number(index: int) -> int:
    """Return what tells a parent's calls of `spawn` apart: it numbers its children in the order that it makes them."""
    return int(sys.modules["multiprocessing"].current_process()._identity[-1] - index)


def _parent() -> str:
    import psutil

    parent = psutil.Process(os.getppid())
    return f"{parent.pid}/{parent.create_time():.0f}"


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
