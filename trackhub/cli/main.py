"""The command's entry point. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

from trackhub.cli import backends, compare, export, import_, label, ls, prune, report, run, serve, show, sync, watch
from trackhub.support.notices import TrackhubWarning, tell

COMMANDS = (run, ls, watch, show, label, report, serve, compare, export, import_, sync, prune, backends)
MISTAKES = (ValueError, OSError, ImportError)
"""What a wrong command, file or installation raises. Anything else is a bug of ours, and keeps its traceback."""


def name_of(command: ModuleType) -> str:
    """Return what a command is typed as. A module cannot be called `import`."""
    return command.__name__.rpartition(".")[2].removesuffix("_")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    parser = argparse.ArgumentParser(prog="trackhub", description="Log once, deliver anywhere.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        summary = (command.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name_of(command), help=summary, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(command=command.run, parser=subparser)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:  # argparse would show the usage of `trackhub` itself, which names no flag.
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name must not end a command whose terminal cannot show it.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with nullcontext() if arguments.command is run.run else _plain_warnings():
            return int(arguments.command(arguments))
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except MISTAKES as error:
        tell(str(error))
        return 2
    except KeyboardInterrupt:
        return 130


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Print each of our warnings once, and without a line of code: only `run` has any of the user's to point at."""
    usual_format = warnings.formatwarning
    seen: set[str] = set()

    def format_warning(message: Warning | str, category: type[Warning], *place: Any, **options: Any) -> str:
        if not issubclass(category, TrackhubWarning):
            return usual_format(message, category, *place, **options)
        if str(message) in seen:
            return ""
        seen.add(str(message))
        return f"trackhub: {message}\n"

    warnings.formatwarning = format_warning
    try:
        yield
    finally:
        warnings.formatwarning = usual_format
