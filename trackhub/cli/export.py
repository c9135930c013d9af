"""Write every point of runs' curves as CSV or JSON Lines, which a spreadsheet opens safely."""

import argparse
import sys

from trackhub.cli.common import runs_at

OTHER_FORMATS = (".json", ".tsv", ".xls", ".xlsx", ".parquet", ".gz", ".zip")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders, or folders that hold some")
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    parser.add_argument(
        "--format", choices=["csv", "jsonl"], help="default: jsonl if FILE ends in .jsonl or .ndjson, otherwise csv"
    )
    parser.add_argument("--key", action="append", metavar="PATTERN", help="only these keys, as in 'val*'; repeatable")


def run(arguments: argparse.Namespace) -> int:
    from trackhub.analysis.export import csv_lines, json_lines, select
    from trackhub.analysis.output import replace_file
    from trackhub.analysis.runs import read_runs

    name = (arguments.output or "").lower()
    if not arguments.format and name.endswith(OTHER_FORMATS):
        raise ValueError(f"{arguments.output} would hold CSV; end its name in .csv or .jsonl, or give --format")
    as_json = arguments.format == "jsonl" if arguments.format else name.endswith((".jsonl", ".ndjson"))
    curves = select(read_runs(folder.path for folder in runs_at(arguments.runs)), arguments.key)
    lines = json_lines(curves) if as_json else csv_lines(curves)
    if arguments.output:
        replace_file(arguments.output, lines)
    else:
        sys.stdout.writelines(lines)
    return 0
