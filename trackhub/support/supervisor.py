"""What a process tells the `trackhub exec` above it. Messages go through a socket, since they can hold secrets."""

import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress

VARIABLE = "_TRACKHUB_EXEC"
TIMEOUT = 2.0


def report(message: Mapping[str, object], descriptors: Sequence[int] = ()) -> bool:
    """Send a message with some open files, and wait until it is taken. Returns False if no such parent is there."""
    address = os.environ.get(VARIABLE)
    if address is None:
        return False
    import json

    with suppress(OSError, TypeError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TIMEOUT)
        connection.connect(address)
        socket.send_fds(connection, [b" "], descriptors)
        connection.sendall(json.dumps(message, default=str, skipkeys=True).encode())
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
        return True
    return False
