"""Passing on a command's output, and hearing it and the messages of its processes in the order in which they come."""

import errno
import os
import select
import socket
import subprocess
import termios
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

from trackhub.support.supervisor import TIMEOUT

BLOCK = 1 << 16
READS_TO_DRAIN = 64
LAST_OUTPUT_WAIT = 0.05


class Output(NamedTuple):
    """Some bytes of the command's stdout, which is stream 0, or of its stderr."""

    stream: int
    content: bytes


class Message(NamedTuple):
    """What `supervisor.report` has sent."""

    content: bytes
    descriptors: list[int]


class Relay:
    """Gives the command a terminal for each stream that has one here, and a pipe for any other.

    Its thread runs from `start` until `stop`, and puts all that it hears into `heard`.
    """

    def __init__(self) -> None:
        self.heard: SimpleQueue[Output | Message] = SimpleQueue()
        self._outlets: dict[int, int] = {}
        """Our own stream, by the end that we read."""
        output = self._channel_to(1)
        is_shared = os.path.sameopenfile(1, 2)  # One channel keeps the order of the two.
        self.childs_ends = output, output if is_shared else self._channel_to(2)
        # A socket's path must be short, which TMPDIR often is not.
        home = "/tmp" if os.access("/tmp", os.W_OK) else os.environ.get("TMPDIR", ".")
        self.address = os.path.abspath(f"{home}/trackhub-{os.urandom(8).hex()}/exec")
        os.mkdir(os.path.dirname(self.address), 0o700)
        self._server = socket.create_server(self.address, family=socket.AF_UNIX)
        self._stopped, self._stopper = os.pipe()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self.follow_size()

    def _channel_to(self, outlet: int) -> int:
        ours, childs = os.openpty() if os.isatty(outlet) else os.pipe()
        if os.isatty(outlet):  # The real terminal translates the line ends.
            modes = termios.tcgetattr(childs)
            modes[1] &= ~termios.OPOST
            termios.tcsetattr(childs, termios.TCSANOW, modes)
        self._outlets[ours] = outlet
        return childs

    def follow_size(self) -> None:
        """Give the command's terminals the size of ours."""
        for channel, outlet in self._outlets.copy().items():
            with suppress(termios.error):
                termios.tcsetwinsize(channel, termios.tcgetwinsize(outlet))

    def start(self) -> None:
        """Begin, once the command has its ends."""
        for descriptor in set(self.childs_ends):
            os.close(descriptor)
        self._thread.start()

    def stop(self) -> None:
        """Pass on what is left. Processes that outlive the command get `cat` in our place."""
        os.close(self._stopper)
        if self._thread.is_alive():
            self._thread.join()
        self._server.close()
        with suppress(OSError):
            os.unlink(self.address)
            os.rmdir(os.path.dirname(self.address))

    def _run(self) -> None:
        while True:
            ready = select.select([*self._outlets, self._server.fileno(), self._stopped], [], [])[0]
            self._drain(1 if set(ready) <= set(self._outlets) else READS_TO_DRAIN)
            if self._server.fileno() in ready:
                self._take_message()
            elif self._stopped in ready:
                break
        self._drain(READS_TO_DRAIN, LAST_OUTPUT_WAIT)
        for channel, outlet in self._outlets.items():
            with suppress(OSError):
                subprocess.Popen(["cat"], stdin=channel, stdout=outlet, stderr=subprocess.DEVNULL).returncode = 0

    def _drain(self, reads: int, wait: float = 0) -> None:
        for _ in range(reads):
            ready = select.select(list(self._outlets), [], [], wait)[0] if self._outlets else []
            if not ready:
                return
            for channel in ready:
                self._pass_on(channel)

    def _pass_on(self, channel: int) -> None:
        outlet, content = self._outlets[channel], b""
        with suppress(OSError):  # That is how a terminal ends.
            content = os.read(channel, BLOCK)
        self.heard.put(Output(outlet - 1, content))
        if not content or not _write(outlet, content):
            del self._outlets[channel]
            os.close(channel)

    def _take_message(self) -> None:
        with suppress(OSError), self._server.accept()[0] as connection:
            connection.settimeout(TIMEOUT)
            _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            self.heard.put(Message(b"".join(iter(lambda: connection.recv(BLOCK), b"")), descriptors))


def _write(outlet: int, content: bytes) -> bool:
    """Return False if the reader has gone, which the command must notice too. A full disk costs only the text."""
    while content:
        try:
            content = content[os.write(outlet, content) :]
        except BlockingIOError:
            select.select([], [outlet], [])
        except OSError as error:
            return error.errno != errno.EPIPE
    return True
