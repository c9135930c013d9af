"""List the backends that entry points offer, what each lacks to work, and where each setting comes from."""

import argparse

from trackhub.backends.discovery import BACKENDS
from trackhub.cli.common import print_json
from trackhub.cli.tables import print_table
from trackhub.delivery.configured import checked_options, chosen_backends, warn_of_unknown_backends
from trackhub.settings import Setting, read_settings
from trackhub.support.plugins import provider
from trackhub.support.requirements import missing_packages
from trackhub.support.secrets import Masker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--settings", action="store_true", help="only the settings, which --json otherwise leaves out")


def run(arguments: argparse.Namespace) -> int:
    """Print the list. Returns the exit code."""
    show = print_json if arguments.json else print_table
    if arguments.settings:
        show(_setting_rows())
        return 0
    show(_backend_rows())
    if not arguments.json:
        print()
        print_table(_setting_rows())
    return 0


def _backend_rows() -> list[dict[str, str]]:
    rows = []
    for name, entries in BACKENDS.offered().items():
        rows.append({"backend": name, "package": ", ".join(map(provider, entries)), "state": _state_of(name)})
    return rows


def _setting_rows() -> list[dict[str, object]]:
    """Return each setting in force, masked, with its source. A mistake in one raises."""
    settings = read_settings()
    listed = {
        "root": settings.root,
        "project": settings.project,
        "backends": Setting(", ".join(chosen_backends(settings)) or None, settings.backends.source),
        "delivery": settings.delivery,
        "provenance": settings.provenance,
        "console": settings.console,
    }
    warn_of_unknown_backends(settings)
    for backend in sorted(settings.options.keys() & BACKENDS.offered().keys()):
        listed |= {f"{backend}.{option}": setting for option, setting in checked_options(backend, settings).items()}
    masker = Masker(settings={name: setting.value for name, setting in listed.items()})
    return [
        {"setting": name, "value": masker.value(value, name.rpartition(".")[2]), "source": source}
        for name, (value, source) in listed.items()
    ]


def _state_of(name: str) -> str:
    """Return "ready", or what keeps the backend from working."""
    try:
        missing = missing_packages(BACKENDS.named(name).requires)
    except (ImportError, TypeError, ValueError) as error:
        return f"broken: {error}"
    return f"needs: pip install {' '.join(missing)}" if missing else "ready"
