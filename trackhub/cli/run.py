"""Train or evaluate the experiment that an options file describes.

Flags after the file override its keys, as in `--optimizer.lr 1e-3`. Exit code: 0 when it is done; 1 when the run
failed; 2 for a mistake in the options; 130 or 143 after SIGINT or SIGTERM.
"""

import argparse
import signal
import sys
import traceback

from trackhub.options.errors import OptionsError
from trackhub.support.notices import tell
from trackhub.support.shutdown import Participant, Stage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("options", metavar="OPTIONS.yaml", help="the options file")
    parser.add_argument("overrides", nargs=argparse.REMAINDER, metavar="--KEY VALUE", help="a dotted key and its value")
    parser.usage = "%(prog)s OPTIONS.yaml [--KEY VALUE ...]"


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit code."""
    if {"-h", "--help"} & set(arguments.overrides):  # argparse leaves alone whatever follows the file.
        arguments.parser.print_help()
        return 0

    from trackhub.experiment.runner import run_experiment  # It loads torch, which `--help` need not wait for.

    try:
        with Participant(Stage.UNWIND, _exit_as_terminated):
            run_experiment(arguments.options, arguments.overrides)
    except OptionsError as error:
        tell(str(error))
        return 2
    except Exception:  # `main` would take a ValueError of the user's own code for a mistake in the command.
        traceback.print_exc()
        return 1
    return 0


def _exit_as_terminated() -> None:
    """Leave by an exception. Dying of the signal would leave view.html saying that the run goes on."""
    sys.exit(128 + signal.SIGTERM)
