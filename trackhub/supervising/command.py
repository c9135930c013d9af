"""Running a command so that it, and whoever started it, hardly notice the process between them."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from trackhub.supervising.relay import Relay

PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
PASSED_ON |= {signal.SIGALRM, signal.SIGXCPU}
WITNESS_WAIT = 0.1
"""A scheduler signals a job's processes one after another."""
_AWAITED = {*PASSED_ON, signal.SIGCHLD, signal.SIGWINCH}
_PR_SET_PDEATHSIG = 1


class _Witness:
    """A process beside the command, which dies of each signal that was sent to the whole job.

    Ctrl-C, `timeout` and schedulers signal all processes, and a second SIGINT would cut the command's clean-up short.
    """

    def __init__(self) -> None:
        its_end, self._pipe = os.pipe()  # It ends with this process.
        shell = ["/bin/sh", "-c", "trap 'exit 1' QUIT XCPU; read line; exit 0"]
        actions = [(os.POSIX_SPAWN_DUP2, its_end, 0)]
        self._pid = os.posix_spawn(shell[0], shell, {}, file_actions=actions, setsigmask=(), setsigdef=PASSED_ON)
        os.close(its_end)

    def dismiss(self) -> bool:
        """End the process, and return whether a signal had reached it, however late a busy machine lets it run."""
        os.close(self._pipe)
        return os.waitpid(self._pid, 0)[1] != 0


def start(command: Sequence[str], environment: Mapping[str, str], relay: Relay) -> subprocess.Popen[bytes]:
    """Start the command, in this process's group and on its terminal. Signals are held from now on, for `wait`."""
    die_with_parent = _death_with_parent()
    signal.signal(signal.SIGCHLD, lambda *_: None)  # Some systems discard a held signal that has no handler.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)

    def prepare() -> None:
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    output, errors = relay.childs_ends
    return subprocess.Popen(command, env=environment, stdout=output, stderr=errors, close_fds=False, preexec_fn=prepare)


def wait(child: subprocess.Popen[bytes], relay: Relay) -> int:
    """Pass on signals until the command has ended. Returns its exit code, or the negative number of a signal."""
    witness = _Witness()
    while child.poll() is None:
        number = signal.sigwait(_AWAITED)
        if number == signal.SIGWINCH:
            relay.follow_size()
            child.send_signal(number)
        elif number in PASSED_ON:
            time.sleep(WITNESS_WAIT)
            last_witness, witness = witness, _Witness()
            with suppress(ProcessLookupError):
                has_it = last_witness.dismiss() and os.getpgid(child.pid) == os.getpgrp()
                if not has_it:
                    child.send_signal(number)
    return child.returncode


def is_interrupted() -> bool:
    """Return whether a signal has come since the command ended."""
    return not PASSED_ON.isdisjoint(signal.sigpending())


def end_like(code: int) -> int:
    """Die of the signal that ended the command, or else return its exit code."""
    if code >= 0:
        return code
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The command's dump must not be replaced by ours.
    with suppress(OSError):  # SIGKILL takes no handler.
        signal.signal(-code, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
    signal.raise_signal(-code)
    return 128 - code


def _death_with_parent() -> Callable[[], object]:
    """Return what has the kernel pass on SIGKILL, which no process can catch."""
    if sys.platform != "linux":
        return lambda: None
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
