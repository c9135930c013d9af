"""Write one HTML page of runs' curves, params and media. It works offline."""

import argparse

from trackhub.cli.reading import add_metric_argument, add_selection_arguments, add_view_argument, choose_runs, views_of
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


def run(arguments: argparse.Namespace) -> int:
    """Write the page and print its path. Returns the exit code."""
    from trackhub.analysis.goals import Goal
    from trackhub.analysis.output import replace_file
    from trackhub.report.page import PageOptions, render_page

    output = user_path(arguments.output, "--output")
    goals = [Goal.parse(text) for text in arguments.metric or ()]
    options = PageOptions(views_of(arguments), goals, arguments.include_private)
    chosen = choose_runs(arguments, warn=False)  # Reading the media warns, and of missing files too.
    print(replace_file(output, [render_page(chosen.runs, options)], "--output"))
    return chosen.exit_code
