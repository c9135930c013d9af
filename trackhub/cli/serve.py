"""Show runs live in a browser. The server only reads, listens on loopback, and needs the token that it prints."""

import argparse
import secrets
import socket

from trackhub.cli.reading import add_runs_argument
from trackhub.cli.report import add_view_argument, views_of
from trackhub.report.live import Library
from trackhub.support.notices import tell

DEFAULT_PORT = 6116
HIGHEST_PORT = 65535


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_runs_argument(parser)
    parser.add_argument("--port", type=int, help=f"default: {DEFAULT_PORT}, or a free one if that is taken")
    add_view_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    """Print the address, and serve until Ctrl-C."""
    try:
        from trackhub.report import server
    except ModuleNotFoundError as error:
        raise ImportError(f"serve needs {error.name}: pip install starlette uvicorn") from None

    library = Library(arguments.runs, views_of(arguments))
    token = secrets.token_urlsafe(24)
    with _listener(arguments.port) as listener:
        port = listener.getsockname()[1]
        print(f"http://{server.LOOPBACK}:{port}/?token={token}", flush=True)
        tell(f"from another machine, first run: ssh -N -L {port}:{server.LOOPBACK}:{port} {socket.gethostname()}")
        server.create_server(server.create_app(library, token)).run([listener])
    return 0


def _listener(port: int | None) -> socket.socket:
    from trackhub.report.server import listen

    if port is not None and not 0 <= port <= HIGHEST_PORT:
        raise ValueError(f"--port takes a number from 0 to {HIGHEST_PORT}")
    try:
        return listen(DEFAULT_PORT if port is None else port)
    except OSError as error:
        if port is None:
            return listen(0)
        raise OSError(f"port {port} cannot be used ({error.strerror}): choose another with --port") from None
