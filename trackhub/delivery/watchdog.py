"""Seeing to it that the trackers get the rest of a run, and its status, if its process dies without closing it.

A shell waits for that on the job's machine. If the machine is lost, the next job in the root finds the attempt's note.
Both only start `delivery/child.py`.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trackhub.delivery.modes import Mode
from trackhub.delivery.notes import note_path, notes_in, read_note, write_note
from trackhub.delivery.orders import CHILD_ARGUMENTS, Deliver, Settle, as_line, order_for, start_child
from trackhub.delivery.target import Target
from trackhub.delivery.trust import address_of
from trackhub.journal.folder import RunFolder
from trackhub.journal.lock import LIVE_SECONDS, is_locked
from trackhub.support.notices import BackgroundThread
from trackhub.support.waiting import wait_until

TIMEOUT = 30.0
"""The seconds without progress after which delivery for a dead job gives up."""
GIVE_WAY_WAIT = 8.0
RELEASE_WAIT = 2.0

# A scheduler signals every process of a job. `printf` is built into the shell, so the order is on no command line.
_SCRIPT = f"""trap '' HUP INT TERM USR1 USR2
read -r order || exit
read -r end_of_pipe
printf '%s\\n' "$order" | "$INTERPRETER" {" ".join(CHILD_ARGUMENTS)}"""

_handed_over: set[Path] = set()
"""The notes that this process has had settled. If their trackers are down, a sweep does not try at each trial."""


class Watchdog:
    """Stands by for one attempt, from `start` until `release`. Neither raises, and neither hangs on the disk."""

    def __init__(self) -> None:
        self._shell: subprocess.Popen[bytes] | None = None
        self._servers: list[tuple[str, dict[str, str]]] = []
        self._released = threading.Event()
        self._thread: BackgroundThread | None = None

    def start(
        self, folder: RunFolder, run_id: str, attempt: str, root: Path, targets: Sequence[Target], mode: Mode
    ) -> None:
        """Begin to stand by, and have the dead runs in the root settled. Manual delivery leaves only the bucket."""
        if mode == "manual" and folder.mirror is None:
            return
        targets = [] if mode == "manual" else targets
        self._servers = [(target.name, address_of(target)) for target in targets]
        targets = [target for target in targets if target.can_be_handed_over]
        destinations = [target.destination for target in targets]

        def keep_note() -> None:
            real_root = Path(os.path.realpath(root))
            note = note_path(folder.path, attempt, real_root)
            if targets:
                with suppress(OSError):
                    write_note(note, folder.path, attempt, destinations)
            if mode != "manual":
                self._settle_others({real_root, note.parent}, folder.path, attempt)
            if targets:
                self._released.wait()
                with suppress(OSError):
                    note.unlink()

        # A process that delivers outlives the job anyway.
        if (mode == "thread" and targets) or (folder.mirror is not None and not targets):
            self._start_shell(order_for(folder, run_id, attempt, targets, TIMEOUT))
        with suppress(RuntimeError):  # No thread starts once the interpreter is shutting down.
            thread = BackgroundThread("watchdog", keep_note)
            thread.start()
            self._thread = thread

    def release(self) -> None:
        """Stop standing by, since the attempt has been closed."""
        self._released.set()
        if self._shell is not None:
            self._shell.kill()
            self._shell.wait()
            self.drop_pipe()
        if self._thread is not None:
            self._thread.join(RELEASE_WAIT)

    @property
    def pipes(self) -> list[int]:
        """The end of the pipe, if there is one. Whoever holds a copy keeps the shell waiting too."""
        return [self._shell.stdin.fileno()] if self._shell and self._shell.stdin else []

    def drop_pipe(self) -> None:
        """Close this process's end of the pipe. A forked child must, or the shell would wait for its death too."""
        shell, self._shell = self._shell, None
        if shell is not None and shell.stdin is not None:
            shell.stdin.close()
            shell.returncode = 0  # It is not a forked child's to wait for.

    def _start_shell(self, order: Deliver) -> None:
        with suppress(OSError):  # There is no shell, or no room for a process. The note still stands.
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, "trackhub-watchdog"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"INTERPRETER": sys.executable},  # Off the command line, where `pkill python` looks.
                start_new_session=True,
            )
            assert self._shell.stdin
            line = as_line(order)
            while line:
                line = line[self._shell.stdin.write(line) :]

    def _settle_others(self, homes: set[Path], own_folder: Path, own_attempt: str) -> None:
        notes = [path for home in homes for path in notes_in(home) if path not in _handed_over]
        live = self._settle_dead(notes, own_folder, own_attempt)
        # The lease of a machine that was lost a moment ago has yet to lapse.
        if live and not self._released.wait(LIVE_SECONDS):
            self._settle_dead(live, own_folder, own_attempt)

    def _settle_dead(self, notes: list[Path], own_folder: Path, own_attempt: str) -> list[Path]:
        """Start a process for the notes whose attempts are dead, and return those whose folders are in use."""
        dead, live = [], []
        for path in notes:
            found = read_note(path)
            if found is None or found[1].attempt == own_attempt:
                continue
            folder = found[0]
            with suppress(OSError, ValueError):
                if folder.path != own_folder and (folder.has_writer() or is_locked(settling_lock(folder))):
                    live.append(path)
                else:
                    dead.append(str(path))
                    _handed_over.add(path)
        if dead:
            with suppress(OSError, RuntimeError):
                BackgroundThread("settling", start_child(Settle(dead, self._servers), is_silent=True).wait).start()
        return live


def settling_lock(folder: RunFolder) -> Path:
    """Return the lock that is held while a dead attempt is delivered."""
    return folder.inside("delivery", "settling.lock")


def wait_for_settling(folder: RunFolder) -> None:
    """Wait for whoever delivers a dead attempt to give way. Call this with the writer's lock, which that one sees."""
    with suppress(ValueError):
        wait_until(lambda: not is_locked(settling_lock(folder)), GIVE_WAY_WAIT)
