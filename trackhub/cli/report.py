"""Write one HTML page of runs' curves, params and media. It works offline."""

import argparse

from trackhub.analysis.goals import Goal
from trackhub.analysis.output import replace_file
from trackhub.cli.reading import add_metric_argument, add_selection_arguments, choose_runs
from trackhub.report.page import PageOptions, checked_views, render_page
from trackhub.support.paths import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_selection_arguments(parser)
    parser.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: %(default)s")
    add_view_argument(parser)
    add_metric_argument(parser)
    parser.add_argument(
        "--include-private", action="store_true", help="also show each run's folder, command, host and traceback"
    )


def add_view_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--view`."""
    parser.add_argument(
        "--view", action="append", metavar="KEY+KEY", help="a first panel of these keys or patterns; repeatable"
    )


def views_of(arguments: argparse.Namespace) -> list[list[str]]:
    """Return the keys of each `--view`."""
    return checked_views([view.split("+") for view in arguments.view or ()], "--view")


def run(arguments: argparse.Namespace) -> int:
    """Write the page and print its path. Returns the exit code."""
    output = user_path(arguments.output, "--output")
    goals = [Goal.parse(text) for text in arguments.metric or ()]
    options = PageOptions(views_of(arguments), goals, arguments.include_private)
    chosen = choose_runs(arguments, warn=False)  # Reading the media warns, and of missing files too.
    print(replace_file(output, [render_page(chosen.runs, options)], "--output"))
    return chosen.exit_code
