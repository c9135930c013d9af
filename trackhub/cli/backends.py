"""List the backends that entry points offer, and what each lacks to work."""

import argparse

from trackhub.cli.common import print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> int:
    """Print the list. Returns the exit code."""
    from trackhub.backends.discovery import BACKENDS
    from trackhub.support.plugins import provider

    rows = []
    for name, entries in BACKENDS.offered().items():
        rows.append({"backend": name, "package": ", ".join(map(provider, entries)), "state": _state_of(name)})
    if arguments.json:
        print_json(rows)
    else:
        print_table(rows)
    return 0


def _state_of(name: str) -> str:
    """Return "ready", or what keeps the backend from working."""
    from trackhub.backends.base import missing_packages
    from trackhub.backends.discovery import BACKENDS

    try:
        missing = missing_packages(BACKENDS.named(name))
    except (ImportError, TypeError, ValueError) as error:
        return f"broken: {error}"
    return f"needs: pip install {' '.join(missing)}" if missing else "ready"
