"""The command's entry point. Only the module of the chosen subcommand is imported, so that `--help` is quick."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Any

import trackhub

COMMANDS = {
    "run": "Train or evaluate the experiment that an options file describes.",
    "exec": "Run any command with its wandb and its SummaryWriter recorded.",
    "ls": "List runs, with each one's status, step, labels and delivery.",
    "watch": "Show a live table of runs, and report it when one diverges, stalls or ends.",
    "show": "Show a run's labels, status, origin, params and delivery.",
    "label": "Change runs' names, projects, groups, notes and tags.",
    "report": "Write one HTML page of runs' curves, params and media.",
    "serve": "Show runs live in a browser.",
    "compare": "Rank runs, or groups of runs, by their best or last values.",
    "export": "Write the points of runs' curves as CSV, JSON Lines or Parquet.",
    "import": "Import runs from another tracker's files or server.",
    "sync": "Send trackers what they are missing of a run, or replay the run into a new one.",
    "prune": "Free the space of older artifacts that every tracker has received.",
    "backends": "List the backends, what each lacks to work, and where each setting comes from.",
}
"""What `trackhub --help` lists. A command's module has `add_arguments` and `run`, and its docstring is its help."""
MISTAKES = (ValueError, OSError, ImportError)
"""What a wrong command, file or installation raises. Anything else is a bug of ours, and keeps its traceback."""
OVERWRITTEN = (
    "trackhub: the unrelated package that PyPI calls trackhub has overwritten files of this one. To restore them: "
    "pip uninstall trackhub && pip install --force-reinstall --no-deps path/to/your/clone"
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    if "HubLogger" not in dir(trackhub):
        print(OVERWRITTEN, file=sys.stderr)
        return 2
    words = sys.argv[1:] if argv is None else argv
    if list(words[:1]) == ["--version"]:
        from importlib.metadata import version

        print(f"trackhub {version('trackhub-ml')}")
        return 0
    name = words[0] if words and words[0] in COMMANDS else _main_parser().parse_args(words[:1]).command
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name must not end a command whose terminal cannot show it.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = command_parser(name).parse_args(words[1:])
        with nullcontext() if name in ("run", "exec") else _plain_warnings():
            return int(arguments.command(arguments))
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except MISTAKES as error:
        from trackhub.support.notices import tell

        tell(str(error))
        return 2
    except KeyboardInterrupt:
        return 130


def _main_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="trackhub", description="Log once, deliver anywhere.")
    parser.add_argument("--version", action="store_true", help="print the version, and exit")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    return parser


def command_parser(name: str) -> argparse.ArgumentParser:
    """Import a command's module, and return the parser of its arguments."""
    module = import_module("trackhub.cli.import_" if name == "import" else f"trackhub.cli.{name}")
    parser = argparse.ArgumentParser(prog=f"trackhub {name}", description=module.__doc__)
    module.add_arguments(parser)
    parser.set_defaults(command=module.run, parser=parser)
    return parser


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Print each of our warnings once, and without a line of code: only `run` has any of the user's to point at."""
    from trackhub.support.notices import TrackhubWarning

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
