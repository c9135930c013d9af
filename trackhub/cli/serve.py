"""Show runs live in a browser. The server only reads, listens on loopback, and needs the token that it prints."""

import argparse
import socket
from contextlib import suppress

from trackhub.cli.reading import add_runs_argument
from trackhub.cli.report import add_view_argument, views_of
from trackhub.report.access import LOOPBACK, Access
from trackhub.report.live import Library
from trackhub.support.notices import tell

DEFAULT_PORT = 6116
HIGHEST_PORT = 65535
PORTS_TRIED = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_runs_argument(parser)
    parser.add_argument("--port", type=int, help=f"default: {DEFAULT_PORT}, or the next that is free")
    add_view_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    """Print the address, and serve until Ctrl-C."""
    try:
        from trackhub.report import server
    except ModuleNotFoundError as error:
        raise ImportError(f"serve needs {error.name}: pip install starlette uvicorn") from None

    library = Library(arguments.runs, views_of(arguments))
    with _listener(arguments.port) as listener:
        port = listener.getsockname()[1]
        access = Access.at(port, library.roots)
        print(f"http://{LOOPBACK}:{port}/?token={access.token}", flush=True)
        tell(f"from another machine, first run: ssh -N -L {port}:{LOOPBACK}:{port} {socket.gethostname()}")
        server.create_server(server.create_app(library, access)).run([listener])
    return 0


def _listener(port: int | None) -> socket.socket:
    if port is None:
        for usual in range(DEFAULT_PORT, DEFAULT_PORT + PORTS_TRIED):  # In order, so that a restart gets the same one.
            with suppress(OSError):
                return socket.create_server((LOOPBACK, usual))
        port = 0  # Any that is free.
    if not 0 <= port <= HIGHEST_PORT:
        raise ValueError(f"--port takes a number from 0 to {HIGHEST_PORT}")
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise OSError(f"port {port} cannot be used ({error.strerror}): choose another with --port") from None
