"""Keeping a loader's workers alive through a signal to the whole job, so that their rank can reach a checkpoint."""

import os
import signal
import sys
import traceback
from collections.abc import Collection
from functools import partial

from trackhub.support.notices import BackgroundThread

PARENT_CHECK_SECONDS = 0.5


def shield_loader_worker(signals: Collection[int], parent: int) -> None:
    """In a child that has just been forked: if it is a loader's worker, let it hear these signals from `parent` only.

    Ignoring them would not do: torch installs a handler of its own in the worker, and ends workers with SIGTERM.
    """
    if _is_loader_worker() and hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        BackgroundThread("shield", partial(_end_with_parent, signals, parent)).start()


def _is_loader_worker() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return "torch.utils.data.dataloader" in modules


def _end_with_parent(signals: Collection[int], parent: int) -> None:
    while os.getppid() == parent:
        heard = signal.sigtimedwait(signals, PARENT_CHECK_SECONDS)
        if heard is not None and heard.si_pid == parent and heard.si_signo == signal.SIGTERM:
            break
    os._exit(0)
