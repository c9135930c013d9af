"""List the backends that entry points offer, and what each lacks to work."""

import argparse

from trackhub.cli.common import print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> int:
    from trackhub.backends.base import missing_packages
    from trackhub.backends.discovery import BACKENDS
    from trackhub.support.plugins import provider

    rows = []
    for name, entries in BACKENDS.offered().items():
        try:
            missing = " ".join(missing_packages(BACKENDS.named(name)))
            state = f"needs: pip install {missing}" if missing else "ready"
        except (ImportError, TypeError, ValueError) as error:
            state = f"broken: {error}"
        rows.append({"backend": name, "package": ", ".join(map(provider, entries)), "state": state})
    (print_json if arguments.json else print_table)(rows)
    return 0
