"""Write one HTML page of runs' curves, params, text, images and histograms. It works offline."""

import argparse

from trackhub.cli.common import runs_at


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders, or folders that hold some")
    parser.add_argument("-o", "--output", default="report.html", metavar="FILE", help="default: %(default)s")
    parser.add_argument(
        "--view", action="append", metavar="KEY+KEY", help="a panel to show first, with these keys overlaid; repeatable"
    )


def run(arguments: argparse.Namespace) -> int:
    from trackhub.report.page import write_report

    views = [view.split("+") for view in arguments.view or ()]
    print(write_report([folder.path for folder in runs_at(arguments.runs)], arguments.output, views=views))
    return 0
