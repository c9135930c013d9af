"""The interpreter, its packages, the machine and the scheduler's job."""

import functools
import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from trackhub.provenance.programs import output_of

JOB_VARIABLES = {
    "slurm": {
        "id": "SLURM_JOB_ID",
        "name": "SLURM_JOB_NAME",
        "queue": "SLURM_JOB_PARTITION",
        "array_id": "SLURM_ARRAY_JOB_ID",
        "array_task": "SLURM_ARRAY_TASK_ID",
        "restarts": "SLURM_RESTART_COUNT",
    },
    "pbs": {"id": "PBS_JOBID", "name": "PBS_JOBNAME", "queue": "PBS_QUEUE", "array_task": "PBS_ARRAY_INDEX"},
    "lsf": {"id": "LSB_JOBID", "name": "LSB_JOBNAME", "queue": "LSB_QUEUE", "array_task": "LSB_JOBINDEX"},
    "aws-batch": {"id": "AWS_BATCH_JOB_ID", "queue": "AWS_BATCH_JQ_NAME", "array_task": "AWS_BATCH_JOB_ARRAY_INDEX"},
}

# Parsing all of every package's metadata would hold the GIL for tenths of a second.
_NAME = re.compile(r"^Name: *(\S+)", re.MULTILINE)
_VERSION = re.compile(r"^Version: *(\S+)", re.MULTILINE)


def python_version() -> str:
    """Return the interpreter's name and version."""
    return f"{platform.python_implementation()} {platform.python_version()}"


def host_facts(environment: Mapping[str, str]) -> dict[str, Any]:
    """Return the machine's details. Neither torch nor CUDA is started."""
    return {
        "executable": sys.executable,
        "platform": _platform_name(),
        "host": platform.node(),
        "cpus": os.cpu_count(),
        "cuda": getattr(sys.modules.get("torch.version"), "cuda", None),
        "visible_gpus": environment.get("CUDA_VISIBLE_DEVICES"),
    }


def _platform_name() -> str:
    # `platform.platform()` reads `uname -p` through a pipe, which a loader that forks just then would hold open.
    parts = platform.system(), platform.release(), platform.machine(), "".join(platform.libc_ver())
    return "-".join(part for part in parts if part)


def gpus() -> list[str]:
    """Return a line for each NVIDIA GPU: its name, memory and driver."""
    listing = output_of("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")
    return (listing or "").splitlines()


def scheduler_job(environment: Mapping[str, str]) -> dict[str, str] | None:
    """Return the job that this process is part of, or None outside a scheduler."""
    for scheduler, variables in JOB_VARIABLES.items():
        job = {fact: environment[name] for fact, name in variables.items() if environment.get(name)}
        if "id" in job:
            return {"scheduler": scheduler, **job}
    return None


def packages(search_path: Iterable[str]) -> list[str]:
    """Return `name==version` for each installed package. A folder is read again only once it has changed."""
    versions: dict[str, str] = {}
    for entry in search_path:
        with suppress(OSError):
            folder = os.path.abspath(entry)
            versions = _packages_in(folder, os.stat(folder).st_mtime_ns) | versions
    return [f"{name}=={versions[name]}" for name in sorted(versions, key=str.lower)]


def main_packages(listed: Iterable[str]) -> list[str]:
    """Return those of `packages`' lines that a short description of a run names."""
    return [line for line in listed if line.lower().startswith(("torch==", "numpy==", "trackhub"))]


@functools.lru_cache(maxsize=64)
def _packages_in(folder: str, changed_at: int) -> dict[str, str]:
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions(path=[folder]):
        with suppress(OSError, ValueError):
            text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO")
            text = text or distribution.read_text("") or ""  # An old egg-info is a file.
            name, version = _NAME.search(text), _VERSION.search(text)
            if name and version:  # An interrupted install leaves a folder with no metadata.
                versions.setdefault(name[1], version[1])
    return versions
