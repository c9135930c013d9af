"""Write one HTML page of runs' curves, params, text, images and histograms. It works offline."""

import argparse

from trackhub.cli.reading import add_selection_arguments, choose_runs
from trackhub.support.paths import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_selection_arguments(parser)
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
    chosen = choose_runs(arguments, warn=False)
    print(replace_file(output, [render_page(chosen.runs, views)], "--output"))
    return chosen.exit_code
