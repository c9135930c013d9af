"""Train or evaluate the experiment that an options file describes.

Flags after the file override its keys, as in `--optimizer.lr 1e-3`. Exit code: 0 when it is done; 1 when the run
failed; 2 for a mistake in the options; 130 or 143 after SIGINT or SIGTERM.
"""

import argparse
import signal
import sys
import traceback

from trackhub.support.notices import tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("options", metavar="OPTIONS.yaml", help="the options file")
    parser.add_argument("overrides", nargs=argparse.REMAINDER, metavar="--KEY VALUE", help="a dotted key and its value")
    parser.usage = "%(prog)s OPTIONS.yaml [--KEY VALUE ...]"


def run(arguments: argparse.Namespace) -> int:
    if {"-h", "--help"} & set(arguments.overrides):  # argparse leaves alone whatever follows the file.
        arguments.parser.print_help()
        return 0

    from trackhub.experiment.mistakes import OptionsError
    from trackhub.experiment.runner import run_experiment

    # Dying of the signal would leave view.html saying that the run goes on.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        run_experiment(arguments.options, arguments.overrides)
    except OptionsError as error:
        tell(str(error))
        return 2
    except Exception:  # `main` would take a ValueError of the user's own code for a mistake in the command.
        traceback.print_exc()
        return 1
    finally:
        signal.signal(signal.SIGTERM, earlier)
    return 0
