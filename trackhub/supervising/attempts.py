"""The attempts that a command's processes make, and what is added to them: the rest of the output, and an ending."""

import codecs
import json
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from trackhub.capture.console.transcript import Transcript
from trackhub.delivery.notes import note_of
from trackhub.delivery.settling import find_remains
from trackhub.journal.console import ConsoleLog, add_missing_lines
from trackhub.journal.encoding import encode
from trackhub.journal.folder import RunFolder
from trackhub.journal.records import End, Entry, Failure
from trackhub.supervising.relay import Message, Output
from trackhub.support.notices import tell
from trackhub.support.secrets import Masker
from trackhub.support.waiting import wait_until

GRACE = 10.0
"""How long after an attempt's end the command's output and exit code still count as that attempt's."""
DELIVERY_WAIT = 20.0
CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS)
REASONS: dict[int, str] = {
    **{number: f"the command crashed: {signal.strsignal(number)}" for number in CRASHES},
    signal.SIGKILL: "the command was killed outright, as when memory or a time limit runs out",
}


@dataclass
class _Attempt:
    folder: RunFolder
    id: str
    pid: int
    watchdog: list[int]
    """The pipe that its watchdog waits on. While we hold it too, the trackers are told no status."""
    log: ConsoleLog = field(default_factory=lambda: ConsoleLog({}))
    seen_at: float = field(default_factory=time.monotonic)
    """When it was last found open."""


class Attempts:
    """Follows each attempt from its message until shortly after its end. One thread uses it at a time."""

    def __init__(self) -> None:
        self.count = 0
        self._open: list[_Attempt] = []
        self._transcript = Transcript()
        self._decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in range(2)]
        self._secrets: dict[str, Any] = {}
        self._notes: list[Path] = []
        """Those of the dead attempts, which their watchdogs remove once the trackers have the rest."""

    def hear(self, news: Sequence[Output | Message]) -> None:
        """Take in what the relay has heard, and settle the attempts that ended a while ago."""
        writes = []
        for item in news:
            if isinstance(item, Output):
                writes.append((item.stream, self._decoders[item.stream].decode(item.content)))
                continue
            self._write(writes)
            writes = []
            with suppress(ValueError):  # Its sender was killed halfway.
                self._hear_message(json.loads(item.content), item.descriptors)
        self._write(writes)
        for attempt in self._open.copy():
            if attempt.folder.has_writer():
                attempt.seen_at = time.monotonic()
            elif time.monotonic() > attempt.seen_at + GRACE:
                self._settle(attempt)

    def _write(self, writes: list[tuple[int, str]]) -> None:
        if writes and self._transcript.logs:
            self._transcript.write(writes)

    def _hear_message(self, message: dict[str, Any], descriptors: list[int]) -> None:
        if "secrets" in message:
            name = str(hash(str(message["secrets"])))
            if name not in self._secrets:
                self._secrets[name] = message["secrets"]
                self._transcript.learn_secrets(self._secrets)
            return
        self.count += 1
        if "attempt" not in message:  # A guest has no console, and no say in the status.
            return
        new = _Attempt(RunFolder(message["folder"]), message["attempt"], message["pid"], descriptors)
        for attempt in self._open.copy():
            if attempt.folder.path == new.folder.path or not attempt.folder.has_writer():
                self._settle(attempt)
        self._open.append(new)
        if message["console"]:
            self._transcript.write([], settles=True)
            self._transcript.logs.append(new.log)

    def end(self, pid: int, code: int, is_interrupted: Callable[[], bool]) -> None:
        """Hear how the command has ended, and wait a while for the delivery of what its dead attempts have left."""
        self._notes.clear()
        for attempt in self._open.copy():
            # A script may succeed after a training in it has crashed.
            self._settle(attempt, code if code or attempt.pid == pid else None)
        wait_until(lambda: is_interrupted() or not any(map(os.path.exists, self._notes)), DELIVERY_WAIT)

    def _settle(self, attempt: _Attempt, code: int | None = None) -> None:
        self._open.remove(attempt)
        try:
            self._complete(attempt, code)
        except (OSError, ValueError) as error:
            tell(f"the command's output and status could not be added to {attempt.folder.path}: {error}")
        finally:
            for descriptor in attempt.watchdog:
                os.close(descriptor)

    def _complete(self, attempt: _Attempt, code: int | None) -> None:
        if attempt.log in self._transcript.logs:
            self._transcript.write([], settles=True)
            self._transcript.leave(attempt.log, "")
        remains = find_remains(attempt.folder, attempt.id)
        if remains is None or (remains.attempt.end is None and not remains.later and _is_alive(attempt.pid)):
            return
        add_missing_lines(remains.folder, attempt.id, Masker(settings=self._secrets).output(attempt.log.text()))
        if remains.attempt.end is None and not remains.later:
            if code is not None:
                _append(remains.folder.segment(remains.attempt.number), _ending(code))
            note = note_of(attempt.folder.path, attempt.id) if attempt.watchdog else None
            self._notes += [note] if note else []


def _is_alive(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def _ending(code: int) -> list[Entry]:
    """Return the records for an exit code. A shell gives 128 more than the number of a signal."""
    now, number = time.time(), -code if code < 0 else code - 128
    if not code:
        return [End(now, "finished")]
    if number in REASONS:
        name, reason = signal.Signals(number).name, REASONS[number]
        return [
            Failure(now, name, reason, f"{name}: {reason}\n"),
            End(now, "failed" if number in CRASHES else "killed"),
        ]
    if code < 0 or 0 < number < signal.SIGSYS:
        return [End(now, "killed")]
    return [Failure(now, "SystemExit", str(code), f"SystemExit: {code}\n"), End(now, "failed")]


def _append(log: Path, records: list[Entry]) -> None:
    """Write on in a dead process's log, which may end inside a line."""
    with log.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write((b"" if file.read(1) == b"\n" else b"\n") + encode(records))
        file.flush()
        os.fsync(file.fileno())
