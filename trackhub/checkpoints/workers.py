"""Keeping loaders' workers alive through a signal to the whole job, so that their rank can reach a checkpoint.

A worker gets a handler that does nothing. Unlike a blocked or an ignored signal, that is not passed on to the programs
which it starts. This needs some of torch's private names, since a loader may be anywhere in the user's code.
"""

import gc
import multiprocessing
import os
import queue
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial, partialmethod
from multiprocessing import forkserver, resource_tracker
from typing import Any

from torch.utils.data._utils import signal_handling, worker
from torch.utils.data.dataloader import _BaseDataLoaderIter as Batches
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as WorkerPool


@contextmanager
def shielded_workers(signals: Collection[int]) -> Iterator[None]:
    """Shield from these signals the workers that are running, and those that start inside the block."""
    if multiprocessing.active_children():
        for pool in gc.get_referrers(WorkerPool):
            if type(pool) is WorkerPool and not getattr(pool, "_shutdown", True):
                _shield_running(pool, signals)
    with _replaced(WorkerPool, "__init__", partialmethod(_start_shielded, WorkerPool.__init__, signals)):
        yield


@contextmanager
def before_each_batch(action: Callable[[], None]) -> Iterator[None]:
    """Inside the block, call `action` whenever this thread asks any loader for a batch."""
    fetch, caller = Batches.__next__, (os.getpid(), threading.get_ident())

    def act_and_fetch(batches: Any) -> Any:
        if (os.getpid(), threading.get_ident()) == caller:
            action()
        return fetch(batches)

    with _replaced(Batches, "__next__", act_and_fetch):
        yield


def _start_shielded(pool: Any, start: Callable[[Any, Any], None], signals: Collection[int], loader: Any) -> None:
    """Start a loader's workers with the signals blocked: they take seconds to get as far as `worker_init_fn`."""
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    with ExitStack() as stack:
        if method != "fork":
            resource_tracker.ensure_running()  # Its start would unblock SIGTERM.
        if method == "forkserver":
            stack.enter_context(_replaced(forkserver, "connect_to_new_process", _own_server().connect_to_new_process))
        stack.enter_context(_replaced(loader, "worker_init_fn", partial(_init_worker, signals, loader.worker_init_fn)))
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, signals))
        start(pool, loader)
    _end_by_force(pool)


@cache
def _own_server() -> Any:
    """Return a fork server for workers alone. It keeps the signals blocked, and so would all that it starts."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    return server


def _shield_running(pool: Any, signals: Collection[int]) -> None:
    for tasks in pool._index_queues:
        tasks.put(_ShieldOrder(signals))
    _end_by_force(pool)


@dataclass
class _ShieldOrder:
    """Shields the worker that unpickles it, which then goes on as if it had found no task."""

    signals: Collection[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return _obey, (self.signals,)


def _obey(signals: Collection[int]) -> None:
    _shield(signals)
    raise queue.Empty


def _init_worker(signals: Collection[int], users_function: Callable[[int], None] | None, worker_id: int) -> None:
    _shield(signals)
    if users_function is not None:
        users_function(worker_id)


def _shield(signals: Collection[int]) -> None:
    """In a worker: live through the signals, and end with the rank."""
    for number in signals:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    rank = multiprocessing.parent_process()
    if rank is not None:
        threading.Thread(target=_end_with, args=[rank], daemon=True).start()
        if rank.pid != os.getppid():  # torch would take the death of a fork server for that of the rank.
            worker.ManagerWatchdog.is_alive = lambda self: True  # type: ignore[method-assign]


def _end_with(rank: multiprocessing.process.BaseProcess) -> None:
    rank.join()
    os._exit(0)  # An orderly exit would wait for ever to send the rest of a batch.


def _end_by_force(pool: Any) -> None:
    """torch and the interpreter's exit end workers by SIGTERM, which these would not hear."""
    for process in pool._workers:
        process._popen.terminate = partial(_kill, id(pool), process.pid)


def _kill(pool_id: int, pid: int) -> None:
    with suppress(ValueError):  # Unless torch has stopped watching them, it would report their death.
        signal_handling._remove_worker_pids(pool_id)  # type: ignore[attr-defined]
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
