"""Write one HTML page of runs' curves, params, text, images and histograms. It works offline."""

import argparse

from trackhub.cli.reading import add_runs_argument, read_runs_at
from trackhub.support.paths import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_runs_argument(parser)
    parser.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: %(default)s")
    parser.add_argument(
        "--view", action="append", metavar="KEY+KEY", help="a panel to show first, with these keys overlaid; repeatable"
    )


def run(arguments: argparse.Namespace) -> int:
    """Write the page and print its path. Returns the exit code."""
    from trackhub.analysis.output import replace_file
    from trackhub.report.page import checked_views, render_page

    output = user_path(arguments.output, "--output")
    views = checked_views([view.split("+") for view in arguments.view or ()], "--view")
    runs, exit_code = read_runs_at(arguments.runs)
    print(replace_file(output, [render_page(runs, views)], "--output"))
    return exit_code
