"""Show a live table of runs, and report it when one diverges, stalls or ends."""

import argparse
import math
import time

from trackhub.analysis.alerts import Alerts, command_sender, webhook_sender
from trackhub.analysis.watching import DEFAULT_EVENTS, Triggers, Watch
from trackhub.cli.board import Board
from trackhub.cli.reading import add_runs_argument

SOME_NOT_REPORTED = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_runs_argument(parser)
    parser.add_argument("--on", action="append", metavar="EVENTS", help=f"default: {DEFAULT_EVENTS}")
    parser.add_argument(
        "--exec",
        action="append",
        metavar="COMMAND",
        help="a shell command for each event; it gets $WATCH_EVENT, _RUN, _PATH, _STEP and _MESSAGE",
    )
    parser.add_argument("--webhook", action="append", metavar="URL", help="an address to post each event to, as JSON")
    parser.add_argument("--key", action="append", metavar="PATTERN", help="values to show (default: a loss, a score)")
    parser.add_argument("--interval", type=float, default=2.0, metavar="SECONDS", help="default: %(default)s")
    parser.add_argument("--once", action="store_true", help="look once, and exit")


def run(arguments: argparse.Namespace) -> int:
    """Watch until the named runs have ended, or for a folder of runs until Ctrl-C. Returns the exit code."""
    if not 0 < arguments.interval < math.inf:
        raise ValueError("--interval takes a number of seconds above 0")
    watch = Watch(arguments.runs, Triggers.parse(arguments.on or [DEFAULT_EVENTS]))
    senders = [*map(command_sender, arguments.exec or ()), *map(webhook_sender, arguments.webhook or ())]
    all_alerts = list(map(Alerts, senders))
    with Board(arguments.key, is_live=not arguments.once) as board:
        while True:
            for event in watch.look():
                for alerts in all_alerts:
                    alerts.put(event)
                board.announce(event)
            board.show(list(watch.runs.values()))
            if arguments.once or watch.is_over:
                break
            time.sleep(arguments.interval)
    for alerts in all_alerts:
        alerts.close()
    return SOME_NOT_REPORTED if any(alerts.failures for alerts in all_alerts) else 0
