"""Run any command with its wandb and its SummaryWriter recorded, and delivered to the backends of the settings.

Exit code: the command's own; 126 if it cannot be run, and 127 if it is not found.
"""

from __future__ import annotations

import argparse
import os
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from trackhub.compat.startup.sitecustomize import variables_for_children
from trackhub.support import supervisor

if TYPE_CHECKING:
    from trackhub.supervising.attempts import Attempts
    from trackhub.supervising.relay import Relay

INTERVAL = 0.2
LONGEST_PAUSE = 60.0
"""Between two searches for processes that are not recorded. The first ones come sooner."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="the command and its arguments")
    parser.usage = "%(prog)s -- COMMAND [ARGUMENT ...]"


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit code."""
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise ValueError("name a command, as in: trackhub exec -- python train.py")
    if os.name != "posix":
        raise ValueError("exec needs Linux or macOS: call trackhub.compat.install() at the top of the script")
    from trackhub.supervising import command
    from trackhub.supervising.relay import Relay

    relay = Relay()
    environment = {**os.environ, **variables_for_children(os.environ), supervisor.VARIABLE: relay.address}
    environment.setdefault("PYTHONFAULTHANDLER", "1")  # A crash then shows its line of Python.
    try:
        child = command.start(words, environment, relay)
    except OSError as error:
        relay.stop()
        _tell(f"cannot run {words[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    relay.start()
    listener = _Listener(relay)
    code = command.wait(child, relay)
    relay.stop()
    attempts = listener.stop()
    if attempts is None or not attempts.count:
        _tell("no run was recorded on this machine: the command made none, or its Python did not get our PYTHONPATH")
    else:
        attempts.end(child.pid, code, command.is_interrupted)
    return command.end_like(code)


class _Listener:
    """Hands what the relay hears to `Attempts`, on a thread of its own, so that the output never waits for a disk."""

    def __init__(self, relay: Relay) -> None:
        self._heard = relay.heard
        self._attempts: Attempts | None = None
        self._complaints: set[str] = set()
        self._pause = 0.5
        self._search_at = time.monotonic() + self._pause
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> Attempts | None:
        self._stopped.set()
        self._thread.join()
        return self._attempts

    def _run(self) -> None:
        from trackhub.supervising.relay import Message

        is_last = False
        while not is_last:
            is_last = self._stopped.wait(INTERVAL)
            news = [self._heard.get() for _ in range(self._heard.qsize())]
            try:
                if self._attempts is None and any(isinstance(item, Message) for item in news):
                    from trackhub.supervising.attempts import Attempts  # A command's start need not wait for it.

                    self._attempts = Attempts()
                if self._attempts is not None:
                    self._attempts.hear(news)
                if not is_last and time.monotonic() > self._search_at:
                    self._search_for_strays()
            except Exception as error:  # Whatever goes wrong here, the command goes on.
                _tell(f"some of the command's output could not be kept: {error!r}")

    def _search_for_strays(self) -> None:
        from trackhub.supervising.strays import complaints

        self._pause = min(1.5 * self._pause, LONGEST_PAUSE)
        self._search_at = time.monotonic() + self._pause
        for complaint in set(complaints()) - self._complaints:
            self._complaints.add(complaint)
            _tell(complaint)


def _tell(message: str) -> None:
    """Print as `notices.tell` does, whose imports would add to the time of each command."""
    with suppress(OSError):
        os.write(2, f"trackhub: {message}\n".encode(errors="backslashreplace"))
