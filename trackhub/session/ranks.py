"""Which rank of a run this process is, and how the other ranks learn the folder that rank 0 records in."""

import importlib
import itertools
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from trackhub.distributed import get_rank, group_size, key_value_store, undecided_task
from trackhub.session.tasks import records_here
from trackhub.support.urls import local_path, named

WAIT = timedelta(seconds=60)

_loggers = itertools.count()


def guests_rank(run_dir: Path | None) -> int | None:
    """Return this process's rank, or None if it is the one to own the run. Tasks that share a folder are ranks."""
    if get_rank() != 0:
        return get_rank()
    task = undecided_task()
    return None if task is None or records_here(run_dir) else task.index


class FolderExchange:
    """Hands on the folder of one logger. Each rank makes its loggers in the same order, which pairs them."""

    def __init__(self) -> None:
        self._key = f"trackhub/run_dir/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_loggers)}"

    def offer(self, path: Path) -> None:
        """On rank 0: name the folder. It waits for no other rank."""
        store = _store()
        if store is not None:
            store.set(self._key, os.fsencode(named(path)))

    def take(self) -> Path | None:
        """On another rank: return the folder, unless nothing connects the ranks or rank 0 names none in time."""
        store = _store()
        if store is None:
            return None
        try:
            store.wait([self._key], WAIT)
        except RuntimeError:
            return None
        return local_path(os.fsdecode(store.get(self._key)), "run_dir")


def _store() -> Any:
    """Return the process group's store, or before there is a group, torchrun's."""
    if group_size() > 1:
        return key_value_store()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    distributed = importlib.import_module("torch.distributed")
    return distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=WAIT)
