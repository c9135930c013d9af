"""Write the points of runs' curves as CSV or JSON Lines, which a spreadsheet opens safely."""

import argparse
import sys

from trackhub.analysis.export import csv_lines, json_lines, select
from trackhub.analysis.output import replace_file
from trackhub.cli.reading import add_selection_arguments, choose_runs
from trackhub.support.paths import user_path

JSONL_SUFFIXES = (".jsonl", ".ndjson")
OTHER_SUFFIXES = (".json", ".tsv", ".xls", ".xlsx", ".parquet", ".gz", ".zip")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_selection_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    parser.add_argument(
        "--format", choices=["csv", "jsonl"], help="default: jsonl if FILE ends in .jsonl or .ndjson, otherwise csv"
    )
    parser.add_argument("--key", action="append", metavar="PATTERN", help="only these keys, as in 'val*'; repeatable")
    parser.add_argument("--all", action="store_true", help="every point ever logged, also superseded ones, as logged")


def run(arguments: argparse.Namespace) -> int:
    """Write the points. Returns the exit code."""
    output = user_path(arguments.output, "--output") if arguments.output else None
    file_format = arguments.format or _format_for(arguments.output or "")
    chosen = choose_runs(arguments)
    curves = select(chosen.runs, arguments.key, arguments.all, chosen.leave_out)
    lines = json_lines(curves) if file_format == "jsonl" else csv_lines(curves)
    if output:
        replace_file(output, lines, "--output")
    else:
        sys.stdout.writelines(lines)
    return chosen.exit_code


def _format_for(output: str) -> str:
    """Return the format that a file's name asks for. Raises for the name of a format that is not written."""
    if output.lower().endswith(OTHER_SUFFIXES):
        raise ValueError(f"{output} would hold CSV; end its name in .csv or .jsonl, or give --format")
    return "jsonl" if output.lower().endswith(JSONL_SUFFIXES) else "csv"
