"""The process that delivers for a job: after its death, or with `delivery="process"` all along.

Its order comes as a line on standard input.
"""

import faulthandler
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trackhub.backends.discovery import BACKENDS
from trackhub.backends.identity import keep_for
from trackhub.delivery.configured import configured_stored_target, default_options
from trackhub.delivery.cursor import CursorStore
from trackhub.delivery.failures import describe
from trackhub.delivery.notes import Note, is_own, note_of, read_note
from trackhub.delivery.orders import Deliver, OrderedTarget, Settle, from_line
from trackhub.delivery.settling import find_remains, settle
from trackhub.delivery.sync import FOLLOW_POLL, ExitCode, Sync
from trackhub.delivery.target import Target
from trackhub.delivery.trust import may_get_credentials_of
from trackhub.delivery.watchdog import TIMEOUT
from trackhub.journal.folder import RunFolder
from trackhub.support.notices import tell

PATIENCE = 45.0
"""How long folders that are in use, and trackers that are down, are waited for once nothing else is left to do."""
HUNG_AFTER = 300.0
RETRIED_FOR = 7 * 24 * 3600.0
"""Later jobs try an attempt again until its note is this old."""
MISTAKES = (ValueError, TypeError, ImportError)


@dataclass
class Task:
    """An attempt to deliver the rest of."""

    folder: RunFolder
    attempt: str
    targets: Callable[[RunFolder], list[Target]]
    """Gives the targets, for the folder that has the run by now."""
    wanted: int
    """How many targets the attempt had."""
    timeout: float
    following: Sync | None = None

    def try_once(self) -> ExitCode | None:
        """Return how it went, or None if the folder is in use. Unless something is left, the attempt's note goes."""
        try:
            code = self._settle()
        except (OSError, *MISTAKES) as error:
            tell(describe(error))
            code = ExitCode.MISTAKE
        note = note_of(self.folder.path, self.attempt)
        if code is not None and note is not None:
            with suppress(OSError):
                if code in (ExitCode.ARRIVED, ExitCode.SKIPPED) or time.time() > note.stat().st_mtime + RETRIED_FOR:
                    note.unlink()
        return code

    def _settle(self) -> ExitCode | None:
        remains = find_remains(self.folder, self.attempt)
        if remains is None and self.folder.has_writer():  # The run may be on its way aside.
            return None
        if remains is None or remains.is_taken_over:
            return ExitCode.ARRIVED
        targets = self.targets(remains.folder)
        following, self.following = self.following, None
        code = settle(remains, targets, self.timeout, following, _show_life)
        return ExitCode.MISTAKE if code is not None and len(targets) < self.wanted else code


def main() -> ExitCode:
    # A scheduler signals every process of the job, and this one must see the trainer out.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # So does a tracker's Stop button, through its SDK.
    order = from_line(sys.stdin.buffer.readline())
    _show_life()
    if isinstance(order, Deliver):
        return _deliver(order)
    notes = filter(None, (read_note(Path(path)) for path in order.notes))
    return _work_off(_task_of_note(folder, note, order) for folder, note in notes)


def _deliver(order: Deliver) -> ExitCode:
    for ordered in order.targets:
        if ordered.holder:
            keep_for(BACKENDS.named(ordered.name), ordered.location, ordered.holder)
    named = [(_as_target(ordered), ordered.destination) for ordered in order.targets]
    targets = _built(target for target, destination in named if order.follows or target.destination == destination)
    task = Task(RunFolder(order.folder), order.attempt, lambda _: targets, len(order.targets), order.timeout)
    if order.follows is not None:
        task.following = _follow(task.folder, order.run_id, targets, order.follows)
    return _work_off([task])


def _follow(folder: RunFolder, run_id: str, targets: list[Target], parent: int) -> Sync | None:
    """Keep up with a run until its logger has closed it, or has died. Returns the sync, if that may finish the run."""
    sync = None
    while os.getppid() == parent:
        _show_life()
        found_id = _run_in(folder)
        if found_id == run_id and sync is None:
            sync = Sync(folder, targets)
            sync.follow()
        if found_id is not None and (found_id != run_id or not folder.has_writer()):
            break
        time.sleep(FOLLOW_POLL)  # A logger makes its folder again if that is gone.
    if sync is not None and (_run_in(folder) != run_id or folder.has_writer()):
        sync.stop()
        return None
    return sync


def _run_in(folder: RunFolder) -> str | None:
    with suppress(FileNotFoundError):
        if (folder.path / "writer.lock").exists():
            return folder.read_manifest().id
    return None


def _work_off(tasks: Iterable[Task]) -> ExitCode:
    """Try each task in turn, until all are done, or none has got anywhere for a while."""
    waiting, worst = deque(tasks), ExitCode.ARRIVED
    deadline = time.monotonic() + PATIENCE
    while waiting and time.monotonic() < deadline:
        _show_life()
        task = waiting.popleft()
        code = task.try_once()
        if code is None:
            waiting.append(task)
            time.sleep(FOLLOW_POLL)
        elif code is ExitCode.ARRIVED:
            deadline = time.monotonic() + PATIENCE
        else:
            worst = code
    return ExitCode.LEFT if waiting else worst


def _task_of_note(folder: RunFolder, note: Note, order: Settle) -> Task:
    """The attempt's folder gives the targets, its note vouches for them, and the credentials are a later job's."""

    def targets(home: RunFolder) -> list[Target]:
        if not (is_own(home.path) and is_own(home.path / "run.json")):
            return []
        manifest = home.read_manifest()
        for stored in manifest.backends:
            # This environment is that of another job, and a tracker's id in it is for that one.
            for variable in BACKENDS.named(stored.backend).id_options.values():
                os.environ.pop(variable or "", None)
        begun = CursorStore(home, manifest.id).read_all()
        named = [configured_stored_target(stored, {}, begun) for stored in manifest.backends]
        own = [target for target in named if target.destination in note.destinations]
        return _built(each for each in own if may_get_credentials_of(order.servers, default_options(each.name), each))

    return Task(folder, note.attempt, targets, len(note.destinations), TIMEOUT)


def _as_target(ordered: OrderedTarget) -> Target:
    return Target(ordered.name, BACKENDS.named(ordered.name), ordered.options, ordered.location, twin=ordered.twin)


def _built(targets: Iterable[Target]) -> list[Target]:
    built = []
    for target in targets:
        for variable in target.kind._process_variables:  # They lead to an SDK's helper, which dies with the job.
            os.environ.pop(variable, None)
        try:
            target.build()
        except MISTAKES as error:
            tell(describe(error))
        else:
            built.append(target)
    return built


def _show_life() -> None:
    """End this process unless this is called again in time, as it is not on a mount that hangs."""
    faulthandler.dump_traceback_later(HUNG_AFTER, exit=True)


if __name__ == "__main__":
    sys.exit(main())
