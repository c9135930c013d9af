"""Write the points of runs' curves as CSV or JSON Lines, which a spreadsheet opens safely, or as Parquet."""

import argparse
import os
import sys
from functools import partial

from trackhub.analysis import parquet
from trackhub.analysis.export import Request, csv_lines, json_lines, select
from trackhub.analysis.output import fill_file, replace_file
from trackhub.cli.reading import add_selection_arguments, choose_runs, count
from trackhub.support.notices import printable
from trackhub.support.paths import user_path
from trackhub.support.requirements import check_installed

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
OTHER_SUFFIXES = (".json", ".tsv", ".xls", ".xlsx", ".gz", ".zip")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add_selection_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="default: standard output")
    add("--format", choices=["csv", "jsonl", "parquet"], help="default: as the name of FILE ends, or else csv")
    add("--key", action="append", metavar="PATTERN", help="only these keys, as in 'val*'; repeatable")
    add("--all", action="store_true", help="every point ever logged, also superseded ones, as logged")
    add("--bins", type=count, metavar="N", help="at most N rows for each curve, with the mean, min and max of each")


def run(arguments: argparse.Namespace) -> int:
    """Write the points. Returns the exit code."""
    output = user_path(arguments.output, "--output") if arguments.output else None
    file_format = arguments.format or _format_for(arguments.output or "")
    if file_format == "parquet":
        check_installed("Parquet", {"pyarrow": "pyarrow"})
        if output is None:
            raise ValueError("Parquet needs a file: give --output")
    chosen = choose_runs(arguments)
    request = Request(arguments.key, arguments.all, arguments.bins, in_pieces=file_format == "parquet")
    curves = select(chosen.runs, request, chosen.leave_out)
    lines = json_lines(curves) if file_format == "jsonl" else csv_lines(curves, request.no_rows)
    if output is None:
        sys.stdout.writelines((printable(line[:-1]) + "\n" for line in lines) if sys.stdout.isatty() else lines)
    elif file_format == "parquet":
        fill_file(output, partial(parquet.write_points, curves=curves, empty=request.no_rows), "--output")
        fill_file(output.with_suffix(".runs.parquet"), partial(parquet.write_runs, runs=chosen.runs), "--output")
    else:
        replace_file(output, lines, "--output")
    return chosen.exit_code


def _format_for(output: str) -> str:
    """Return the format that a file's name asks for. Raises for the name of a format that is not written."""
    if output.lower().endswith(OTHER_SUFFIXES):
        raise ValueError(f"{output} would hold CSV; end its name in .csv, .jsonl or .parquet, or give --format")
    return FORMATS.get(os.path.splitext(output)[1].lower(), "csv")
